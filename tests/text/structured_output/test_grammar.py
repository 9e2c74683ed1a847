"""Whatever a grammar lets through must parse as what was asked for."""

import datetime
import json
import random
import re
from pathlib import Path
from urllib.parse import quote

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLExecutor

from tandem.core.errors import RequestError
from tandem.core.output_tokens import Tokens
from tandem.core.sampling_params import SamplingParams
from tandem.text.chat.messages import ChatOptions, Message
from tandem.text.input_processor import InputProcessor
from tandem.text.output_processor import OutputProcessor
from tandem.text.renderer import Renderer
from tandem.text.structured_output import grammar
from tandem.text.structured_output.grammar_state import GrammarState, compute_masks
from tandem.text.tool_calls.formats import TOOL_FORMATS
from tandem.text.tool_calls.parser import ToolParser
from tests.helpers.chat_tokenizer import TEMPLATE, WEATHER, add_tokenizer, tool
from tests.helpers.tiny_models import VOCAB

EXECUTOR = LLExecutor(1)
TOOLS = [tool("weather", WEATHER), tool("weather.now"), tool("日付")]


@pytest.fixture(scope="module", params=["tokens", "text", "pieces"])
def renderer(request, tmp_path_factory, piece_folder):
    """With tool tags that are special tokens, with plain ones, and with SentencePiece alone."""
    if request.param == "pieces":
        return Renderer(piece_folder, 340, 4000, TEMPLATE)
    folder = add_tokenizer(tmp_path_factory.mktemp("tags"), tool_tokens=request.param == "tokens")
    return Renderer(folder, VOCAB, 4000)


def compose(renderer, form=None, shape=None, **options):
    input_processor, params = (
        InputProcessor(renderer, form),
        SamplingParams(structured_outputs=shape),
    )
    messages = [Message(role="user", content="Hello")]
    options = ChatOptions(chat_template_kwargs={"think": "closed"}, **options)
    request = input_processor.chat(messages, options, params, renderer.limits(4000))
    input_processor.check(request, "shape")
    return input_processor, request


def mask_after(guide, tokens):
    guide.accept_tokens(tokens)
    return compute_masks([guide], EXECUTOR)[0]


def wander(renderer, input_processor, request, seed):
    """The text of a random walk through the masks."""
    guide, rng, ids = GrammarState(renderer.vocabulary, request), random.Random(seed), []
    while not ids or ids[-1] not in request.end_tokens:
        bits = np.unpackbits(
            np.frombuffer(mask_after(guide, ids[-1:]), np.uint8), bitorder="little"
        )
        ids.append(int(rng.choice(np.flatnonzero(bits))))
    assert not guide.matcher.is_error()
    output = OutputProcessor(request, renderer.tokenizer, input_processor.markers)
    output.extend(Tokens("", 0, ids, [0.0] * len(ids), "stop"))
    return output.take_text()


def allows(renderer, request, text):
    guide = GrammarState(renderer.vocabulary, request)
    ids = renderer.tokenizer.encode_inner(text)
    mask, end = mask_after(guide, ids), request.end_tokens[0]
    return not guide.matcher.is_error() and bool(mask[end // 8] >> end % 8 & 1)


@pytest.mark.parametrize("form", TOOL_FORMATS)
@pytest.mark.parametrize("choice", ["required", tool("weather")])
def test_forced_calls_parse_and_fit_their_schemas(renderer, form, choice):
    input_processor, request = compose(renderer, form, tools=TOOLS, tool_choice=choice)
    names, counts = set(), set()
    for seed in range(30):
        parser = ToolParser(TOOL_FORMATS[form], [t["function"]["name"] for t in TOOLS])
        content, calls = parser.feed(wander(renderer, input_processor, request, seed), final=True)
        assert content == "" and len(calls) == parser.complete_calls > 0
        for call in calls:
            schema = WEATHER if call.name == "weather" else {"const": {}}
            jsonschema.validate(json.loads(call.arguments), schema)
        names.update(call.name for call in calls)
        counts.add(len(calls))
    assert len(names) == (3 if choice == "required" else 1)
    assert (max(counts) > 1) == (choice == "required" and form != "llama3_json")


@pytest.mark.parametrize("form", TOOL_FORMATS)
def test_a_strict_tool_leaves_text_free_and_holds_calls_to_the_schema(renderer, form):
    assert compose(renderer, form, tools=TOOLS)[1].grammar is None
    tools = [tool("weather", WEATHER, strict=True), tool("loose", WEATHER)]
    _, request = compose(renderer, form, tools=tools, parallel_tool_calls=False)
    _, with_shape = compose(renderer, form, {"choice": ["yes"]}, tools=tools)
    tags = TOOL_FORMATS[form]

    def call(name, **arguments):
        body = json.dumps({"name": name, tags.arguments_key: arguments})
        return f"{tags.opening}\n{body}\n{tags.closing}".strip()

    good = call("weather", city="Oslo", days=2)
    for text in ("Hello, <b>world</b>", good, call("loose", any=1)):
        assert allows(renderer, request, text), text
    for text in (call("weather", city="Oslo"), call("other"), f"{good}\n{good}"):
        assert not allows(renderer, request, text), text
    assert [allows(renderer, with_shape, text) for text in (good, "yes", "no")] == [1, 1, 0]
    if tags.opening:
        assert allows(renderer, request, f"Let me look.\n{good}")
    if tags.wrapper:
        assert allows(renderer, request, "<response>\nHello\n</response>")


@pytest.mark.parametrize("pattern", [r"^\d{3}/\w$", "a|b\nc", "", r"[\]/]\\", " é🦜"])
def test_a_pattern_means_what_it_says(renderer, pattern):
    input_processor, request = compose(renderer, shape={"regex": pattern})
    for seed in range(5):
        assert re.fullmatch(pattern, wander(renderer, input_processor, request, seed), re.ASCII)


def test_choices_are_only_text(renderer):
    choices = ["", '" | /.*/', "a\\", "<think>", "\x7f\x00\n"]
    input_processor, request = compose(renderer, shape={"choice": choices})
    assert {wander(renderer, input_processor, request, seed) for seed in range(60)} == set(choices)


class Generated(pydantic.BaseModel):
    id: pydantic.UUID4
    format: Path
    day: datetime.date


def test_annotations_do_not_stand_in_the_way_and_only_a_loose_tool_may_skip_a_rule(renderer):
    schema = Generated.model_json_schema() | {"propertyNames": {"type": "string"}}
    _, request = compose(renderer, shape={"json": schema})
    texts = [f'{{"id": "1", "format": "a", "day": "{day}"}}' for day in ("2020-01-31", "soon")]
    assert [allows(renderer, request, text) for text in texts] == [True, False]
    unique = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    compose(renderer, tools=[tool("f", unique)], tool_choice="required")
    with pytest.raises(RequestError, match="uniqueItems"):
        compose(renderer, tools=[tool("f", unique, strict=True)])


def test_a_draft_that_is_too_much_for_the_grammar_does_not_end_it(renderer):
    _, request = compose(renderer, shape={"regex": "x(y[bc]a{100000000}|z[bc]{4})"})
    guide, encode = GrammarState(renderer.vocabulary, request), renderer.tokenizer.encode_inner
    before = mask = mask_after(guide, encode("x"))
    for draft in encode("y") + encode("c") + encode("a"):
        assert guide.try_draft(draft, mask)
        [mask] = compute_masks([guide], EXECUTOR)
    assert guide.matcher.is_error()
    guide.rollback_drafts()
    assert mask_after(guide, []) == before and not guide.matcher.is_error()


def chain_of_references(length, first="a0"):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(length)}
    links |= {first: links["a0"], f"a{length}": {"type": "string"}}
    return {"$defs": links, "$ref": f"#/$defs/{quote(first)}"}


@pytest.mark.parametrize("renderer", ["tokens"], indirect=True)
@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ({"json": chain_of_references(6000)}, "nested too deeply"),  # crashes llguidance
        ({"json": chain_of_references(6000, "<[1]>")}, "nested too deeply"),
        ({"regex": "a?" * 30_000}, "more than 1 s"),
        ({"json": {"enum": []}}, "Unsatisfiable"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "file:///nowhere.json"}}, "not present"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a)|(b"}, "unopened group"),
    ],
)
def test_a_grammar_that_cannot_be_followed_is_refused(renderer, monkeypatch, shape, reason):
    monkeypatch.setattr(grammar, "_TRIAL_SECONDS", 1)
    with pytest.raises(RequestError, match=f"shape cannot be enforced: .*{reason}"):
        compose(renderer, shape=shape)
    with pytest.raises(RequestError, match=reason):
        compose(renderer, shape=shape, tools=TOOLS)
    compose(renderer, shape={"json": chain_of_references(30)})
