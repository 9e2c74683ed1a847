"""Requests made from chats: their reasoning state, tools and sampling defaults."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tandem import RequestError, SamplingParams, TandemError
from tandem.core.output_tokens import Tokens
from tandem.text.chat.messages import ChatOptions, Message
from tandem.text.input_processor import InputProcessor
from tandem.text.output_processor import OutputProcessor
from tandem.text.renderer import Renderer
from tests.helpers.chat_tokenizer import TEMPLATE, WEATHER, add_tokenizer, tool
from tests.helpers.tiny_models import VOCAB, edit_json

HELLO = [{"role": "user", "content": "Is this a tag? <think>"}]


@pytest.fixture
def folder(tmp_path):
    return add_tokenizer(tmp_path)


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    return Renderer(add_tokenizer(tmp_path_factory.mktemp("tags")), VOCAB, 900)


def make_request(renderer, messages=HELLO, options=None, **fields):
    messages, options = [Message(**m) for m in messages], ChatOptions(**options or {})
    params = SamplingParams(**fields)
    return InputProcessor(renderer).chat(messages, options, params, renderer.limits(900))


def split_reasoning(renderer, request, text, cuts=()):
    """The reasoning and the answer, when the tokens come in groups."""
    ids, output = (
        renderer.tokenizer.encode(text, False),
        OutputProcessor(request, renderer.tokenizer, set(), None, renderer.reasoning),
    )
    edges, reasoning, answer = sorted({0, len(ids), *(c % len(ids) for c in cuts)}), "", ""
    for start, end in pairwise(edges):
        reason = "length" if end == len(ids) else None
        output.extend(Tokens("", start, ids[start:end], [0.0] * (end - start), reason))
        reasoning, answer = reasoning + output.take_reasoning(), answer + output.take_text()
    return reasoning, answer


@pytest.mark.parametrize(
    ("think", "text", "expected"),
    [
        ("open", "hm 🦜</think>\n\nYes</think>", ("hm 🦜", "Yes</think>")),
        ("open", "never ends", ("never ends", "")),
        ("open", "STOP here</think>a STOP b", ("STOP here", "a ")),
        ("closed", "<think>a</think>b", ("", "<think>a</think>b")),
        ("neither", "<think>a<think></think>\nb\n", ("a<think>", "b\n")),
        ("neither", "\nIt is <think>.", ("", "\nIt is <think>.")),
    ],
)
@given(cuts=st.lists(st.integers(0, 40)))
def test_reasoning_starts_in_the_prompts_state_however_it_is_cut(
    renderer, think, text, expected, cuts
):
    request = make_request(
        renderer, options={"chat_template_kwargs": {"think": think}}, stop="STOP"
    )
    assert split_reasoning(renderer, request, text, cuts) == expected


def test_a_message_can_be_continued_in_the_middle_of_its_reasoning(renderer):
    messages = [*HELLO, {"role": "assistant", "content": "<think>Let me "}]
    request = make_request(renderer, messages, {"continue_final_message": True})
    assert renderer.tokenizer.decode(request.tokens).endswith("assistant\n<think>Let me ")
    assert split_reasoning(renderer, request, "see</think>Yes") == ("see", "Yes")


def test_earlier_calls_reach_the_template_as_objects(renderer):
    calls = [{"function": {"name": "f", "arguments": text}} for text in ('{"a":"é"}', '{"cut')]
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": calls}]
    request = make_request(renderer, messages, {"tools": [tool("f", WEATHER)]})
    text = renderer.tokenizer.decode(request.tokens)
    assert '"arguments": {"a": "é"}}' in text and '"arguments": "{\\"cut"}' in text
    assert '{"name": "f", "parameters": {"type": "object"' in text


def test_tools_need_a_template_that_shows_them_and_a_known_format(folder):
    options = {"tools": [tool("f")]}
    text = "{{ messages[0].content }}"
    for template, reason in [(text, "ignores"), (text + "{{ tools }}", "--tool-call-parser")]:
        renderer = Renderer(folder, VOCAB, 900, template)
        with pytest.raises(RequestError, match=reason):
            make_request(renderer, options=options)
        assert make_request(renderer, options=options | {"tool_choice": "none"}).grammar is None
    named = [{"name": "default", "template": text}, {"name": "tool_use", "template": TEMPLATE}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    renderer = Renderer(folder, VOCAB, 900)
    assert (
        len(make_request(renderer).tokens)
        < 20
        < len(make_request(renderer, options=options).tokens)
    )


def test_defaults_come_from_the_generation_config_and_a_request_overrides_them(folder):
    path = folder / "generation_config.json"
    edit_json(path, temperature=0.6, top_k=20, top_p=None, max_new_tokens=2000, num_beams=1)
    renderer = Renderer(folder, VOCAB, 900)
    default, explicit = make_request(renderer), make_request(renderer, temperature=1, max_tokens=5)
    assert (default.params.temperature, default.params.top_k, default.max_length) == (0.6, 20, 900)
    assert (explicit.params.temperature, explicit.params.top_k, explicit.params.max_tokens) == (
        1,
        20,
        5,
    )
    edit_json(path, do_sample=False, max_new_tokens=30)
    params = make_request(Renderer(folder, VOCAB, 900), max_tokens=None).params
    assert (params.temperature, params.max_tokens) == (0, 30)
    edit_json(path, top_p="high")
    with pytest.raises(TandemError, match=r"generation_config\.json: top_p is invalid"):
        Renderer(folder, VOCAB, 900)


def test_empty_stop_strings_are_dropped():
    assert [SamplingParams(stop=stop).stop for stop in ("", [""], ["", "a"])] == [(), (), ("a",)]


@pytest.mark.parametrize("ids", [[], [1] * (2**19 + 1), ["a"] * 1000])
def test_a_bad_list_of_allowed_tokens_is_refused_with_no_error_per_item(ids):
    with pytest.raises(ValidationError, match="allowed_token_ids") as caught:
        SamplingParams(allowed_token_ids=ids)
    assert caught.value.error_count() <= 2


def test_allowed_tokens_go_with_tools_unless_those_need_a_grammar(renderer):
    options = {"tools": [tool("weather", WEATHER)]}
    request = make_request(renderer, options=options, allowed_token_ids=[0, 9, 9])
    assert int.from_bytes(request.grammar, "little") == 1 | 1 << 9
    with pytest.raises(RequestError, match="allowed_token_ids cannot go with"):
        make_request(renderer, options=options | {"tool_choice": "required"}, allowed_token_ids=[9])


def test_vllms_other_options_are_accepted_only_if_they_ask_for_nothing():
    def constraint(**more):
        return SamplingParams(structured_outputs={"json_object": True} | more)

    for pattern in (None, " ?", r"[\n\t ]*", r"\s{0,4}"):
        constraint(whitespace_pattern=pattern, disable_any_whitespace=True, structural_tag=None)
    for name, value in (
        ("whitespace_pattern", ""),
        ("whitespace_pattern", r"\n*"),
        ("structural_tag", "{}"),
    ):
        with pytest.raises(ValidationError, match=f"{name} is not supported"):
            constraint(**{name: value})


def test_a_fault_in_a_strict_tools_schema_names_the_tool(renderer):
    schema = {"properties": {"to": {"pattern": "(?=a)"}}}
    tools = [tool("loose", schema), tool("weather", WEATHER, strict=True)]
    assert make_request(renderer, options={"tools": tools, "tool_choice": "required"}).grammar
    with pytest.raises(RequestError, match=r"^tools .*#/properties/to/pattern.* of 'mail'\)$"):
        make_request(renderer, options={"tools": [*tools, tool("mail", schema, strict=True)]})
