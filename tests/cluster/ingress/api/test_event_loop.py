"""The preprocessor and the response at sizes that no test's model could generate in time.

Stalls are measured in CPU time, which a busy machine does not stretch.
"""

import asyncio
import gc
import json
import pickle
import time
import weakref
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.cluster.common.errors import Unavailable
from tandem.cluster.ingress.api.generation_response import GenerationResponse
from tandem.cluster.ingress.api.json_encoding import encode_json, json_pieces, json_response
from tandem.cluster.ingress.api.openai.protocol import (
    DetokenizeBody,
    TokenizeBody,
)
from tandem.core.errors import RequestError
from tandem.core.output_tokens import PromptReport
from tandem.media.connector import MediaContext
from tests.cluster.ingress.api import heavy_requests as heavy
from tests.cluster.ingress.api.heavy_requests import HALF_CHARACTER, HELLO, HIGH_ID, LETTER_A
from tests.cluster.ingress.api.in_process import CONTEXT, SCOPE, Ingress
from tests.core.test_json_types import DOCUMENTS
from tests.helpers.chat_tokenizer import add_tokenizer, tool

pytestmark = pytest.mark.serial  # a busy machine stretches even a stall's CPU time

LONGEST_STALL = 0.2


@pytest.fixture
def ingress(tmp_path):
    return Ingress(add_tokenizer(tmp_path))


def check_no_stall(work):
    """Runs a coroutine beside a task that wakes each millisecond, and returns its result."""

    async def watch():
        task, longest = asyncio.ensure_future(work), 0
        while not task.done():
            began = time.process_time()
            await asyncio.sleep(0.001)
            longest = max(longest, time.process_time() - began)
        print(f"the longest stall was {longest:.3f} s")
        assert longest < LONGEST_STALL
        return task.result()

    gc.freeze()  # as Serve does after a replica has started
    try:
        return asyncio.run(watch())
    finally:
        gc.unfreeze()


RESPONSES = {"input": "a"}
MESSAGES = {"system": "a", "messages": HELLO, "max_tokens": CONTEXT}
MANY = {"prompt": [[5]] * 8, "n": 128}
CALL = '<tool_call>{"name": "f", "arguments": {"a": [1, "\\n"]}}</tool_call>'


@pytest.mark.parametrize(
    ("body", "output"),
    [
        ({"prompt": "a", "n": 60, "stop": heavy.near_stops()}, [LETTER_A] * 1000),
        ({"prompt": "a"}, [LETTER_A] * 100_000),
        ({"prompt": "a"}, [HALF_CHARACTER] * 10_000),
        (MANY | {"stream_options": {"continuous_usage_stats": True}}, [LETTER_A] * 65),
        (MANY | {"logprobs": 20}, [LETTER_A] * 10),
        ({"messages": HELLO, "logprobs": True, "top_logprobs": 20}, [LETTER_A] * 10_000),
        ({"messages": HELLO, "tools": [tool("f")]}, CALL * 2000),
        ({"prompt": [HIGH_ID] * 20_000, "echo": True, "logprobs": 20}, [LETTER_A]),
        ({"prompt": "\0" * 130_000, "echo": True, "n": 128}, [LETTER_A]),
        ({"prompt": [HIGH_ID] * 20_000, "prompt_logprobs": 20}, [LETTER_A]),
        ({"prompt": [HIGH_ID] * 130_000, "return_token_ids": True, "n": 128}, [LETTER_A]),
        (RESPONSES | {"top_logprobs": 20}, [LETTER_A] * 4000),
        (RESPONSES | {"tools": [{"type": "function", "name": "f"}]}, CALL * 1000),
        (MESSAGES, [LETTER_A] * 50_000),
    ],
    ids=[
        *("stops", "backlog", "bytes", "usage", "choices", "logprobs", "calls", "scores", "echo"),
        *("prompt logprobs", "prompt ids", "item's logprobs", "items", "long block"),
    ],
)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_large_response_is_made_in_short_turns(ingress, body, output, stream):
    ingress.output = list(ingress.renderer.encode(output))
    data = heavy.encode(body | {"stream": stream})
    start, *rest = check_no_stall(ingress.answer(data))
    assert (start["status"], rest[-1]["more_body"]) == (200, False)


@pytest.mark.parametrize(
    ("place", "filler", "count"),
    [
        *(("an unknown field", filler, 1_990_000) for filler in ("integers", "members", "objects")),
        ("an unsupported field", "long integers", 1_990_000),
        ("a number", "fractions", 1_990_000),
        ("a tool", "fractions", 49_000),
        ("a function", "members", 330_000),
        ("options", "members", 330_000),
        ("a call's name", "long integers", 1_990_000),
        ("a call's name", "fractions", 49_000),
        ("a call's arguments", "lists", 1_000_000),
        ("a schema's text", "lists", 1_000_000),
    ],
)
def test_a_large_body_is_read_without_holding_the_gil(ingress, place, filler, count):
    data = heavy.encode(heavy.stuffed_chat(place, filler, count))

    def prepare():
        with suppress(RequestError):
            ingress.prepare(data)

    check_no_stall(asyncio.to_thread(prepare))


def test_deep_json_comes_in_few_pieces_since_each_costs_its_depth():
    nested = dict.fromkeys(map(str, range(50_000)), 1)
    for _ in range(190):
        nested = {"a": nested}
    pieces = list(json_pieces(nested))
    assert len(pieces) < 50 and b"".join(pieces) == encode_json(nested)


def test_tokenizing_and_detokenizing_do_not_hold_the_gil(ingress):
    preprocessor, limits = ingress.preprocessor, ingress.limits

    def tokenize(characters):
        body = heavy.encode({"prompt": "🦜" * characters, "return_token_strs": True})
        request, _ = preprocessor.to_request(preprocessor.parse(TokenizeBody, body))
        tokens = preprocessor.tokenize(request, MediaContext())
        names = list(map(preprocessor.formatter.token_string, tokens))
        return json_response({"count": len(tokens), "tokens": tokens, "token_strs": names}).body

    def detokenize(body):
        parsed = preprocessor.parse(DetokenizeBody, body)
        return json_response({"prompt": preprocessor.detokenize(parsed.body.tokens, limits)}).body

    assert b'"count":2000000' in check_no_stall(asyncio.to_thread(tokenize, 500_000))
    with pytest.raises(RequestError, match=r"has 2,000,004 tokens.* more than 2,000,000"):
        tokenize(500_001)
    body = heavy.encode({"tokens": [LETTER_A] * 8 * CONTEXT})
    text = json.loads(check_no_stall(asyncio.to_thread(detokenize, body)))["prompt"]
    assert text == "a" * 8 * CONTEXT


def test_a_long_prompts_scores_hardly_hold_up_the_message_that_carries_them():
    scores = tuple((-at / 3, tuple((at + i, i / 7) for i in range(20))) for at in range(20_000))
    began = time.thread_time()
    report = pickle.loads(pickle.dumps(PromptReport(16, scores)))
    print(f"there and back took {(seconds := time.thread_time() - began):.3f} s")
    assert seconds < LONGEST_STALL / 2
    assert (report.cached_tokens, tuple(report.scores)) == (16, scores)
    assert (report.scores[-1], report.scores[60:70]) == (scores[-1], scores[60:70])


def test_the_choices_of_a_prompt_share_it_in_their_message_to_an_actor(ingress):
    choices = ingress.prepare({"prompt": [HIGH_ID] * 100_000, "n": 128}).choices
    sizes = [
        len(pickle.dumps([choice.generation.next_attempt("", "") for choice in some]))
        for some in (choices[:1], choices)
    ]
    assert sizes[1] < 1.5 * sizes[0]


def test_a_client_that_hangs_up_while_choices_start_leaves_none_running(ingress):
    ingress.output = [LETTER_A] * 1000
    asyncio.run(ingress.answer(MANY, hang_up_when=lambda: ingress.started > 8))
    assert 8 < ingress.started < 1024


@pytest.mark.parametrize("body", [{"prompt": "a"}, {"messages": HELLO}, RESPONSES, MESSAGES])
def test_what_is_left_of_a_response_does_not_hold_the_requests_body(ingress, body):
    builder = ingress.prepare(body | {"stream": True})

    async def send(_):
        raise ConnectionResetError

    response = GenerationResponse(ingress, builder, ExitStack())
    with pytest.raises(ConnectionResetError):
        asyncio.run(response(SCOPE, asyncio.Event().wait, send))
    gc.collect()
    assert ingress.last_body() is None and builder.usage().prompt


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_failed_request_is_freed_without_a_garbage_collection(ingress, stream):
    ingress.error = Unavailable("no decode actor is available")
    builder = ingress.prepare({"prompt": "a", "stream": stream})
    generation, messages = weakref.ref(builder.choices[0].generation), asyncio.Queue()
    response = GenerationResponse(ingress, builder, ExitStack())
    gc.disable()
    try:
        asyncio.run(response(SCOPE, asyncio.Event().wait, messages.put))
        assert generation() is None
    finally:
        gc.enable()
    assert messages.get_nowait()["status"] == (200 if stream else 503)


def test_a_response_that_is_cancelled_again_and_again_leaves_no_choice_running(ingress):
    async def cancel():
        task = asyncio.create_task(ingress.answer(MANY))
        while not task.done():
            await asyncio.sleep(0)
            if ingress.started == 1024:
                task.cancel()
        return task.cancelled()

    ingress.output, running = [LETTER_A] * 1000, ingress.running

    @contextmanager
    def slow_to_end(generation):
        with running(generation), ExitStack() as stack:
            stack.callback(time.sleep, 0.0001)
            yield

    ingress.running = slow_to_end
    assert asyncio.run(cancel()) and ingress.open == 0


def test_a_long_completion_is_the_same_whole_and_streamed(ingress):
    prompt, text = "The parrot 🦜 said: " * 20, "é, 日本 and 🦜! " * 20
    ingress.output = ingress.renderer.encode(text)
    body = {"prompt": [prompt, "b"], "n": 2, "echo": True, "logprobs": 2, "return_token_ids": True}
    whole = json.loads(ingress.text(body))
    chunks = ingress.chunks(body | {"stream_options": {"continuous_usage_stats": True}})
    assert [choice["text"] for choice in whole["choices"]] == [prompt + text] * 2 + ["b" + text] * 2
    for choice in whole["choices"]:
        parts = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [i for part in parts for i in part["token_ids"]] == choice["token_ids"]
        assert (choice["token_ids"], choice["finish_reason"]) == (ingress.output, "length")
        logprobs = choice["logprobs"]
        for name, values in logprobs.items():
            assert [value for part in parts for value in part["logprobs"][name]] == values
        for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
            assert token.startswith("bytes:") or choice["text"].startswith(token, offset)
    sent = accumulate(len(chunk["choices"][0]["token_ids"]) for chunk in chunks)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(sent)
    assert chunks[-1]["usage"] == whole["usage"]
    assert whole["usage"]["prompt_tokens_details"] == {"cached_tokens": 2}


@pytest.mark.parametrize("content", ["", "Some words. " * 20 + "Now:"])
def test_a_whole_chat_has_each_long_tool_call_in_one_piece(ingress, content):
    arguments, thought = json.dumps({"text": "x" * 300}), "Hm. " * 50
    call = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'
    ingress.output = ingress.renderer.encode(f"<think>{thought}</think>{content}{call * 2}")
    [choice] = json.loads(ingress.text({"messages": HELLO, "tools": [tool("f")]}))["choices"]
    calls = choice["message"].pop("tool_calls")
    assert [call["function"] for call in calls] == [{"name": "f", "arguments": arguments}] * 2
    expected = {"role": "assistant", "content": content or None, "reasoning_content": thought}
    assert choice["message"] == expected | {"reasoning": thought}


def test_a_stream_gets_its_whole_backlog_before_an_error(ingress):
    ingress.output, ingress.error = [LETTER_A] * 200, Unavailable("gone")
    *chunks, last = ingress.chunks({"prompt": "a"})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "a" * 200
    assert last["error"]["message"] == "gone"
    assert asyncio.run(ingress.answer({"prompt": "a"}))[0]["status"] == 503


@given(DOCUMENTS, st.sampled_from([1, 3000]))
def test_the_pieces_of_json_join_to_its_encoding(document, copies):
    value = {
        "list": [document] * min(copies, 3),
        "ids": [7] * copies,
        "text": "a🦜\n" * 30 * copies,
    }
    assert b"".join(json_pieces(value)) == encode_json(value)
