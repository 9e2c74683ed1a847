"""Families whose own code treats text in ways that their settings do not show."""

import shutil

import pytest
import sentencepiece

from tandem import RequestError
from tandem.text.chat.messages import Message
from tandem.text.renderer import Renderer
from tests.helpers.tiny_models import edit_json
from tests.text.test_input_processor import make_request, split_reasoning

BOS, TURN, END, OPENING, CLOSING = 1, 330, 331, 332, 333
ADDED = {TURN: "[unused9]", END: "[unused10]", OPENING: "[unused16]", CLOSING: "[unused17]"}
TEMPLATE = "[unused9]{{ messages[0].content }}[unused10][unused9]fox"
HELLO = [Message(role="user", content="Hello")]


@pytest.fixture
def load(piece_folder, tmp_path):
    """A folder with a SentencePiece model alone, as both families are published."""

    def load(model_type, template=TEMPLATE, **settings):
        shutil.copy(piece_folder / "tokenizer.model", tmp_path)
        edit_json(tmp_path / "config.json", model_type=model_type)
        added = {i: {"content": token, "special": True} for i, token in ADDED.items()}
        settings |= {"bos_token": "<s>", "eos_token": ADDED[END], "added_tokens_decoder": added}
        edit_json(tmp_path / "tokenizer_config.json", chat_template=template, **settings)
        return Renderer(tmp_path, 334, 900)

    return load


@pytest.fixture
def pieces(piece_folder):
    return sentencepiece.SentencePieceProcessor(str(piece_folder / "tokenizer.model")).encode


@pytest.mark.parametrize("template", [TEMPLATE, "<s>" + TEMPLATE], ids=["plain", "writes BOS"])
def test_openpangus_prompts_start_with_one_bos(load, pieces, template):
    renderer = load("pangu_ultra_moe", template)
    expected = [BOS, TURN, *pieces("Hello"), END, TURN, *pieces("fox")]
    assert renderer.encode_chat(HELLO) == expected
    assert renderer.encode(renderer.render_chat(HELLO), False) == expected  # as training reads it
    assert renderer.encode("Hello") == [BOS, *pieces("Hello")]


def test_openpangus_settings_can_turn_its_bos_off(load):
    assert load("pangu_ultra_moe", add_bos_token=False).encode_chat(HELLO)[0] == TURN


def test_openpangus_reasoning_is_kept_apart_and_has_a_budget(load):
    renderer = load("pangu_ultra_moe")
    request = make_request(renderer, reasoning_max_tokens=7)
    assert request.reasoning == (OPENING, CLOSING, False, 7)
    parts = split_reasoning(renderer, request, "[unused16]the dog[unused17]Hello")
    assert [part.strip() for part in parts] == ["the dog", "Hello"]
    assert make_request(renderer, enable_thinking=False).reasoning.max_tokens == 0


@pytest.mark.parametrize("model_type", ["ernie4_5_moe_vl", "ernie4_5_vl_moe"])
def test_ernie_vls_prompts_get_no_bos(load, pieces, model_type):
    renderer = load(model_type)
    assert renderer.encode("Hello") == pieces("Hello")
    assert renderer.encode_chat(HELLO) == [TURN, *pieces("Hello"), END, TURN, *pieces("fox")]


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
def test_the_same_tokens_change_nothing_for_other_families(load, pieces, model_type):
    renderer = load(model_type)
    assert renderer.encode("Hello") == [BOS, *pieces("Hello")]
    assert renderer.tokenizer.decode(renderer.encode_chat(HELLO)).startswith("[unused9]Hello")
    assert make_request(renderer).reasoning is None
    with pytest.raises(RequestError, match="<think> and </think>"):
        make_request(renderer, enable_thinking=True)
