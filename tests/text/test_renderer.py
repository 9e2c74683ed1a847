"""Tokenizing prompts and rendering chat templates."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import sentencepiece

from tandem import RequestError
from tandem.text.chat.messages import Message
from tandem.text.renderer import Renderer
from tests.helpers.tiny_models import edit_json

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
  {% generation %}{{ message.role }}:{{ message.content }}{% endgeneration %}
  {%- if 'tool_calls' in message %}!{% endif %};
{%- endfor %}"""
HELLO = [Message(role="user", content="Hello")]


def load(folder):
    return Renderer(folder, 332, 100)


@pytest.fixture
def folder(piece_folder, tmp_path):
    return shutil.copytree(piece_folder, tmp_path / "model")


def test_a_sentencepiece_model_alone_tokenizes_as_its_library_does(piece_folder):
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(piece_folder / "tokenizer.model"))
    renderer, text = load(piece_folder), "Hello  lazy 🦜"
    assert renderer.encode(text) == [pieces.bos_id(), *pieces.encode(text)]
    assert renderer.limits(100).end_tokens == {330}


def test_control_and_added_tokens_are_found_in_text(piece_folder):
    tokenizer, text = load(piece_folder).tokenizer, "<s>dog<think> the fox<|end|></s>"
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert [i for i in ids if i in (1, 2, 330, 331)] == [1, 331, 330, 2]
    assert tokenizer.decode(ids) == text
    assert tokenizer.special_ids == {1, 2, 330}


@pytest.mark.parametrize(
    "place", ["config", "named list", "jinja file", "json file", "windows file"]
)
def test_a_template_is_found_wherever_it_was_saved(folder, place):
    if place == "jinja file":
        edit_json(folder / "tokenizer_config.json", chat_template="outdated")
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    elif place == "windows file":
        (folder / "chat_template.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    elif place == "json file":
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    else:
        named = [{"name": "rag", "template": "other"}, {"name": "default", "template": TEMPLATE}]
        template = TEMPLATE if place == "config" else named
        edit_json(folder / "tokenizer_config.json", chat_template=template)
    renderer = load(folder)
    assert renderer.tokenizer.decode(renderer.encode_chat(HELLO)) == "<s>user:Hello;"


def test_a_template_that_writes_bos_gives_one_and_nothing_is_truncated(metaspace_folder, tmp_path):
    shutil.copytree(metaspace_folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "special_tokens_map.json", bos_token="<s>")
    edit_json(tmp_path / "tokenizer_config.json", chat_template=TEMPLATE)
    renderer = load(tmp_path)
    assert renderer.tokenizer.decode(renderer.encode_chat(HELLO)) == "<s>user:Hello;"
    assert renderer.encode("Hello").count(0) == 1


def test_messages_in_their_looser_forms_render_sensibly(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    renderer = load(folder)
    messages = [
        Message(role="developer", content=[{"type": "text", "text": "{{ 7 * 7 }}"}]),
        Message(role="assistant", content=None, tool_calls=[]),
    ]
    text = renderer.tokenizer.decode(renderer.encode_chat(messages))
    assert text == "<s>system:{{ 7 * 7 }};assistant:;"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has none"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_missing_or_failing_template_is_a_request_error(folder, template, message):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(RequestError, match=message):
        load(folder).encode_chat(HELLO)


@pytest.mark.parametrize(("text", "message"), [("a" * 3201, "3,201 char"), ("\ud800", "surrogate")])
def test_overlong_or_invalid_text_is_refused_before_it_is_tokenized(piece_folder, text, message):
    with pytest.raises(RequestError, match=message):
        load(piece_folder).encode(text)


@pytest.mark.parametrize("kind", ["smollm_folder", "piece_folder"])
@pytest.mark.serial  # it times another thread's pauses
def test_other_threads_run_while_a_huge_prompt_is_tokenized(kind, request):
    renderer = Renderer(request.getfixturevalue(kind), 50_000, 1 << 20)
    with ThreadPoolExecutor(1) as pool:
        times, work = [time.monotonic()], pool.submit(renderer.encode, "the lazy dogs " * 150_000)
        while not work.done():
            time.sleep(0.001)
            times.append(time.monotonic())
    gaps = [later - earlier for earlier, later in pairwise([*times, time.monotonic()])]
    print(f"{sum(gaps):.2f} s of tokenizing, longest gap {max(gaps):.3f} s")
    assert len(work.result()) > 400_000 and max(gaps) < sum(gaps) / 2
