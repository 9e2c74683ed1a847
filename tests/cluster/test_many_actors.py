"""Two ingress replicas and two actors of each role, with small pools, through one fault after
another. The tests run in order."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import openai
import psutil
import pytest

from tandem import LLM, SamplingParams
from tests.cluster.server import Server, eventually, is_alive, open_request
from tests.helpers.tiny_models import save_random_model

POOL_TOKENS = 4096


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_random_model(folder, "qwen3", max_position_embeddings=8192, num_hidden_layers=4)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = "--device cpu --prefill 2 --decode 2 --min-remote-prefill 20 --num-blocks 256"
    flags += " --num-threads 1 --min-prefill 2 --min-decode 2"
    with Server(folder, flags + " --api-server-count 2 --max-num-queued-reqs 24") as server:
        yield server


@pytest.fixture(scope="module")
def alone(folder):
    llm = LLM(folder, device="cpu")

    def answer(prompt, **fields):
        [output] = llm.generate(prompt, SamplingParams(ignore_eos=True, **fields))[0].outputs
        return list(zip(output.token_ids, output.token_logprobs, strict=True))

    return answer


def test_a_short_prompt_stays_on_its_decode_actor(server, alone):
    assert list(server.stream([1] * 19, seed=0)) == alone([1] * 19, seed=0)
    eventually(lambda: server.metric("prefill_tokens_total", role="decode") == 19)
    assert server.metric("prefill_tokens_total", role="prefill") == 0


def test_32_long_generations_finish_in_small_pools_on_all_actors(server, alone):
    prompts, fields = [[i] * 100 for i in range(32)], {"seed": 1, "max_tokens": 500}
    with ThreadPoolExecutor(32) as pool:
        got = list(pool.map(lambda prompt: list(server.stream(prompt, **fields)), prompts))
    assert got == [alone(prompt, **fields) for prompt in prompts]
    server.wait_until_idle()
    assert server.metric("num_preemptions_total") > 0
    assert server.metric("controller_decisions_total", kind="watermark") > 0
    assert all(actor["blocks"]["cached"] for actor in server.actors())


def test_every_replica_gives_the_counts_of_all(server):
    eventually(lambda: server.metric("request_success_total") == 33)
    assert {server.metric("generation_tokens_total") for _ in range(6)} == {16 + 32 * 500}


def test_requests_past_the_limit_get_a_quick_429(server):
    with ExitStack() as clients:
        for _ in range(48):
            clients.enter_context(open_request(server, prompt=[1]))
            time.sleep(0.01)
        began = time.monotonic()
        with pytest.raises(openai.RateLimitError, match="max-num-queued-reqs") as refusal:
            list(server.stream([1], max_tokens=1))
        assert time.monotonic() - began < 1
        assert refusal.value.response.headers["retry-after"] == "1"
    server.wait_until_idle()


def test_a_prompt_larger_than_a_whole_pool_is_a_400(server):
    with pytest.raises(openai.BadRequestError, match="the KV pool holds 4,096"):
        list(server.stream([1] * POOL_TOKENS))


LONG = {"seed": 2, "max_tokens": 2000}


def begin(server, prompt):
    """A stream that has begun, its start, and its decode actor."""
    eventually(lambda: all(len(serving(server)) == 4 for _ in "ab"), 90)
    server.wait_until_idle()
    stream = server.stream(prompt, **LONG)
    start = list(islice(stream, 5))
    [busy] = eventually(lambda: [actor for actor in server.actors("decode") if actor["running"]])
    return stream, start, busy


def serving(server):
    return [actor["id"] for actor in server.actors() if actor["state"] == "serving"]


def controller(server):
    return [p for p in server.processes() if is_alive(p) and "tandem:controller" in p.name()]


def test_a_drained_actor_moves_its_stream_away_and_is_replaced(server, alone):
    stream, start, busy = begin(server, [6] * 50)
    replays = server.metric("replays_total")
    status, text = server.request(f"/cluster/actors/{busy['id']}/drain", {})
    assert (status, json.loads(text)["state"]) == (200, "draining")
    assert start + list(stream) == alone([6] * 50, **LONG)
    eventually(lambda: not psutil.pid_exists(busy["pid"]))
    assert server.metric("migrations_total") >= 1 and server.metric("replays_total") == replays
    assert server.request(f"/cluster/actors/{busy['id']}/drain", {})[0] == 404


def test_a_killed_actor_is_noticed_in_2_s_and_its_stream_goes_on(server, alone):
    stream, start, busy = begin(server, [7] * 50)
    replays = server.metric("replays_total")
    os.kill(busy["pid"], signal.SIGKILL)
    eventually(lambda: busy["id"] not in serving(server), seconds=2)
    assert start + list(stream) == alone([7] * 50, **LONG)
    eventually(lambda: server.metric("replays_total") == replays + 1)


def test_a_frozen_actor_is_noticed_in_15_s_and_thawing_it_changes_nothing(server, alone):
    stream, start, busy = begin(server, [8] * 50)
    process = psutil.Process(busy["pid"])
    process.suspend()
    eventually(lambda: busy["id"] not in serving(server), seconds=15)
    eventually(lambda: server.metric("actors_lost_total") == 2)
    process.resume()
    assert start + list(stream) == alone([8] * 50, **LONG)
    eventually(lambda: not is_alive(process), 20)


def test_killing_the_controller_interrupts_nothing(server, alone):
    stream, start, _ = begin(server, [9] * 50)
    time.sleep(1)  # for the counts of the last test
    ended = server.metric("request_success_total")
    actors, starts = serving(server), server.metric("controller_decisions_total", kind="start")
    [first] = controller(server)
    first.kill()
    assert list(server.stream([3] * 99, seed=3)) == alone([3] * 99, seed=3)
    assert start + list(stream) == alone([9] * 50, **LONG)
    eventually(lambda: server.metric("request_success_total") == ended + 2, 60)
    assert controller(server) not in ([], [first]) and serving(server) == actors
    assert server.metric("controller_decisions_total", kind="start") == starts == 7


def test_a_prompt_is_prefilled_locally_when_its_prefill_actor_freezes(server, alone):
    prefills = [psutil.Process(actor["pid"]) for actor in server.actors("prefill")]
    for process in prefills:
        process.suspend()
    began = time.monotonic()
    assert list(server.stream([9] * 500, seed=3)) == alone([9] * 500, seed=3)
    assert time.monotonic() - began < 15
    eventually(lambda: not any(map(is_alive, prefills)), 20)
    server.wait_until_idle()


def test_a_stream_waits_out_the_death_of_every_actor(server, alone):
    stream, start, _ = begin(server, [5] * 50)
    for actor in server.actors():
        os.kill(actor["pid"], signal.SIGKILL)
    eventually(lambda: server.request("/health")[0] == 503)
    assert start + list(stream) == alone([5] * 50, **LONG)
    server.wait_until_idle()
