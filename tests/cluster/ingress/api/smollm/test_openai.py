"""The OpenAI API through the openai client: SmolLM2, disaggregated, with drafts and keys."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Literal

import httpx
import jsonschema
import openai
import pydantic
import pytest

from tandem.core.version import VERSION
from tests.cluster.server import eventually
from tests.helpers.chat_tokenizer import WEATHER, tool
from tests.helpers.shared_cluster import ADMIN_KEY, KEY
from tests.text.structured_output.test_grammar import chain_of_references

pytestmark = pytest.mark.serial  # the files of this folder share a cluster

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TOOLS = [tool("weather", WEATHER), tool("clock")]


def chat(server, extra=None, **fields):
    fields = {"model": server.model, "messages": QUESTION, "extra_body": extra} | fields
    return server.client.chat.completions.create(**fields)


def complete(server, prompt, extra=None, **fields):
    fields = {"model": server.model, "max_tokens": 4, "extra_body": extra} | fields
    return server.client.completions.create(prompt=prompt, **fields)


def whole_and_streamed(server, extra=None, **fields):
    """Returns the only choice, after checking that the streamed answer equals it."""
    [whole] = chat(server, extra, **fields).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat(server, extra, stream=True, **fields):
        state.handle_chunk(chunk)
    [streamed] = state.current_completion_snapshot.choices
    assert summarize(streamed) == summarize(whole)
    return whole


def summarize(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None)
    return reasoning, message.content or "", calls, choice.finish_reason, choice.logprobs


def test_choices_are_the_answers_of_their_prompts_and_seeds_alone(server):
    prompts, fields = ["Once upon a time", "My favourite colour is"], {"temperature": 1.5}
    alone = [
        complete(server, prompt, seed=7 + i, **fields).choices[0].text
        for prompt in prompts
        for i in range(3)
    ]
    reply = complete(server, prompts, n=3, best_of=3, seed=7, **fields)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(alone))
    assert len(set(alone)) == 6
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 24)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = complete(server, prompts, n=3, seed=7, **fields, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    assert ["".join(c.text for c in choices if c.index == i) for i in range(6)] == alone
    assert (last.choices, last.usage) == ([], reply.usage)


def test_a_client_that_hangs_up_on_many_choices_frees_them_all(server):
    with chat(server, {"ignore_eos": True}, n=5, max_tokens=500, stream=True) as stream:
        assert any(chunk.choices[0].index == 4 for chunk in stream)
    server.wait_until_idle()


def test_cached_tokens_are_those_that_no_actor_computed(server):
    def run(salt=None, **fields):
        server.wait_until_idle()
        before = server.metric("prefill_tokens_total")
        usage = complete(server, list(range(100, 170)), {"cache_salt": salt}, **fields).usage
        cached = usage.prompt_tokens_details.cached_tokens
        eventually(lambda: server.metric("prefill_tokens_total") - before == 70 - cached)
        return cached

    assert [run(), run(), run("a"), run("a"), run(echo=True, logprobs=0)] == [0, 64, 0, 64, 0]
    assert server.request("/reset_prefix_cache", {}, ADMIN_KEY)[0] == 200
    assert not any(actor["blocks"]["cached"] for actor in server.actors())
    assert run() == 0


def test_requests_that_would_multiply_past_a_limit_are_refused(server):
    many = {"prompt": [[5] * 1000] * 8, "n": 128, "max_tokens": 1}
    for field, more in [
        ("n", {"prompt": [[5]] * 9}),
        ("logprobs", {"echo": True, "logprobs": 1}),
        ("guided_choice", {"guided_choice": ["a" * 40_000]}),
        ("reasoning_max_tokens", {"reasoning_max_tokens": 2**64}),
    ]:
        status, text = server.request("/v1/completions", many | more)
        assert (status, json.loads(text)["error"]["param"]) == (400, field)


def test_echo_scores_the_prompt_as_generating_it_did(server):
    start = "The parrot 🦜 sat on a branch, and the colour of its long tail feathers was"
    [generated] = complete(server, start, logprobs=3).choices
    for _cache in ("cold", "warm"):
        reply = complete(server, start + generated.text, echo=True, logprobs=3, max_tokens=0)
        [echoed], scores = reply.choices, reply.choices[0].logprobs
        assert (echoed.text, reply.usage.completion_tokens) == (start + generated.text, 0)
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.token_logprobs[-4:] == generated.logprobs.token_logprobs
        assert scores.top_logprobs[-4:] == generated.logprobs.top_logprobs
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert token.startswith("bytes:") or echoed.text.startswith(token, offset)
    chunks = [c.choices[0] for c in complete(server, start, echo=True, logprobs=3, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == echoed.text
    assert [at for chunk in chunks for at in chunk.logprobs.text_offset] == scores.text_offset
    second = complete(server, start, echo=True, logprobs=3, n=2).choices[1]
    assert (second.text, second.logprobs) == (echoed.text, scores)


def test_a_chats_logprobs_have_bytes_and_the_likeliest_tokens(server):
    choice = whole_and_streamed(server, {"guided_regex": "The 🦜"}, logprobs=True, top_logprobs=20)
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "The 🦜<|im_end|>"
    assert entries[0].top_logprobs[0].model_dump().items() <= entries[0].model_dump().items()
    for entry in entries:
        values = [top.logprob for top in entry.top_logprobs]
        assert len(values) == 20 and values == sorted(values, reverse=True)


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({}, r" Paris\. .*"),  # greedy, as generation_config.json says
        ({"bad_words": ["Paris"]}, r"(?!.*Paris).+"),
        ({"logit_bias": {"2": 100}}, ""),
        ({"logit_bias": {"2": 100}, "min_tokens": 2}, r" Paris\."),
        ({"stop_token_ids": [30]}, " Paris"),
        ({"stop_token_ids": [30], "include_stop_str_in_output": True}, r" Paris\."),
        ({"stop": "is.", "include_stop_str_in_output": True}, r" Paris\."),
        ({"logit_bias": {"1": 100}, "skip_special_tokens": False}, r"(<\|im_start\|>)+"),
        ({"temperature": 50, "top_k": 1}, r" Paris\. .*"),
        ({"temperature": 50, "min_p": 1}, r" Paris\. .*"),
        ({"temperature": 50, "top_n_sigma": 0.001}, r" Paris\. .*"),
        ({"repetition_penalty": 0.01}, "( ?(The|capital|of|France|is))+"),
    ],
)
def test_sampling_fields_reach_the_device(server, extra, pattern):
    text = complete(server, "The capital of France is", extra).choices[0].text
    assert re.fullmatch(pattern, text, re.DOTALL)


def test_messages_in_their_looser_forms_tokenize_as_they_render(server):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}], "name": "ops"},
        {"role": "assistant", "content": None, "tool_calls": []},
        *QUESTION,
    ]
    extra = {"chat_template_kwargs": {"think": "open"}, "enable_thinking": False}
    found = json.loads(server.request("/tokenize", {"messages": messages} | extra)[1])
    assert (
        chat(server, extra, messages=messages, max_tokens=1).usage.prompt_tokens == found["count"]
    )
    text = json.loads(server.request("/detokenize", {"tokens": found["tokens"]})[1])["prompt"]
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>assistant\n<|im_e")
    assert text.endswith("assistant\n<think>\n\n</think>\n\n")
    found = json.loads(server.request("/tokenize", {"prompt": "a cat", "return_token_strs": 1})[1])
    assert (found["token_strs"], found["max_model_len"]) == (["a", " cat"], 4800)
    assert server.request("/detokenize", {"tokens": [49152]})[0] == 400
    assert json.loads(server.request("/version")[1]) == {"version": VERSION}


def test_reasoning_comes_apart_from_the_answer_and_keeps_to_its_budget(server):
    thinking = {"chat_template_kwargs": {"think": "always"}, "guided_choice": ["Paris", "Rome"]}
    message = whole_and_streamed(server, thinking | {"reasoning_max_tokens": 4}).message
    assert message.reasoning_content and message.content in ("Paris", "Rome")
    usage = chat(server, thinking | {"thinking_token_budget": 4}).usage
    assert usage.completion_tokens_details.reasoning_tokens == 4
    for off in ({"enable_thinking": False}, {"reasoning_effort": "none"}):
        reasoning, content, *_ = summarize(chat(server, thinking | off).choices[0])
        assert reasoning is None and content in ("Paris", "Rome")


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]
    is_capital: bool
    rivers: list[Literal["Seine", "Tiber"]] = pydantic.Field(max_length=2)


def test_structured_output_in_each_of_its_forms(server):
    parse = server.client.chat.completions.parse
    reply = parse(model=server.model, messages=QUESTION, response_format=City)
    assert isinstance(reply.choices[0].message.parsed, City)
    [choice] = chat(server, response_format={"type": "json_object"}, max_tokens=200).choices
    assert isinstance(json.loads(choice.message.content), dict)
    text = whole_and_streamed(server, {"guided_json": json.dumps(WEATHER)}).message.content
    jsonschema.validate(json.loads(text), WEATHER)
    reply = complete(server, "Call ", {"structured_outputs": {"regex": r"\d{3}"}})
    assert re.fullmatch(r"\d{3}", reply.choices[0].text)


@pytest.mark.parametrize(
    "extra",
    [
        {"guided_json": chain_of_references(6000)},
        {"guided_regex": "[xy]{3}a{100000000}"},  # fails only after three tokens
        {"guided_regex": "a", "ignore_eos": True},
        {"guided_regex": "a", "guided_choice": ["a"]},
    ],
)
def test_a_grammar_that_cannot_be_followed_is_a_400(server, extra):
    with pytest.raises(openai.BadRequestError):
        chat(server, extra)
    server.wait_until_idle()


def chat_after_a_call(city):
    call = {"name": "weather", "arguments": '{"city": "Oslo", "days": 3}'}
    return [
        {"role": "user", "content": "Weather in Oslo, 3 days."},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "user", "content": f"Weather in {city}, 3 days."},
    ]


@pytest.mark.parametrize("choice", ["auto", "required", tool("weather")])
def test_tool_calls_come_whole_and_streamed(server, choice):
    fields = {"messages": chat_after_a_call("Rome"), "tools": TOOLS, "tool_choice": choice}
    reply = whole_and_streamed(server, parallel_tool_calls=False, **fields)
    [call] = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
    assert (call.function.name, call.type, call.id[:5]) == ("weather", "function", "call_")
    assert json.loads(call.function.arguments) == {"city": "Rome", "days": 3}


@pytest.mark.parametrize("max_tokens", [3, 9, 21])
def test_a_call_that_is_cut_off_leaks_no_markup(server, max_tokens):
    fields = {"messages": chat_after_a_call("Rome"), "tools": TOOLS, "max_tokens": max_tokens}
    reply = whole_and_streamed(server, tool_choice="required", **fields)
    assert (reply.finish_reason, reply.message.content or "") == ("length", "")
    assert bool(reply.message.tool_calls) == (max_tokens == 21)


def test_tool_choice_none_hides_the_tools(server):
    without, hidden = chat(server), chat(server, tools=TOOLS, tool_choice="none")
    assert (hidden.choices, hidden.usage.total_tokens) == (
        without.choices,
        without.usage.total_tokens,
    )


def test_keys_guard_all_but_health_and_metrics(server):
    for key in ("", "wrong", KEY + "x"):
        assert [server.request(path, key=key)[0] for path in ("/health", "/metrics")] == [200, 200]
        for path in ("/v1/models", "/cluster", "/version", "/docs", "/openapi.json", "/health/x"):
            assert server.request(path, key=key)[0] == 401
        with pytest.raises(openai.AuthenticationError):
            client = server.client.with_options(api_key=key or "-")
            client.completions.create(model=server.model, prompt="a")
    for path, status in (("/reset_prefix_cache", 200), ("/cluster/actors/nobody/drain", 404)):
        assert [server.request(path, {}, key)[0] for key in ("", KEY, ADMIN_KEY)] == [
            401,
            403,
            status,
        ]
    assert server.request("/docs", key=ADMIN_KEY)[0] == 200
    # A browser sends its password along with any site's form.
    for kind, status in (("application/json", 200), ("text/plain", 401)):
        sent = {"content": '{"prompt": "a"}', "headers": {"content-type": kind}, "auth": ("", KEY)}
        assert httpx.post(f"{server.url}/tokenize", **sent, trust_env=False).status_code == status


def test_logs_have_request_ids_and_neither_prompts_nor_keys(server):
    create, secret = server.client.completions.with_raw_response.create, "xylophone"
    fields = {"model": server.model, "prompt": secret, "max_tokens": 1}
    own, given = create(**fields), create(**fields, extra_headers={"X-Request-Id": "trace-17"})
    assert own.parse().id == f"cmpl-{own.headers['x-request-id']}"
    assert (given.parse().id, given.headers["x-request-id"]) == ("cmpl-trace-17", "trace-17")
    assert create(**fields, extra_body={"request_id": "mine"}).parse().id == "cmpl-mine"
    with pytest.raises(openai.BadRequestError) as caught:
        create(**fields, extra_body={"top_k": secret})
    logs = server.ray_logs
    eventually(lambda: f"{caught.value.request_id} refused with 400 for top_k" in logs())
    assert "request trace-17 finished: 3 prompt and 1 output tokens" in logs()
    assert not re.search(f"{secret}|{KEY}|{ADMIN_KEY}", logs() + server.request("/metrics")[1])


def test_schemathesis_finds_no_server_error(server, tmp_path):
    """Few of its bodies would get past the first check, so each operation also has a prompt."""
    schema = json.loads(server.request("/openapi.json")[1])
    bodies = schema["components"]["schemas"]
    for name in ("ChatBody", "CompletionBody", "MessagesBody", "ResponsesBody"):
        properties = bodies[name]["properties"]
        assert {"temperature", "structured_outputs"} <= set(properties)
        for size in {"max_tokens", "max_completion_tokens", "n"} & set(properties):
            properties[size] = {"type": "integer", "enum": [1, 2]}
        bodies[name]["required"] = sorted({*bodies[name].get("required", ()), "max_tokens"})
        del properties["model"]
    (tmp_path / "openapi.json").write_text(json.dumps(schema))
    command = (
        f"run openapi.json --url {server.url} --checks not_a_server_error --seed 1 "
        f"--max-examples {os.environ.get('TANDEM_FUZZ', 25)} --phases fuzzing --request-timeout 90"
        " --exclude-path /sleep"  # after it, every other operation would rightly give a 503
        " --exclude-path /update_weights"  # it would ask the hub for each random name
    )
    run = subprocess.run(
        [
            Path(sys.executable).with_name("schemathesis"),
            *command.split(),
            "-H",
            f"Authorization: Bearer {ADMIN_KEY}",
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    print(run.stdout[-1500:])
    assert run.returncode == 0 and "Tested: 22" in run.stdout, run.stdout


def test_a_drain_and_a_crash_change_nothing_in_a_guided_stream(server):
    extra = {"chat_template_kwargs": {"think": "always"}, "reasoning_max_tokens": 5}
    extra["guided_regex"] = r"([a-z]+ ){400}"
    fields = {"temperature": 1, "seed": 3, "max_tokens": 300, "logprobs": True, "top_logprobs": 2}
    [expected] = chat(server, extra, **fields).choices
    server.wait_until_idle()
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    stream = chat(server, extra, stream=True, **fields)
    state.handle_chunk(next(stream))
    [first] = eventually(lambda: [a for a in server.actors("decode") if a["running"]])
    [second] = [a for a in server.actors("decode") if a["id"] != first["id"]]
    assert server.request(f"/cluster/actors/{first['id']}/drain", {}, ADMIN_KEY)[0] == 200
    eventually(lambda: server.metric("migrations_total"), 30)
    os.kill(second["pid"], signal.SIGKILL)  # some 290 steps before the stream would end
    for chunk in stream:
        state.handle_chunk(chunk)
    assert summarize(state.current_completion_snapshot.choices[0]) == summarize(expected)
    eventually(lambda: server.metric("replays_total") == 1)
