"""gpt-oss's harmony format: its messages, its grammars and its budget."""

import json

import pytest

from tandem import RequestError, SamplingParams, TandemError
from tandem.core.output_tokens import Tokens
from tandem.text.input_processor import InputProcessor
from tandem.text.output_processor import OutputProcessor
from tandem.text.renderer import Renderer
from tandem.text.structured_output.grammar_state import GrammarState
from tests.helpers.chat_tokenizer import WEATHER, tool
from tests.helpers.family_folders import save_family
from tests.helpers.tiny_models import edit_json
from tests.text.chat.templates import ASK, call, calling, result, says
from tests.text.test_input_processor import make_request
from tests.text.tool_calls.answers import make_parser

NEXT = "<|end|><|start|>assistant"
OPEN, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
PREAMBLE = "<|channel|>commentary<|message|>"
THOUGHT = f"{OPEN}Hm{NEXT}"
ARGUMENTS = json.dumps({"city": "Oslo", "days": 2})
HEADERS = [
    "<|channel|>commentary to=functions.f <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.f<|message|>",
    " to=functions.f<|channel|>commentary json<|message|>",
    " to=functions.f<|channel|>commentary <|constrain|>json<|message|>",
]
CALL = HEADERS[0] + ARGUMENTS


@pytest.fixture
def renderer(load):
    return load("gpt_oss")


def read(renderer, text, request=None):
    """The reasoning, the content and the calls."""
    request, ids = request or make_request(renderer), renderer.encode(text, False)
    markers = InputProcessor(renderer).markers
    output = OutputProcessor(request, renderer.tokenizer, markers, None, renderer.reasoning)
    output.extend(Tokens("", 0, ids, [0.0] * len(ids), "stop"))
    content, calls = make_parser("openai").feed(output.take_text(), final=True)
    return output.take_reasoning(), content, [(each.name, each.arguments) for each in calls]


def allows(renderer, request, text):
    state = GrammarState(renderer.vocabulary, request)
    assert not state.matcher.is_error(), state.matcher.get_error()
    state.accept_tokens(renderer.encode(text, False))
    return not state.matcher.is_error() and state.matcher.is_accepting()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL}Yes<|return|>", ("Hm", "Yes", [])),
        (f"{FINAL}to=functions.f<|return|>", ("", "to=functions.f", [])),
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}So{NEXT}{FINAL}Yes", ("Hm\nHm", "So\nYes", [])),
        (f"{PREAMBLE}So{NEXT}{THOUGHT}{CALL}<|call|>", ("Hm", "So", [("f", ARGUMENTS)])),
        *((f"{THOUGHT}{header}{{}}<|call|>", ("Hm", "", [("f", "{}")])) for header in HEADERS),
        (f"{HEADERS[2]}{{}}<|call|>", ("", "", [("f", "{}")])),
        ("<|channel|>analysis to=functions.f<|message|>{}<|call|>", ("", "", [("f", "{}")])),
        (f"{HEADERS[0]}{{}}{NEXT}{CALL}", ("", "", [("f", "{}"), ("f", ARGUMENTS)])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (f"{OPEN}Hm{FINAL}Yes", ("Hm", "Yes", [])),
        (f"{OPEN}Hm<|end|>{FINAL}Yes", ("Hm", "Yes", [])),
        (f"{OPEN}Hm<|call|>", ("Hm", "", [])),
        (f"{THOUGHT}<|channel|>commentary to=functions.", ("Hm", "", [])),
        (" today, no header<|return|>", ("", " today, no header", [])),
        ("to<|return|>", ("", "to", [])),
        ("to", ("", "to", [])),
    ],
)
def test_messages_go_to_reasoning_content_and_calls(renderer, text, expected):
    assert read(renderer, text) == expected


def test_endless_spaces_are_not_held_as_a_header(renderer):
    output = OutputProcessor(
        make_request(renderer), renderer.tokenizer, (), None, renderer.reasoning
    )
    output.extend(Tokens("", 0, renderer.encode(" ", False) * 300, [0.0] * 300, None))
    assert output.take_text() == " " * 300


def test_stop_strings_see_no_header_and_no_reasoning(renderer):
    request = make_request(renderer, stop=["assistant", "final", "Hm"])
    assert read(renderer, f"{THOUGHT}{FINAL}a final b", request) == ("Hm", "a ", [])
    assert read(renderer, THOUGHT + CALL, request) == ("Hm", "", [("f", ARGUMENTS)])


def test_a_call_and_an_answer_end_the_turn_but_the_end_of_a_message_never_does(renderer, tmp_path):
    ids = renderer.token_ids(["<|end|>", "<|call|>", "<|return|>"])
    edit_json(
        save_family(tmp_path, "gpt_oss") / "generation_config.json", eos_token_id=ids["<|end|>"]
    )
    for each in (renderer, Renderer(tmp_path, 520, 900)):
        assert each.limits(9).end_tokens == {ids["<|call|>"], ids["<|return|>"]}


def test_a_response_format_holds_only_the_final_message(renderer):
    request = make_request(renderer, structured_outputs={"json": WEATHER})
    assert request.tokens == make_request(renderer).tokens
    for text in (f"{THOUGHT}{FINAL}{ARGUMENTS}", f"{FINAL}{ARGUMENTS}"):
        assert allows(renderer, request, text) and read(renderer, text, request)[1] == ARGUMENTS
    for text in (ARGUMENTS, THOUGHT, f"{FINAL}{{}}", f"{PREAMBLE}So{NEXT}{FINAL}{ARGUMENTS}"):
        assert not allows(renderer, request, text)


@pytest.mark.parametrize("choice", ["required", tool("f"), "auto"], ids=str)
@pytest.mark.parametrize("budget", [None, 9])
def test_calls_are_held_to_their_tools_after_the_reasoning(renderer, choice, budget):
    options = {"tools": [tool("f", WEATHER, strict=True), tool("g")], "tool_choice": choice}
    request = make_request(renderer, options=options, reasoning_max_tokens=budget)
    InputProcessor(renderer).check(request, "tools")
    thought = THOUGHT.removeprefix(OPEN if budget else "")
    expected = {header + ARGUMENTS: True for header in HEADERS} | {
        f"{HEADERS[0]}{{}}": False,
        CALL.replace("commentary", "analysis"): False,
        CALL.replace(".f", ".h"): False,
        THOUGHT + CALL: False,
        f"{HEADERS[0].replace('.f', '.g')}{{}}": choice != tool("f"),
        f"{FINAL}Yes": choice == "auto",
        f"{PREAMBLE}So{NEXT}{CALL}": choice == "auto",
    }
    assert {text: allows(renderer, request, thought + text) for text in expected} == expected


def test_a_continued_answer_is_content_from_its_first_token(renderer):
    chat, options = [ASK, says("assistant", "It is ")], {"continue_final_message": True}
    fields = {"structured_outputs": {"choice": ["so"]}, "enable_thinking": False}
    request = make_request(renderer, chat, options, **fields)
    assert renderer.tokenizer.decode(request.tokens).endswith(f"{FINAL}It is ")
    assert allows(renderer, request, "so") and read(renderer, "to", request) == ("", "to", [])


def test_a_budget_opens_the_reasoning_in_the_prompt_and_bans_a_second_one(renderer):
    request, decode = make_request(renderer, reasoning_max_tokens=5), renderer.tokenizer.decode
    assert decode(request.tokens).endswith(f"assistant{OPEN}")
    assert request.reasoning[1:] == (renderer.tokenizer.token_id("<|end|>"), True, 5)
    assert read(renderer, f"Hm{NEXT}{FINAL}Yes", request) == ("Hm", "Yes", [])
    [banned] = request.params.bad_token_sequences
    assert decode(banned) == "<|start|>assistant<|channel|>an"
    assert (
        len(make_request(renderer, enable_thinking=False, truncate_prompt_tokens=20).tokens) == 20
    )


def test_a_completions_budget_needs_a_prompt_that_ends_in_the_reasoning(renderer):
    def complete(prompt):
        params = SamplingParams(reasoning_max_tokens=5)
        return InputProcessor(renderer).completion(prompt, params, renderer.limits(900))

    assert complete(f"<|start|>assistant{OPEN}So").reasoning.max_tokens == 5
    with pytest.raises(RequestError, match="reasoning_max_tokens needs a prompt that ends in"):
        complete("<|start|>assistant")


def test_text_beside_a_call_is_a_preamble_after_its_reasoning(renderer):
    turn = calling(call("f"), content="So") | {"reasoning": "Hm"}
    prompt = renderer.tokenizer.decode(make_request(renderer, [ASK, turn, result("f", "R")]).tokens)
    assert f"{THOUGHT}{PREAMBLE}So{NEXT} to=functions.f" in prompt


def test_a_result_is_not_quoted(renderer):
    request = make_request(renderer, [ASK, calling(call("f")), result("f", '{"a": "\n"}')])
    assert '<|message|>{"a": "\n"}<|end|>' in renderer.tokenizer.decode(request.tokens)


def test_a_default_that_the_template_cannot_print_is_restated(renderer):
    tools = [tool("f", {"properties": {"n": {"enum": [1, 2], "default": 1}}})]
    request = make_request(renderer, options={"tools": tools})
    assert '"default": "1"' in renderer.tokenizer.decode(request.tokens)


def test_the_channels_and_their_tool_format_go_only_with_each_other(load):
    assert InputProcessor(load("gpt_oss"), "openai").tool_format is load("gpt_oss").tool_format
    for name, parser in (("gpt_oss", "hermes"), ("glm45", "openai")):
        with pytest.raises(TandemError, match=f"--tool-call-parser is {parser}.*drop the flag"):
            InputProcessor(load(name), parser)
