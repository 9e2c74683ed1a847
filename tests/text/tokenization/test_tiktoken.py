"""Kimi's vocabulary, against the tiktoken library with the pattern that Kimi publishes."""

import base64
import shutil

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem import TandemError
from tandem.text.renderer import Renderer
from tandem.text.tokenization.detokenizer import Detokenizer
from tests.helpers.family_folders import KIMI_RANKS, save_family
from tests.helpers.tiny_models import edit_json

PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
FIRST = len(KIMI_RANKS)
SIZE = FIRST + 256
PIECES = [*"aAǅʰ々中あ\u0301'sS1٣ \n\r\t\xa0.🦜\0", "'LL", "<|im_end|>", "<|im_", "<think>"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=24).map("".join)
SEEDED = settings(max_examples=150, deadline=None, derandomize=True)


def write_ranks(folder, tokens):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("kimi"), "kimi_k2")


@pytest.fixture
def folder(kimi, tmp_path):
    return shutil.copytree(kimi, tmp_path / "copy")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Any two neighbouring characters merge, so a wrong split of the text changes the ids."""
    folder = tmp_path_factory.mktemp("pairs")
    letters = [*dict.fromkeys("".join(PIECES[:-3]))]
    tokens = [bytes([byte]) for byte in range(256)]
    tokens += [letter.encode()[:end] for letter in letters for end in (2, 3, 4)]
    tokens = [*dict.fromkeys(tokens + [(a + b).encode() for a in letters for b in letters])]
    write_ranks(folder, tokens)
    names = {len(tokens) + i: f"<|reserved_token_{len(tokens) + i}|>" for i in range(256)}
    listed = {len(tokens): "<|im_end|>", len(tokens) + 9: "<think>"}
    added = {index: {"content": text, "special": "|" in text} for index, text in listed.items()}
    path = folder / "tokenizer_config.json"
    edit_json(path, tokenizer_class="TikTokenTokenizer", added_tokens_decoder=added)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    special = {text: index for index, text in (names | listed).items()}
    theirs = tiktoken.Encoding("k", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    return Renderer(folder, len(tokens) + 256, 100_000).tokenizer, theirs


@given(TEXTS)
@SEEDED
def test_ids_are_the_librarys_and_stream_back_as_the_text(pair, text):
    ours, theirs = pair
    text += f"<|reserved_token_{ours.size - 1}|>"
    ids = ours.encode(text, True)
    assert ids == theirs.encode(text, allowed_special="all") and ids[-1] == ours.size - 1
    detokenizer = Detokenizer(ours, [], frozenset())
    assert "".join(map(detokenizer.add, ids)) + detokenizer.flush() == text


@pytest.mark.parametrize("unit", [" ", "中"])
def test_a_run_too_long_for_the_library_is_cut_but_never_within_a_token(pair, unit):
    ours, _ = pair
    text = "中" * 24_995 + "<|im_end|>" + unit * 1_100_000
    ids = ours.encode(text, False)
    assert ours.decode(ids) == text and ids.count(ours.token_id("<|im_end|>")) == 1


def test_only_tokens_that_the_settings_call_plain_are_shown(kimi):
    renderer = Renderer(kimi, SIZE + 8, 100)
    tokenizer = renderer.tokenizer
    assert tokenizer.token_id("<think>") in tokenizer.added_ids - tokenizer.special_ids
    assert {tokenizer.token_id("<|im_end|>"), SIZE - 1} < tokenizer.special_ids
    assert tokenizer.decode([97, SIZE + 7]) == "a"
    assert renderer.token_bytes(0xE4) == b"\xe4"
    assert renderer.vocabulary.is_special_token(SIZE + 7)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_gives_the_same_ids(kimi, folder, encoding):
    text = (kimi / "tiktoken.model").read_text().replace(" ", "\t").replace("\n", " \r\n\r\n")
    (folder / "tiktoken.model").write_bytes(text.encode(encoding))
    ids = [Renderer(each, SIZE, 100).encode("in the 中<think>") for each in (kimi, folder)]
    assert ids[0] == ids[1]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: "version https://git-lfs.github.com/spec/v1\n", "line 1 .*git lfs pull"),
        (lambda text: text.replace("AQ== 1", "A*Q== 1"), "line 2 is 'A.Q== 1'"),
        (lambda text: text.replace("AQ== 1", "AA== 1"), "line 2 repeats a token"),
        (lambda text: text.replace("AQ== 1", "AQ== 0"), "no token has rank 1"),
        (lambda text: "", "no token is byte 0"),
        (lambda text: text + f"enp6 {FIRST}\n", f"gives '.BOS.' the id {FIRST}"),
        (
            lambda text: text.rsplit("\n", 2)[0],
            f"has {FIRST - 1} tokens, .* first added .* {FIRST}",
        ),
    ],
)
def test_a_damaged_file_is_refused(folder, edit, message):
    (folder / "tiktoken.model").write_text(edit((folder / "tiktoken.model").read_text()))
    with pytest.raises(TandemError, match=message):
        Renderer(folder, SIZE, 100)


def test_another_class_is_refused_and_no_code_is_run(folder):
    (folder / "tokenization_own.py").write_text("raise SystemExit")
    path = folder / "tokenizer_config.json"
    edit_json(path, auto_map={"AutoTokenizer": ["tokenization_own.TikTokenTokenizer", None]})
    assert Renderer(folder, SIZE, 100).encode("a") == [97]
    edit_json(path, tokenizer_class="OwnTokenizer")
    with pytest.raises(TandemError, match=r"'OwnTokenizer', not TikTokenTokenizer.*--tokenizer"):
        Renderer(folder, SIZE, 100)
