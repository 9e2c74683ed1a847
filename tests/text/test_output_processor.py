import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tandem.core.output_tokens import Tokens
from tandem.core.sampling_params import SamplingParams
from tandem.text.output_processor import Output
from tandem.text.renderer import Prompter

TEXTS = st.lists(st.sampled_from([*"🦜𠮷é \n,w", "world", " Hello", "  ", "日本"])).map("".join)


@pytest.fixture(scope="module", params=["smollm_folder", "piece_folder", "metaspace_folder"])
def prompter(request):
    return Prompter(request.getfixturevalue(request.param), 50_000, 1000)


def stream(prompter, prompt, ids, group=1, **fields):
    """The output, and its text after each group of tokens."""
    request = prompter.limits(1000).make_request(prompt, SamplingParams(**fields))
    output, deltas = Output(request, prompter.tokenizer), []
    for start in range(0, len(ids), group):
        part, last = ids[start : start + group], start + group >= len(ids)
        output.extend(Tokens("", start, part, [0.0] * len(part), "length" if last else None))
        deltas.append(output.take_text())
    return output, deltas


def continuation(prompter, text):
    prompt = prompter.tokenizer.encode("Hello:\n", True)
    ids = prompter.tokenizer.encode("Hello:\nA" + text, True)
    assert ids[: len(prompt)] == prompt
    return prompt, ids[len(prompt) :]


@given(text=TEXTS, group=st.integers(1, 4))
@example(text="🦜𠮷", group=1)
def test_deltas_join_to_the_whole_text(prompter, text, group):
    _, deltas = stream(prompter, *continuation(prompter, text), group)
    assert "".join(deltas) == "A" + text


def test_the_first_word_keeps_its_leading_space(prompter):
    prompt = prompter.tokenizer.encode("Hello", True)
    ids = prompter.tokenizer.encode("Hello world", True)[len(prompt) :]
    assert "".join(stream(prompter, prompt, ids)[1]) == " world"


def test_special_and_unknown_tokens_give_no_text_and_swallow_no_space(prompter):
    prompt = prompter.tokenizer.encode("Hello", True)
    ids = prompter.tokenizer.encode("Hello world", True)[len(prompt) :]
    silent = [min(prompter.tokenizer.special_ids), 49_999]
    assert "".join(stream(prompter, prompt, silent + ids, ignore_eos=True)[1]) == " world"


def test_a_character_cut_off_by_the_length_limit_is_marked(prompter):
    prompt, ids = continuation(prompter, "𠮷")
    text = "".join(stream(prompter, prompt, ids[:-1])[1])
    assert set(text) == {"A", "\ufffd"}


@given(text=TEXTS, stop=TEXTS.filter(bool).map(lambda stop: stop[:3]), group=st.integers(1, 4))
@example(text=" Hello world", stop="o w", group=1)
def test_text_ends_before_a_stop_string_however_tokens_are_grouped(prompter, text, stop, group):
    prompt, ids = continuation(prompter, text)
    output, deltas = stream(prompter, prompt, ids, group, stop=stop)
    assert "".join(deltas) == "A" + text.split(stop)[0]
    assert output.finish_reason == ("stop" if stop in text else "length")
    assert output.token_ids == stream(prompter, prompt, ids, 1, stop=stop)[0].token_ids


def test_text_is_held_back_only_while_it_could_be_a_stop_string(prompter):
    _, deltas = stream(prompter, *continuation(prompter, " world, Hello"), stop="world!")
    assert "".join(deltas[:-1]).startswith("A world,")


def test_random_tokens_give_the_same_text_in_any_grouping(prompter):
    ids = random.Random(0).choices(range(3, 330), k=600)
    texts = {"".join(stream(prompter, [5], ids, group)[1]) for group in (1, 7, 600)}
    assert len(texts) == 1
