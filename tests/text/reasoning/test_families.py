"""Each family's marks, end tokens and grammars, as they are found from its folder."""

import json
from dataclasses import replace

import jsonschema
import pytest

from tandem import LLM, RequestError, SamplingParams
from tandem.core.model_files import ModelFiles
from tandem.core.reasoning import REASONING_PARSERS
from tandem.text.chat.messages import ChatOptions, Message
from tandem.text.renderer import Renderer
from tandem.text.tool_calls.formats import TOOL_FORMATS
from tests.helpers.chat_tokenizer import WEATHER, add_tokenizer, tool
from tests.helpers.family_folders import FAMILIES, save_family
from tests.helpers.tiny_models import edit_json, save_random_model
from tests.text.chat.templates import ASK, call, calling, result, says
from tests.text.reasoning.test_channels import allows
from tests.text.test_input_processor import make_request, split_reasoning
from tests.text.tool_calls.answers import write_calls

END_TOKENS = {
    "mistral_list": "</s>",
    "magistral": "</s>",
    "phi4_mini": "<|endoftext|> <|end|>",
    "glm45": "<|endoftext|> <|user|> <|observation|>",
    "kimi_k2": "[EOS] <|im_end|>",
    "minimax_m2": "[e~[",
    "qwen3_5": "<|endoftext|> <|im_end|>",
    "gemma4": "<eos> <turn|> <|tool_response>",
    "gemma3": "<eos> <end_of_turn>",
    "gpt_oss": "<|return|> <|call|>",
}
PARSERS = {"magistral": "mistral", "qwen3_5": "qwen3", "gpt_oss": "openai_gptoss"}
REASONING = [name for name, family in FAMILIES.items() if family.reasoning]


def prompt_of(renderer, *messages):
    return renderer.render_chat([Message(**m) for m in messages], ChatOptions())


@pytest.mark.parametrize("name", FAMILIES)
def test_the_format_and_the_end_tokens_are_found(load, name):
    renderer = load(name)
    assert renderer.tool_format is TOOL_FORMATS.get(FAMILIES[name].tool_format)
    ends = {renderer.tokenizer.decode([token]) for token in renderer.limits(9).end_tokens}
    assert ends == {*END_TOKENS[name].split()}


@pytest.mark.parametrize("name", REASONING)
def test_vllms_name_gives_the_same_marks_to_a_model_of_another_type(load, tmp_path, name):
    edit_json(save_family(tmp_path, name) / "config.json", model_type="other")
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="TikTokenTokenizer")
    files = replace(ModelFiles.of(tmp_path), reasoning_parser=PARSERS.get(name, name))
    assert Renderer(files, 520, 900).reasoning.marks == load(name).reasoning.marks


def test_a_mistral_that_was_tuned_with_the_usual_tags_keeps_them(tmp_path):
    edit_json(add_tokenizer(tmp_path) / "config.json", model_type="mistral")
    assert Renderer(tmp_path, 520, 900).reasoning.marks.opening == "<think>"


@pytest.mark.parametrize("name", [n for n in FAMILIES if n not in ("gemma3", "gpt_oss")])
def test_a_required_call_is_held_to_its_schema_after_the_reasoning(load, name):
    renderer, family = load(name), FAMILIES[name]
    options = {"tools": [tool("f", WEATHER)], "tool_choice": "required"}
    request = make_request(renderer, options=options)
    thought = family.reasoning.replace("@", "Hm").strip("\n")
    for days, fits in ((2, True), (0, False)):
        text = write_calls(family.tool_format, ("f", {"city": "Å 🦜", "days": days}))
        assert allows(renderer, request, thought + text) == fits


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("glm45", "\n<think>a</think>\nb", ("a", "b")),
        ("glm45", "<think>a</think>b", ("a", "b")),
        ("glm45", "\nb<think>", ("", "b<think>")),
        ("gemma4", "<|channel>thought\nthought\n<channel|>b", ("thought\n", "b")),
        ("gemma4", "<|channel>thought\n<channel|>b", ("", "b")),
        ("gemma4", "<|channel>those<channel|>b", ("those", "b")),
        ("gemma4", "thought\nb", ("", "thought\nb")),
    ],
)
def test_what_stands_around_the_opening_tag_is_left_out(load, name, text, expected):
    assert split_reasoning(load(name), make_request(load(name)), text) == expected


def test_glms_prompt_gets_its_newline_only_where_the_device_must_see_the_tag(load):
    def ending(**fields):
        tokens = make_request(load("glm45"), **fields).tokens
        return load("glm45").tokenizer.decode(tokens).rpartition("<|assistant|>")[2]

    assert ending() == ending(enable_thinking=True) == ""
    assert ending(reasoning_max_tokens=5) == ending(structured_outputs={"regex": "a"}) == "\n"
    assert ending(enable_thinking=False) == "\n<think></think>"


def test_gemmas_prompt_opens_the_reasoning_after_a_result(load):
    request = make_request(load("gemma4"), [ASK, calling(call("f")), result("f", "R")])
    assert split_reasoning(load("gemma4"), request, "thought<channel|>b") == ("thought", "b")


def test_gemma_is_not_shown_a_role_that_its_template_only_prints(load):
    chat = [says("system", "S"), says("developer", "D"), ASK]
    assert "<|turn>system\nD" in prompt_of(load("gemma4"), *chat)


def test_gemmas_tokens_for_html_are_text_to_a_grammar_and_its_own_tags_are_not(load):
    request = make_request(load("gemma4"), structured_outputs={"regex": ".*"})
    assert allows(load("gemma4"), request, "a  <b>ꙮ")
    assert not allows(load("gemma4"), request, "a<|turn>")


def test_kimis_ids_carry_the_name_and_count_through_the_chat(load):
    same = [call(name) | {"id": "same"} for name in "fg"]
    answers = [says("tool", text, tool_call_id="same") for text in "RS"]
    chat = [ASK, calling(*same), *answers, calling(call("h"), call("f"))]
    prompt = prompt_of(load("kimi_k2"), *chat, result("f", "T"), result("h", "U"))
    for text in ("f:0:R", "g:1:S", "f:3:T", "h:2:U"):
        assert f"Return of functions.{text}" in prompt
        assert f"<|tool_call_begin|>functions.{text[:3]}<" in prompt


def test_a_template_with_no_tools_refuses_them_and_takes_any_order_of_roles(load):
    with pytest.raises(RequestError, match="ignores tools"):
        make_request(load("gemma3"), options={"tools": [tool("f")]})
    prompt = prompt_of(load("gemma3"), says("system", "S"), ASK, ASK)
    assert prompt == "<start_of_turn>user\nS\n\nQ\n\nQ<end_of_turn>\n"


@pytest.mark.parametrize("name", ["glm45", "gemma4", "gpt_oss", "kimi_k2"])
def test_a_model_that_would_reason_for_ever_stops_at_its_budget_and_fits_the_schema(tmp_path, name):
    save_random_model(tmp_path, "llama")
    save_family(tmp_path, name)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="TikTokenTokenizer")
    llm = LLM(tmp_path, device="cpu", num_blocks=32, reasoning_parser=PARSERS.get(name, name))
    tokenizer = Renderer(tmp_path, 500, 900).tokenizer
    opening = REASONING_PARSERS[PARSERS.get(name, name)].opening
    bias = {tokenizer.encode("z", False)[0]: 50}
    bias |= {} if name == "gpt_oss" else {tokenizer.token_id(opening): 51}
    fields = {"structured_outputs": {"json": WEATHER}, "reasoning_max_tokens": 4, "seed": 1}
    params = SamplingParams(max_tokens=200, logit_bias=bias, temperature=0, **fields)
    [output] = llm.chat([ASK], params)[0].outputs
    closing = tokenizer.token_id(REASONING_PARSERS[PARSERS.get(name, name)].closing)
    assert output.token_ids.index(closing) == 4 + (name != "gpt_oss")
    assert output.finish_reason == "stop"
    jsonschema.validate(json.loads(output.text), WEATHER)
