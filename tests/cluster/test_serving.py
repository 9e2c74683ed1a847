"""SmolLM2 on one prefill and one decode actor, through the openai client."""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import openai
import psutil
import pytest

from tandem import LLM, SamplingParams
from tandem.ops.backend import Backend
from tests.cluster.server import Server, eventually, is_alive, open_request
from tests.helpers.tiny_models import SMOLLM

pytestmark = pytest.mark.serial  # it times the start and the stop

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."


@pytest.fixture(scope="module")
def server(smollm_folder):
    Backend.choose("cpu", None).build()
    with Server(SMOLLM, "--device cpu --min-remote-prefill 0") as server:
        yield server


def chat(server, **fields):
    fields = {"model": SMOLLM, "messages": QUESTION, "temperature": 0} | fields
    return server.client.chat.completions.create(**fields)


def random_prompt(length, seed):
    return random.Random(seed).choices(range(100, 40_000), k=length)


def test_it_is_ready_in_time_on_paddle_and_describes_itself(server):
    print(f"ready in {server.start_seconds:.0f} s")
    assert server.start_seconds < 45
    assert "(cpu, paddle)" in server.log()
    assert server.request("/health")[0] == 200
    assert [model.id for model in server.client.models.list()] == [SMOLLM]
    actors = server.actors()
    assert [actor["role"] for actor in actors] == ["prefill", "decode"]
    for actor in actors:
        assert actor["pid"] in [process.pid for process in server.processes()]
        assert actor["node"] == "127.0.0.1"
        assert actor["blocks"]["free"] == actor["blocks"]["total"] >= 8192 / 16


def test_a_chat_streams_the_right_answer_through_both_actors(server):
    chunks = list(chat(server, stream=True))
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content for delta in deltas) == ANSWER
    assert (deltas[0].role, deltas[0].content) == ("assistant", "The")
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]
    assert not any(chunk.usage for chunk in chunks)
    assert server.metric("kv_transfer_bytes_total") > 0
    assert server.metric("prefill_tokens_total", role="prefill") == 37
    assert server.metric("prefill_tokens_total", role="decode") == 0
    assert server.metric("time_to_first_token_seconds_count") == 1
    assert server.metric("generation_tokens_total") == 8


def test_usage_comes_whole_or_as_a_last_chunk(server):
    whole = chat(server)
    assert whole.choices[0].message.content == ANSWER
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (37, 8)
    *_, last = chat(server, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    running = chat(server, stream=True, stream_options={"continuous_usage_stats": True})
    counts = [chunk.usage.completion_tokens for chunk in running]
    assert counts == sorted(set(counts)) and counts[-1] == 8


@pytest.mark.parametrize(
    ("fields", "text", "tokens", "reason"),
    [
        ({"max_tokens": 1}, "The", 1, "length"),
        ({"max_tokens": 1, "max_completion_tokens": 3}, "The capital of", 3, "length"),
        ({"stop": "al of Fr"}, "The capit", 4, "stop"),
        ({"stop": ["zebra", "The"]}, "", 1, "stop"),
        ({"temperature": 1, "top_p": 0, "n": 1, "extra_body": {"best_of": 1}}, ANSWER, 8, "stop"),
        ({"max_tokens": 9, "extra_body": {"ignore_eos": True}}, ANSWER + "\n", 9, "length"),
    ],
)
def test_ways_of_ending(server, fields, text, tokens, reason):
    reply = chat(server, **fields)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (text, reason)
    assert reply.usage.completion_tokens == tokens
    assert "".join(c.choices[0].delta.content for c in chat(server, stream=True, **fields)) == text
    server.wait_until_idle()


def test_a_completion_takes_text_or_token_ids(server):
    texts = {
        server.client.completions.create(model=SMOLLM, prompt=prompt, temperature=0, max_tokens=1)
        .choices[0]
        .text
        for prompt in ("The capital of France is", [504, 3575, 282, 4649, 314])
    }
    assert texts == {" Paris"}


def test_a_busy_cluster_gives_the_same_bits_as_one_request_alone(server):
    cases = [
        (
            random_prompt(length, length),
            {"seed": length, "temperature": length % 2, "max_tokens": 12},
        )
        for length in (1, 15, 16, 17, 255, 256, 257)
    ]
    llm, expected = LLM(SMOLLM, device="cpu", max_num_batched_tokens=512), []
    for prompt, fields in cases:
        [output] = llm.generate(prompt, SamplingParams(ignore_eos=True, **fields))[0].outputs
        expected.append(list(zip(output.token_ids, output.token_logprobs, strict=True)))
    for _cache in ("cold", "warm"):
        with ThreadPoolExecutor(len(cases)) as pool:
            got = pool.map(lambda case: list(server.stream(case[0], **case[1])), cases)
        assert list(got) == expected


BAD_FIELDS = [
    ("prompt", []),
    ("prompt", ""),
    ("prompt", None),
    ("prompt", [49152]),
    ("prompt", [-1]),
    ("prompt", [2**70]),
    ("prompt", [1.5]),
    ("prompt", [True]),
    ("prompt", ["text", 7]),
    ("prompt", ["a"] * 1025),
    ("prompt", [1] * 8192),
    ("prompt", "word " * 10**6),
    ("max_tokens", 0),
    ("max_tokens", 10**30),
    ("min_tokens", 17),
    ("temperature", -1),
    ("temperature", "warm"),
    ("top_p", 1.5),
    ("top_k", 2**40),
    ("seed", 2**64),
    ("stop", [7]),
    ("stop", 7),
    ("stop_token_ids", [49152]),
    ("logit_bias", {"49152": 1}),
    ("logit_bias", {"word": 1}),
    ("repetition_penalty", 0),
    ("n", 0),
    ("n", 129),
    ("best_of", 2),
    ("logprobs", 21),
    ("stop", ["a"] * 65),
    ("stop", ["a" * 1025]),
    ("bad_words", [f"word{i}" for i in range(1000)]),
    ("cache_salt", ""),
    ("suffix", "the end"),
    ("use_beam_search", True),
    ("enable_thinking", True),
    ("reasoning_max_tokens", 10),
    ("guided_choice", []),
    ("guided_regex", "(a"),
    ("guided_json", "{"),
    ("guided_json", {"type": "giraffe"}),
    ("guided_json", {"enum": ["a" * (1 << 20)]}),
    ("guided_grammar", "start: A"),
    ("structured_outputs", {"regex": "a", "choice": ["b"]}),
    ("response_format", {"type": "json_schema"}),
    ("stream_options", []),
    ("messages", []),
    ("messages", "hello"),
    ("messages", [{"content": "no role"}]),
    ("messages", [{"role": "wizard", "content": "hi"}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    ("tools", [{"type": "function", "function": {"name": "f"}}]),  # its template ignores them
    ("tool_choice", "required"),
    ("top_logprobs", 3),
    ("reasoning_effort", 3),
    ("chat_template_kwargs", {"messages": []}),
]
CHAT_FIELDS = [field for field, _ in BAD_FIELDS[-10:]]


def test_bad_requests_get_a_4xx_and_leave_a_running_one_alone(server):
    fields = {"seed": 3, "max_tokens": 60}
    bystander = server.stream("Once upon a time", **fields)
    start = [next(bystander)]
    for field, value in BAD_FIELDS:
        path = "/v1/chat/completions" if field in CHAT_FIELDS else "/v1/completions"
        status, text = server.request(path, {"prompt": "hi", "messages": QUESTION, field: value})
        error = json.loads(text)["error"]
        assert (status, error["param"], error["type"]) == (400, field, "invalid_request_error")
        assert field in error["message"] and len(error["message"]) < 300
    for body, expected in [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": ' + b"[" * 10**5, 400),
        (b'{"prompt": "a", "extra": ' + b"[" * 201 + b"]" * 201 + b"}", 400),
        (b'{"prompt": [' + b"1," * 2_000_001 + b"1]}", 413),
        (b'{"prompt": [' + b"[]," * 500_000 + b"[]]}", 413),
        (b'{"prompt": "a", "model": "another"}', 404),
        (None, 405),
    ]:
        status, text = server.request("/v1/completions", body)
        assert (status, bool(json.loads(text)["error"]["message"])) == (expected, True)
    with pytest.raises(openai.APIStatusError) as refusal:
        server.client.completions.create(model=SMOLLM, prompt="a" * (16 << 20))
    assert refusal.value.status_code == 413
    assert start + list(bystander) == list(server.stream("Once upon a time", **fields))


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_hang_up_in_the_queue_or_in_prefill_free_their_blocks(server, stream):
    before = server.metric("prefill_tokens_total")
    connections = [
        open_request(server, prompt=random_prompt(4100, f"{stream}{i}"), stream=stream)
        for i in range(4)
    ]
    eventually(lambda: server.metric("num_requests_waiting", role="decode") == 1)
    eventually(lambda: server.metric("num_requests_waiting", role="ingress") == 2)
    eventually(lambda: server.actors("prefill")[0]["blocks"]["used"])
    for connection in connections:
        connection.close()
    server.wait_until_idle()
    assert server.metric("num_requests_waiting") == 0
    assert server.metric("prefill_tokens_total") - before < 3500


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_in_decode_frees_its_blocks(server, stream):
    before = server.metric("generation_tokens_total")
    with open_request(server, prompt="Count:", stream=stream):
        eventually(lambda: server.metric("generation_tokens_total") > before + 5)
    server.wait_until_idle(seconds=3)


def test_it_fits_in_4_gb_with_both_pools_full(server):
    list(server.stream(random_prompt(1024, "fill"), max_tokens=1))
    # Pools are touched only as they fill, so their whole size is added to what is resident.
    block_bytes = 30 * 2 * 3 * 16 * 64 * 4
    untouched = sum(actor["blocks"]["free"] for actor in server.actors()) * block_bytes
    resident = sum(process.memory_full_info().pss for process in server.processes())
    print(f"{resident / 1e9:.2f} GB resident, {untouched / 1e9:.2f} GB of pools untouched")
    assert resident + untouched < 4e9


def test_serving_prints_nothing_after_the_ready_message(server):
    """Comes before any process is killed, since Ray reports that."""
    assert chat(server).choices[0].message.content == ANSWER
    assert server.log().endswith("Ctrl-C stops it.\n")


def ingresses(server):
    found = []
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            if "tandem:ingress" in " ".join(process.cmdline()):
                found.append(process)
    return found


def test_a_dead_ingress_gives_its_blocks_back_and_is_replaced(server):
    [ingress] = ingresses(server)
    decode = psutil.Process(server.actors("decode")[0]["pid"])
    with open_request(server, prompt="Count:", stream=True) as connection:
        connection.recv(1)
        ingress.kill()
        connection.settimeout(10)  # the stream must end, not hang
        with suppress(ConnectionResetError):
            assert b"[DONE]" not in b"".join(iter(lambda: connection.recv(1 << 16), b""))
    # No request yet: HAProxy could send it down a connection to the dead process.
    eventually(lambda: set(ingresses(server)) - {ingress}, seconds=60)
    eventually(lambda: server.request("/health")[0] == 200, seconds=60)
    server.wait_until_idle(seconds=20)
    assert is_alive(decode)
    assert chat(server).choices[0].message.content == ANSWER


def test_ray_runs_no_usage_statistics_process(server):
    assert not any("dashboard.py" in " ".join(p.cmdline()) for p in server.processes())


def test_ctrl_c_leaves_nothing_running_even_mid_stream(server):
    stream = server.stream("Count:", max_tokens=4000)
    assert len(list(islice(stream, 2))) == 2
    processes, log, began = server.processes(), server.log(), time.monotonic()
    assert server.stop() == os.EX_OK
    assert time.monotonic() - began < 15
    assert not any(map(is_alive, processes))
    assert server.log() == log
