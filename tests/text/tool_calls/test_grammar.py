"""Whatever a format's grammar lets through, its parser must read as calls that fit their tools."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from llguidance import LLExecutor
from tokenizers import Tokenizer

from tandem.core.errors import RequestError
from tandem.core.output_tokens import Tokens
from tandem.core.sampling_params import SamplingParams
from tandem.text.chat.messages import ChatOptions, Message
from tandem.text.input_processor import InputProcessor
from tandem.text.output_processor import OutputProcessor
from tandem.text.renderer import Renderer
from tandem.text.structured_output import rewriting
from tandem.text.structured_output.grammar_state import GrammarState, compute_masks
from tandem.text.tool_calls.base import CallSchema
from tandem.text.tool_calls.formats import TOOL_FORMATS
from tests.helpers.chat_tokenizer import TEMPLATE, WEATHER, add_tokenizer, tool
from tests.text.structured_output.test_random_schemas import COUNT, random_schema
from tests.text.tool_calls.answers import make_parser, qwen_call, write_calls

EXECUTOR = LLExecutor(1)
TOOLS = [tool("weather", WEATHER), tool("weather.now"), tool("日付")]
SHORT = {"type": "string", "maxLength": 3}
POINT = {"properties": {"x": {"enum": [1, 2]}}, "required": ["x"], "additionalProperties": False}
PROPERTIES = {
    "code": {"type": "string", "pattern": "^[a-z]{2}\\d$"},
    "note": {"anyOf": [SHORT | {"minLength": 2}, {"type": "null"}]},
    "either": {"anyOf": [SHORT, {"type": "integer", "minimum": 10, "maximum": 12}]},
    "digit": {"enum": ["1", "2"]},
    "point": {"$ref": "#/$defs/point"},
    "points": {"type": "array", "items": {"$ref": "#/properties/point"}, "maxItems": 2},
    "on": {"type": "boolean"},
}
MIXED = {"type": "object", "properties": PROPERTIES, "required": ["code", "note"]}
MIXED |= {"additionalProperties": False, "$defs": {"point": POINT | {"type": "object"}}}
# SentencePiece cannot spell DeepSeek's tags, which have its sign for a space. gpt-oss's calls
# are tried with its channels, in tests/text/reasoning.
every_format = pytest.mark.parametrize(
    ("renderer", "format_name"),
    [
        (kind, name)
        for kind in ("tokens", "text", "pieces")
        for name in TOOL_FORMATS
        if name != "openai" and (kind != "pieces" or "deepseek" not in name)
    ],
    indirect=["renderer"],
    scope="module",
)


@pytest.fixture(scope="module", params=["tokens", "text", "pieces"])
def renderer(request, tmp_path_factory, piece_folder):
    """With markers that are special tokens, with plain ones, and with SentencePiece alone."""
    if request.param == "pieces":
        return Renderer(piece_folder, 340, 4000, TEMPLATE)
    folder = add_tokenizer(tmp_path_factory.mktemp("tags"), tool_tokens=False)
    if request.param == "tokens":
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        formats = [each for name, each in TOOL_FORMATS.items() if name != "openai"]
        tokenizer.add_special_tokens([tag for each in formats for tag in each.markers])
        tokenizer.save(str(folder / "tokenizer.json"))
    return Renderer(folder, 340, 4000)


class Chat:
    def __init__(self, renderer, format_name, tools, shape=None, **options):
        self._renderer, self._format_name, self._tools = renderer, format_name, tools
        self._processor = InputProcessor(renderer, format_name)
        self.request = self._processor.chat(
            [Message(role="user", content="Hello")],
            ChatOptions(tools=tools, chat_template_kwargs={"think": "closed"}, **options),
            SamplingParams(structured_outputs=shape),
            renderer.limits(4000),
        )

    def allows(self, text):
        state = GrammarState(self._renderer.vocabulary, self.request)
        assert not state.matcher.is_error(), state.matcher.get_error()
        state.accept_tokens(self._renderer.tokenizer.encode_continuation(text))
        return not state.matcher.is_error() and state.matcher.is_accepting()

    def random_calls(self, seed):
        """The name and the arguments of each call of a random walk through the masks."""
        state, rng, ids = (
            GrammarState(self._renderer.vocabulary, self.request),
            random.Random(seed),
            [],
        )
        while not ids or ids[-1] not in self.request.end_tokens:
            state.accept_tokens(ids[-1:])
            mask = np.frombuffer(compute_masks([state], EXECUTOR)[0], np.uint8)
            ids.append(int(rng.choice(np.flatnonzero(np.unpackbits(mask, bitorder="little")))))
        assert not state.matcher.is_error(), state.matcher.get_error()
        output = OutputProcessor(self.request, self._renderer.tokenizer, self._processor.markers)
        output.extend(Tokens("", 0, ids, [0.0] * len(ids), "stop"))
        parser = make_parser(self._format_name, self._tools)
        content, calls = parser.feed(output.take_text(), final=True)
        assert content == "" and len(calls) == parser.complete_calls > 0
        return [(call.name, json.loads(call.arguments)) for call in calls]


@every_format
@pytest.mark.parametrize("choice", ["required", tool("weather")], ids=["required", "named"])
def test_forced_calls_parse_and_fit_their_schemas(renderer, format_name, choice):
    chat = Chat(renderer, format_name, TOOLS, tool_choice=choice)
    answers = [chat.random_calls(seed) for seed in range(30)]
    calls = [call for answer in answers for call in answer]
    for name, arguments in calls:
        jsonschema.validate(arguments, WEATHER if name == "weather" else {"const": {}})
    assert len({name for name, _ in calls}) == (3 if choice == "required" else 1)
    assert (len(calls) > len(answers)) == (choice == "required" and format_name != "llama3_json")


@every_format
def test_a_strict_tool_leaves_text_free_and_holds_calls_to_the_schema(renderer, format_name):
    assert Chat(renderer, format_name, TOOLS).request.grammar is None
    tools = [tool("weather", WEATHER, strict=True), tool("loose", WEATHER)]
    chat = Chat(renderer, format_name, tools, parallel_tool_calls=False)
    with_choice = Chat(renderer, format_name, tools, {"choice": ["yes"]})
    call, tool_format = ("weather", {"city": "Oslo", "days": 2}), TOOL_FORMATS[format_name]
    good = write_calls(format_name, call)
    for text in ("Hello, <b>world</b>", good, write_calls(format_name, ("loose", {"any": 1}))):
        assert chat.allows(text), text
    for calls in ([("weather", {"city": "Oslo"})], [("other", {})], [call, call]):
        assert not chat.allows(write_calls(format_name, *calls)), calls
    assert [with_choice.allows(text) for text in (good, "yes", "no")] == [True, True, False]
    if tool_format.opening:
        assert chat.allows(f"Let me look.\n{good}")
        assert with_choice.allows(write_calls(format_name, call, call))
    if tool_format.wrapper:
        assert chat.allows("<response>\nHello\n</response>")


@pytest.mark.parametrize(
    ("renderer", "format_name", "walks"),
    [
        *((kind, "qwen3_coder", 40) for kind in ("tokens", "text", "pieces")),
        *((kind, name, 40) for kind in ("tokens", "text") for name in ("glm45", "gemma4")),
        ("text", "minimax_m2", 100),  # whose walks end sooner
    ],
    indirect=["renderer"],
    scope="module",
)
def test_bare_values_fit_a_strict_schema_of_mixed_types(renderer, format_name, walks):
    chat = Chat(renderer, format_name, [tool("f", MIXED, strict=True)], tool_choice=tool("f"))
    calls = [arguments for seed in range(walks) for _, arguments in chat.random_calls(seed)]
    for arguments in calls:
        jsonschema.validate(arguments, MIXED)
    assert {key for arguments in calls for key in arguments} == PROPERTIES.keys()
    for note, fits in ((None, True), ("xy", True), ("x", False)):
        text = write_calls(format_name, ("f", {"code": "CODE", "note": note}))
        assert chat.allows(re.sub(r'(<\|"\|>)?CODE(<\|"\|>)?', '"ab1"', text)) == fits


@pytest.mark.parametrize(
    ("format_name", "form"),
    [
        ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": @}, "id": "a23456789"}]'),
        ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {"a": @}}]'),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a23456789[ARGS]{"a": @}'),
        ("phi4_mini_json", 'Well, functools[{"name": "f", "arguments": {"a": @}}]'),
        ("glm45", "<tool_call>f<arg_key>a</arg_key><arg_value>@</arg_value></tool_call>"),
    ],
)
def test_a_strict_tool_holds_in_a_formats_other_forms(renderer, format_name, form):
    tools = [tool("f", {"properties": {"a": {"const": 1}}}, strict=True)]
    chat = Chat(renderer, format_name, tools)
    assert [chat.allows(form.replace("@", value)) for value in "12"] == [True, False]


@pytest.mark.parametrize("renderer", ["tokens"], indirect=True)
def test_every_walk_in_gemmas_notation_is_valid_against_a_random_schema(renderer):
    enforced = 0
    for seed in range(COUNT // 4):
        inner = random_schema(random.Random(seed), 2 + seed % 2)
        schema = {"properties": {"v": inner}, "required": ["v"]}
        try:
            chat = Chat(renderer, "gemma4", [tool("f", schema, strict=True)], tool_choice=tool("f"))
        except RequestError:
            continue
        enforced += 1
        for [(_, arguments)] in map(chat.random_calls, (seed, -seed - 1)):
            assert jsonschema.Draft202012Validator(schema).is_valid(arguments), seed
    assert enforced > COUNT / 8


def test_a_bare_string_may_hold_anything_but_its_own_end(renderer):
    tools = [tool("f", {"properties": {"text": {"type": "string"}}}, strict=True)]
    chat = Chat(renderer, "qwen3_coder", tools, tool_choice="required")
    assert chat.allows(qwen_call("f", text='if a < b:\n\n  print("</p>")\n</param\n'))
    assert not chat.allows(qwen_call("f", text="a\n<parameter=other>\nb"))


@pytest.mark.parametrize("renderer", ["text"], indirect=True)
@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, "has oneOf at its top"),
        ({"minProperties": 1}, "has minProperties at its top"),
        ({"properties": {"a>b": {}, "b": {}}}, "names a parameter 'a>b'"),
    ],
)
def test_what_bare_parameters_cannot_express_is_refused_only_if_strict(renderer, schema, reason):
    with pytest.raises(RequestError, match=f"'f' {reason}.*leave out strict"):
        Chat(renderer, "qwen3_coder", [tool("f", schema, strict=True)])
    chat = Chat(renderer, "qwen3_coder", [tool("f", schema)], tool_choice="required")
    assert chat.allows(qwen_call("f", b="1"))


def test_a_schema_whose_references_multiply_its_size_runs_out_of_time(monkeypatch):
    monkeypatch.setattr(rewriting, "_SECONDS", 0.1)
    properties = {f"p{index}": {"$ref": "#/$defs/word"} for index in range(5000)}
    word = {"type": "string", "enum": list(map(str, range(5000)))}
    call = CallSchema("f", {"properties": properties, "$defs": {"word": word}}, False)
    with pytest.raises(RequestError, match=r"more than 0\.1 s"):
        TOOL_FORMATS["qwen3_coder"].call_rules("call", call, {})
