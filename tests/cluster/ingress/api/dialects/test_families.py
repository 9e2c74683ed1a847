"""Each family's reasoning and calls in every dialect, with no flag, for a model with a script."""

import json

import httpx
import pytest

from tests.cluster.ingress.api.dialects import conversations
from tests.cluster.ingress.api.dialects.conversations import INPUT, LEAD, RESULT, THOUGHT
from tests.helpers.family_folders import FAMILIES, save_family
from tests.helpers.scripted_model import ScriptedModel
from tests.text.tool_calls.answers import write_calls

CHAT, RESPONSES, MESSAGES = conversations.BY_PATH
TEXT = "It is 4 °C 🦜."


@pytest.fixture(scope="module", params=[name for name in FAMILIES if name != "gemma3"])
def served(request, tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp("family"), request.param)
    with (
        ScriptedModel(folder).serving() as model,
        httpx.Client(base_url=model.url, trust_env=False) as http,
    ):
        yield FAMILIES[request.param], model, http


def script(family, text, calls):
    written = write_calls(family.tool_format, *calls) if calls else ""
    if family.tool_format == "openai":
        channel = "commentary" if calls else "final"
        text = f"<|channel|>{channel}<|message|>{text}" + "<|end|>" * bool(calls)
        written = written.removesuffix("<|call|>")
    return family.reasoning.replace("@", THOUGHT) + text + written


def read_chat(events):
    messages = [e["choices"][0].get("delta") or e["choices"][0]["message"] for e in events]
    functions = [call["function"] for m in messages for call in m.get("tool_calls", ())]
    return (
        "".join(message.get("reasoning", "") for message in messages),
        "".join(message["content"] or "" for message in messages),
        "".join(function.get("name", "") for function in functions),
        "".join(function["arguments"] for function in functions),
    )


def read_responses(events):
    if len(events) > 1:
        kinds = ("reasoning_text", "output_text", "function_call_arguments")
        reasoning, text, arguments = (
            "".join(e["delta"] for e in events if e["type"] == f"response.{kind}.delta")
            for kind in kinds
        )
        added = (e["item"] for e in events if e["type"] == "response.output_item.added")
        return reasoning, text, "".join(item.get("name", "") for item in added), arguments
    items = {item["type"]: item for item in events[0]["output"]}
    call = items.get("function_call", {"name": "", "arguments": ""})
    texts = (items[k]["content"][0]["text"] if k in items else "" for k in ("reasoning", "message"))
    return *texts, call["name"], call["arguments"]


def read_messages(events):
    parts = [e.get("content_block") or e.get("delta") or {} for e in events]
    if len(events) == 1:
        parts = [
            part | {"partial_json": json.dumps(part["input"]) if "input" in part else ""}
            for part in events[0]["content"]
        ]
    keys = ("thinking", "text", "name", "partial_json")
    return tuple("".join(part.get(key, "") for part in parts) for key in keys)


READERS = {CHAT: read_chat, RESPONSES: read_responses, MESSAGES: read_messages}


def ask(http, path, stream=False, **fields):
    body = conversations.BY_PATH[path] | {"model": "scripted", "stream": stream} | fields
    response = http.post(path, json=body | ({"max_tokens": 900} if path == MESSAGES else {}))
    assert response.status_code == 200, response.text
    lines = (line[6:] for line in response.text.split("\n") if line.startswith("data: {"))
    return [*map(json.loads, lines)] if stream else [response.json()]


@pytest.mark.parametrize("path", READERS)
def test_reasoning_text_and_a_call_come_apart_whole_and_streamed(served, path):
    family, model, http = served
    thought = THOUGHT * bool(family.reasoning)
    for stream, model.step in ((False, 1000), (True, 1)):
        model.answers = [script(family, LEAD, [("weather", INPUT)]), script(family, TEXT, [])]
        calling, answering = (ask(http, path, stream) for _ in range(2))
        assert READERS[path](calling) == (thought, LEAD, "weather", json.dumps(INPUT))
        assert READERS[path](answering) == (thought, TEXT, "", "")
        if path == CHAT:
            reasons = [e[-1]["choices"][0]["finish_reason"] for e in (calling, answering)]
            assert reasons == ["tool_calls", "stop"]


def test_every_dialect_gives_one_prompt_with_the_earlier_turn_in_the_familys_form(served):
    family, model, http = served
    prompts = {ask(http, path) and model.prompt for path in READERS}
    [prompt] = prompts
    assert "The forecast." in prompt and "<tool_response>" not in prompt
    assert (THOUGHT in prompt) == bool(family.reasoning)
    call = write_calls(family.tool_format, ("weather", INPUT))
    if family.model_type == "mixtral":
        call = '[TOOL_CALLS] [{"name": "weather", "arguments": ' + json.dumps(INPUT)
    elif family.tool_format == "openai":
        call = "to=functions.weather"
    assert prompt.index(LEAD) < prompt.index(call) < prompt.index(RESULT)


def test_the_efforts_of_other_vendors_become_the_three_that_gpt_oss_knows(tmp_path):
    with (
        ScriptedModel(save_family(tmp_path, "gpt_oss")).serving() as model,
        httpx.Client(base_url=model.url, trust_env=False) as http,
    ):
        levels = {None: "medium", "minimal": "low", "medium": "medium", "xhigh": "high"}
        for effort, level in (levels | {"none": "low"}).items():
            ask(http, RESPONSES, reasoning={"effort": effort})
            assert f"Reasoning: {level}" in model.prompt
            assert (model.requests[-1].reasoning is None) == (effort != "none")
        refusal = http.post(CHAT, json=conversations.CHAT | {"reasoning_effort": "vast"})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "reasoning_effort")
        ask(http, MESSAGES, thinking={"type": "enabled", "budget_tokens": 77})
        assert model.requests[-1].reasoning.max_tokens == 77
