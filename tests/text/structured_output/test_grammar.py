"""Whatever a grammar lets through must parse as what was asked for."""

import datetime
import random
import re
from pathlib import Path
from urllib.parse import quote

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
from tandem.text.structured_output.grammar_state import GrammarState, compute_masks, consume_tokens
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


def make_request(renderer, format_name=None, shape=None, **options):
    input_processor, params = (
        InputProcessor(renderer, format_name),
        SamplingParams(structured_outputs=shape),
    )
    messages = [Message(role="user", content="Hello")]
    options = ChatOptions(chat_template_kwargs={"think": "closed"}, **options)
    request = input_processor.chat(messages, options, params, renderer.limits(4000))
    input_processor.check(request, "shape")
    return input_processor, request


def mask_after(state, tokens):
    state.accept_tokens(tokens)
    return compute_masks([state], EXECUTOR)[0]


def random_walk(renderer, input_processor, request, seed):
    """The text of a random walk through the masks."""
    state, rng, ids = GrammarState(renderer.vocabulary, request), random.Random(seed), []
    while not ids or ids[-1] not in request.end_tokens:
        bits = np.unpackbits(
            np.frombuffer(mask_after(state, ids[-1:]), np.uint8), bitorder="little"
        )
        ids.append(int(rng.choice(np.flatnonzero(bits))))
    assert not state.matcher.is_error()
    output = OutputProcessor(request, renderer.tokenizer, input_processor.markers)
    output.extend(Tokens("", 0, ids, [0.0] * len(ids), "stop"))
    return output.take_text()


def allows(renderer, request, text):
    state = GrammarState(renderer.vocabulary, request)
    ids = renderer.tokenizer.encode_continuation(text)
    mask, end = mask_after(state, ids), request.end_tokens[0]
    return not state.matcher.is_error() and bool(mask[end // 8] >> end % 8 & 1)


@pytest.mark.parametrize("pattern", [r"^\d{3}/\w$", "a|b\nc", "", r"[\]/]\\", " é🦜"])
def test_output_matches_its_regex(renderer, pattern):
    input_processor, request = make_request(renderer, shape={"regex": pattern})
    for seed in range(5):
        assert re.fullmatch(
            pattern, random_walk(renderer, input_processor, request, seed), re.ASCII
        )


def test_choices_are_matched_literally(renderer):
    choices = ["", '" | /.*/', "a\\", "<think>", "\x7f\x00\n"]
    input_processor, request = make_request(renderer, shape={"choice": choices})
    assert {random_walk(renderer, input_processor, request, seed) for seed in range(60)} == set(
        choices
    )


class Generated(pydantic.BaseModel):
    id: pydantic.UUID4
    format: Path
    day: datetime.date


def test_annotations_are_ignored_and_only_a_non_strict_tool_may_skip_a_keyword(renderer):
    schema = Generated.model_json_schema() | {"propertyNames": {"type": "string"}}
    _, request = make_request(renderer, shape={"json": schema})
    texts = [f'{{"id": "1", "format": "a", "day": "{day}"}}' for day in ("2020-01-31", "soon")]
    assert [allows(renderer, request, text) for text in texts] == [True, False]
    unique = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    make_request(renderer, tools=[tool("f", unique)], tool_choice="required")
    with pytest.raises(RequestError, match="uniqueItems"):
        make_request(renderer, tools=[tool("f", unique, strict=True)])


def test_tokens_consumed_in_parallel_leave_each_matcher_as_its_own_call_would(renderer):
    _, request = make_request(renderer, shape={"regex": "a[bc]{2}"})
    encode = renderer.tokenizer.encode_continuation
    whole = encode("a") + encode("b") + encode("c")
    earlier = [[], [], [], whole[:1], []]
    outputs = [[], whole[:1], whole, whole[1:], encode("z")]
    together, alone = ([GrammarState(renderer.vocabulary, request) for _ in outputs] for _ in "12")
    for states in (together, alone):
        for state, before, tokens in zip(states, earlier, outputs, strict=True):
            mask_after(state, before)
            state.accept_tokens(tokens)
    consume_tokens(together, EXECUTOR)
    assert compute_masks(together, EXECUTOR) == [mask_after(state, []) for state in alone]
    for states in (together, alone):
        assert [state.matcher.is_error() for state in states] == [False] * 4 + [True]


def test_schemas_that_python_finds_equal_keep_their_own_grammars(renderer):
    def accepts(schema, text):
        return allows(renderer, make_request(renderer, shape={"json": schema})[1], text)

    assert accepts({"const": 1}, "1") and accepts({"const": True}, "true")
    assert accepts({"enum": ["bird", np.str_("cat")]}, '"cat"')
    for first, second in ("ab", "ba"):
        schema = {"properties": {first: {}, second: {}}, "required": ["a", "b"]}
        assert accepts(schema, f'{{"{first}": 1, "{second}": 1}}')


def test_a_grammar_error_caused_by_a_draft_is_rolled_back(renderer):
    _, request = make_request(renderer, shape={"regex": "x(y[bc]a{100000000}|z[bc]{4})"})
    state, encode = (
        GrammarState(renderer.vocabulary, request),
        renderer.tokenizer.encode_continuation,
    )
    before = mask = mask_after(state, encode("x"))
    for draft in encode("y") + encode("c") + encode("a"):
        assert state.try_draft(draft, mask)
        [mask] = compute_masks([state], EXECUTOR)
    assert state.matcher.is_error()
    state.rollback_drafts()
    assert mask_after(state, []) == before and not state.matcher.is_error()


def chain_of_references(length, first="a0"):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(length)}
    links |= {first: links["a0"], f"a{length}": {"type": "string"}}
    return {"$defs": links, "$ref": f"#/$defs/{quote(first)}"}


def chain_of_objects(length):
    def link(index):
        return {"type": "object", "properties": {"<[1]>": {"$ref": f"#/$defs/{index + 1}"}}}

    return {"$defs": {str(i): link(i) for i in range(length)} | {str(length): {}}} | link(0)


@pytest.mark.parametrize("renderer", ["tokens"], indirect=True)
@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ({"json": chain_of_references(6000)}, "nested too deeply"),
        ({"json": chain_of_objects(3000)}, "nested too deeply to compile"),  # crashes llguidance
        ({"json": chain_of_references(6000, "<[1]>")}, "nested too deeply"),
        ({"regex": "a?" * 30_000}, "more than 1 s"),
        ({"json": {"enum": []}}, "no value fits"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "file:///nowhere.json"}}, "not present"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a)|(b"}, "unopened group"),
    ],
)
def test_a_grammar_that_cannot_be_followed_is_refused(renderer, monkeypatch, shape, reason):
    monkeypatch.setattr(grammar, "_COMPILE_SECONDS", 1)
    with pytest.raises(RequestError, match=f"^(shape|structured_outputs) cannot be .*{reason}"):
        make_request(renderer, shape=shape)
    with pytest.raises(RequestError, match=reason):
        make_request(renderer, shape=shape, tools=TOOLS)
    make_request(renderer, shape={"json": chain_of_references(30)})


@pytest.mark.parametrize("source", ['root ::= call\ncall ::= "yes"', 'start: "yes"\n%ignore "_"'])
def test_with_tools_the_model_calls_one_or_follows_the_callers_grammar(renderer, source):
    _, request = make_request(renderer, "hermes", {"grammar": source}, tools=TOOLS)
    call = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'
    texts = ["yes", call, "no", f"yes{call}", call.replace("{}", "_{}")]
    assert [text for text in texts if allows(renderer, request, text)] == ["yes", call]
