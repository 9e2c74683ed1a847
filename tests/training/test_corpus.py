"""Training tasks from a user's file, and synthetic ones."""

import json
import os
from itertools import islice

import pytest

from tandem import TandemError
from tandem.text.renderer import Renderer
from tandem.training.corpus import MAX_BYTES, Corpus
from tandem.training.synthetic_data import synthetic_tasks

VOCAB, LENGTH = 49152, 64
TEXTS = [f"Note {i}: the caf\u00e9 opens\u2028at {i} o'clock." for i in range(40)]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture(scope="module")
def renderer(smollm_folder):
    return Renderer(smollm_folder, VOCAB, LENGTH)


@pytest.fixture
def read_tasks(renderer, tmp_path):
    def read(data, name="data.jsonl", count=100):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return list(islice(Corpus(tmp_path / name, renderer, VOCAB, LENGTH).tasks(0), count))

    return read


def test_each_text_is_read_once_or_held_out_and_then_the_model_goes_on_from_them(
    read_tasks, renderer
):
    tasks = read_tasks(LINES, count=500)
    read = [renderer.tokenizer.decode(task.prompt) for task in tasks if not task.new_tokens]
    assert len(read) == len(set(read)) == 37 and set(read) < set(TEXTS)
    assert sum(task.held_out for task in tasks) == 3
    for task in tasks[40:]:
        start = renderer.tokenizer.decode(task.prompt).rstrip("\ufffd")
        assert task.new_tokens and any(text.startswith(start) for text in read)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("data.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("data.jsonl", LINES.encode("utf-16")),
        ("data.jsonl", LINES.replace("\n", "\n\ufeff")),  # files joined end to end
        ("data.txt", LINES.rstrip()),
        ("DATA.JSON", json.dumps([{"id": 1, "text": text} for text in TEXTS], indent=2)),
        ("data.jsonl", "\n".join(map(json.dumps, TEXTS))),
    ],
)
def test_records_load_however_they_were_saved(read_tasks, name, data):
    assert read_tasks(data, name) == read_tasks(LINES)


def test_plain_text_is_cut_between_words(read_tasks, renderer):
    text = "\n".join(f"[{i}] line {i}" for i in range(300))
    tasks = read_tasks(text, "notes.txt")
    assert tasks == read_tasks(text.replace("\n", "\r\n").encode("utf-8-sig"), "notes.txt")
    read = [renderer.tokenizer.decode(task.prompt) for task in tasks if not task.new_tokens]
    assert all(part in text for part in read)
    assert 0.85 < len("".join(read)) / len(text) < 1
    assert max(len(task.prompt) + task.new_tokens for task in tasks) <= LENGTH


def test_the_model_answers_prompts_and_reads_answers(read_tasks, renderer):
    question, answer = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}

    def kinds(record):
        tasks = read_tasks(f"{json.dumps(record)}\n" * 200, count=200)
        return {
            (renderer.tokenizer.decode(t.prompt), t.new_tokens) for t in tasks if not t.held_out
        }

    [(chat, new_tokens)] = kinds({"messages": [question]})
    assert chat.endswith("Why?<|im_end|>\n<|im_start|>assistant\n") and new_tokens
    [(chat, new_tokens)] = kinds({"messages": [question, answer]})
    assert "assistant\nSo.<|im_end|>" in chat and not new_tokens
    assert kinds({"text": "", "token_ids": [], "prompt": "Why?"}) == {("Why?", LENGTH // 2)}
    assert kinds({"prompt": "Why?", "completion": " So \ud83d"}) == {("Why? So ?", 0)}
    assert kinds({"token_ids": renderer.tokenizer.encode("A b c d", False)}) == {("A b c d", 0)}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (LINES + '\n{"text": "cut', "line 42: not valid JSON"),
        (LINES + '{"body": "x"}', "line 41: a record needs text, messages, prompt or token_ids"),
        ('{"Text": "x"}', "line 1: 'Text' is not a known key; did you mean 'text'"),
        ('{"prompt": "a", "completon": "b"}', "line 1: 'completon' .* mean 'completion'"),
        ('[\n"a",\n"b"\n"c"]', "line 1: not valid JSON .* noticed on line 4"),
        ('{"text": 5}', "line 1: text is invalid"),
        ("\n7", "line 2: a record must be an object or a string"),
        ('{"messages": [{"content": "x"}]}', "line 1: messages needs 'role'"),
        ('{"token_ids": [49152]}', "line 1: token_ids must run from 0 to 49151"),
        ('["a",\n 7]', "line 1, item 2: a record must be"),
        ("[" * 100_000, "line 1: not valid JSON"),
        ("\ncaf\u00e9".encode("cp1252"), r"is not UTF-8 text \(line 2\)"),
        ("text".encode("utf-16-le"), "is not UTF-8 text"),
        (" \n", "has too little text"),
    ],
    ids=lambda value: repr(value[-16:]),
)
def test_a_bad_file_is_refused_with_its_line(read_tasks, data, message):
    with pytest.raises(TandemError, match=rf"data\.jsonl,? {message}"):
        read_tasks(data)


def test_reading_stops_when_there_is_no_time_for_more(renderer, tmp_path):
    (tmp_path / "data.jsonl").write_text(LINES * 50 + "not reached")
    asked = []
    Corpus(tmp_path / "data.jsonl", renderer, VOCAB, LENGTH, asked.append)
    assert asked == [1000]


def test_a_huge_file_is_refused_unread(renderer, tmp_path):
    (tmp_path / "huge.txt").touch()
    os.truncate(tmp_path / "huge.txt", MAX_BYTES + 1)
    with pytest.raises(TandemError, match="give a part of at most"):
        Corpus(tmp_path / "huge.txt", renderer, VOCAB, LENGTH)


def test_without_data_the_model_asks_and_then_answers(renderer):
    task, decode = next(synthetic_tasks(renderer, VOCAB, LENGTH, 0)), renderer.tokenizer.decode
    answer = task.follow_up(renderer.tokenizer.encode(" this? And cut", False))
    assert (
        decode(answer.prompt) == f"{decode(task.prompt)} this?<|im_end|>\n<|im_start|>assistant\n"
    )
