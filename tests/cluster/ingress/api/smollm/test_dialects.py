"""The three dialects on a real cluster, through their own clients and a browser."""

import json

import anthropic
import pytest
from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from playwright.sync_api import sync_playwright

from tests.cluster.ingress.api.dialects.conversations import BY_PATH, CHAT, MESSAGES, RESPONSES
from tests.cluster.ingress.page.conftest import CHROMIUM
from tests.cluster.raw_http import serving

pytestmark = pytest.mark.serial  # the files of this folder share a cluster

ROME, RESULT = {"city": "Rome", "days": 3}, "Sunny, 25 °C."
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def post(server, path, body):
    status, text = server.request(path, body)
    assert status == 200, text
    return json.loads(text)


def test_a_seeded_conversation_gives_the_same_tokens_in_all_three_dialects(server):
    def tokens(path, seed):
        fields = {"seed": seed, "temperature": 1.5, "max_tokens": 24, "return_token_ids": True}
        reply = post(server, path, BY_PATH[path] | fields)
        return reply["prompt_token_ids"], reply.get("choices", [reply])[0]["token_ids"]

    first, *others = [tokens(path, 7) for path in BY_PATH]
    assert others == [first, first] and len(first[1]) > 5
    assert tokens("/v1/messages", 8) != first


def test_chat_streams_a_call_and_then_answers_its_result(server):
    def stream(messages, **fields):
        create = server.client.chat.completions.stream
        tools = [{"type": "function", "function": CHAT["tools"][0]["function"] | {"strict": True}}]
        with create(model=server.model, messages=messages, tools=tools, **fields) as events:
            return events.get_final_completion().choices[0].message

    message = stream(CHAT["messages"], tool_choice="required", parallel_tool_calls=False)
    [call] = message.tool_calls
    assert json.loads(call.function.arguments) == ROME
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    assert stream([*CHAT["messages"], message, result], tool_choice="none", max_tokens=300).content


def test_responses_streams_a_call_and_then_answers_its_result(server):
    def stream(**fields):
        with server.client.responses.stream(model=server.model, **RESPONSES | fields) as events:
            return [event.response for event in events if hasattr(event, "response")][-1]

    first = stream(tool_choice="required", parallel_tool_calls=False)
    [call] = first.output
    assert (first.status, call.name, json.loads(call.arguments)) == ("completed", "weather", ROME)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    stored = stream(input=[result], previous_response_id=first.id, tool_choice="none")
    resent = stream(input=[*RESPONSES["input"], call, result], tool_choice="none")
    assert stored.output_text == resent.output_text != ""
    assert resent.usage.input_tokens_details.cached_tokens > stored.usage.input_tokens - 20


def test_messages_streams_a_call_and_then_answers_its_result(server):
    client = anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0)

    def stream(**fields):
        fields = MESSAGES | {"model": server.model, "max_tokens": 60} | fields
        with client.messages.stream(**fields) as events:
            return events.get_final_message()

    first = stream(tool_choice={"type": "any", "disable_parallel_tool_use": True})
    [call] = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", ROME)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    [answer] = stream(messages=MESSAGES["messages"] + turns, tool_choice={"type": "none"}).content
    assert answer.text


def test_a_chats_prompt_logprobs_are_those_of_its_tokens_as_a_completion(server):
    fields = {"max_tokens": 1, "return_token_ids": True, "prompt_logprobs": 1}
    reply = post(server, "/v1/chat/completions", fields | {"messages": QUESTION})
    prompt = reply["prompt_token_ids"]
    body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
    expected = post(server, "/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]
    entries = zip(prompt[1:], reply["prompt_logprobs"][1:], strict=True)
    assert [entry[str(token)]["logprob"] for token, entry in entries] == expected[1:]


def test_allowed_tokens_and_grammars_reach_the_device(server):
    def answer(**fields):
        body = {"messages": QUESTION, "max_tokens": 6, "return_token_ids": True} | fields
        return post(server, "/v1/chat/completions", body)["choices"][0]

    ids = answer(allowed_token_ids=[500, 501])["token_ids"]
    assert len(ids) == 6 and set(ids) <= {500, 501}
    for grammar in ('root ::= "north" | "south"', 'start: "north" | "south"'):
        assert answer(guided_grammar=grammar)["message"]["content"] in ("north", "south")


READ_A_STREAM = """async ([url, key, body]) => {
    const headers = { "content-type": "application/json", "x-api-key": key };
    const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) });
    const pieces = [];
    const texts = response.body.pipeThrough(new TextDecoderStream());
    for await (const text of texts) pieces.push(text);
    return [response.status, pieces];
}"""


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
def test_in_chromium_a_page_of_an_allowed_origin_streams_and_another_cannot(server):
    (app := FastAPI()).get("/")(lambda: HTMLResponse("<body>"))
    body = {"messages": QUESTION, "stream": True, "max_tokens": 20, "min_tokens": 20}
    with serving(app, server.page_port), sync_playwright() as playwright:
        flags = ["--disable-background-networking"]
        tab = playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page()

        def read(path, key=server.key):
            return tab.evaluate(READ_A_STREAM, [server.url + path, key, body])

        tab.goto(f"http://localhost:{server.page_port}/")
        for path, end in (("/v1/chat/completions", "[DONE]"), ("/v1/messages", "message_stop")):
            status, pieces = read(path)
            assert status == 200 and "Paris" in "".join(pieces)
            assert end in pieces[-1] and end not in pieces[0]
        assert read("/v1/messages", "wrong")[0] == 401
        with pytest.raises(Exception, match="Failed to fetch"):
            read("/reset_prefix_cache")
        tab.goto(f"http://127.0.0.1:{server.page_port}/")
        with pytest.raises(Exception, match="Failed to fetch"):
            read("/v1/chat/completions")
