"""Streamed text and stop strings, with each kind of tokenizer."""

import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tandem.core.output_tokens import Tokens
from tandem.core.sampling_params import SamplingParams
from tandem.text.output_processor import OutputProcessor
from tandem.text.renderer import Renderer

TEXTS = st.lists(st.sampled_from([*"🦜𠮷é \n,w", "world", " Hello", "  ", "日本"])).map("".join)


@pytest.fixture(scope="module", params=["smollm_folder", "piece_folder", "metaspace_folder"])
def renderer(request):
    return Renderer(request.getfixturevalue(request.param), 50_000, 1000)


def stream(renderer, prompt, ids, group=1, **fields):
    """The output, and its text after each group of tokens."""
    request = renderer.limits(1000).make_request(prompt, SamplingParams(**fields))
    output, deltas = OutputProcessor(request, renderer.tokenizer), []
    for start in range(0, len(ids), group):
        part, last = ids[start : start + group], start + group >= len(ids)
        output.extend(Tokens("", start, part, [0.0] * len(part), "length" if last else None))
        deltas.append(output.take_text())
    return output, deltas


def encode_continuation(renderer, text):
    prompt = renderer.tokenizer.encode("Hello:\n", True)
    ids = renderer.tokenizer.encode("Hello:\nA" + text, True)
    assert ids[: len(prompt)] == prompt
    return prompt, ids[len(prompt) :]


@given(text=TEXTS, group=st.integers(1, 4))
@example(text="🦜𠮷", group=1)
def test_deltas_join_to_the_whole_text(renderer, text, group):
    _, deltas = stream(renderer, *encode_continuation(renderer, text), group)
    assert "".join(deltas) == "A" + text


def test_the_first_word_keeps_its_leading_space(renderer):
    prompt = renderer.tokenizer.encode("Hello", True)
    ids = renderer.tokenizer.encode("Hello world", True)[len(prompt) :]
    assert "".join(stream(renderer, prompt, ids)[1]) == " world"


def test_special_and_unknown_tokens_give_no_text_and_swallow_no_space(renderer):
    prompt = renderer.tokenizer.encode("Hello", True)
    ids = renderer.tokenizer.encode("Hello world", True)[len(prompt) :]
    silent = [min(renderer.tokenizer.special_ids), 49_999]
    assert "".join(stream(renderer, prompt, silent + ids, ignore_eos=True)[1]) == " world"


def test_a_character_cut_off_by_the_length_limit_is_marked(renderer):
    prompt, ids = encode_continuation(renderer, "𠮷")
    text = "".join(stream(renderer, prompt, ids[:-1])[1])
    assert set(text) == {"A", "\ufffd"}


@given(text=TEXTS, stop=TEXTS.filter(bool).map(lambda stop: stop[:3]), group=st.integers(1, 4))
@example(text=" Hello world", stop="o w", group=1)
def test_text_ends_before_a_stop_string_however_tokens_are_grouped(renderer, text, stop, group):
    prompt, ids = encode_continuation(renderer, text)
    output, deltas = stream(renderer, prompt, ids, group, stop=stop)
    assert "".join(deltas) == "A" + text.split(stop)[0]
    assert output.finish_reason == ("stop" if stop in text else "length")
    assert output.token_ids == stream(renderer, prompt, ids, 1, stop=stop)[0].token_ids


def test_text_is_held_back_only_while_it_could_be_a_stop_string(renderer):
    _, deltas = stream(renderer, *encode_continuation(renderer, " world, Hello"), stop="world!")
    assert "".join(deltas[:-1]).startswith("A world,")


def test_random_tokens_give_the_same_text_in_any_grouping(renderer):
    ids = random.Random(0).choices(range(3, 330), k=600)
    texts = {"".join(stream(renderer, [5], ids, group)[1]) for group in (1, 7, 600)}
    assert len(texts) == 1
