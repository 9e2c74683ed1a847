"""Two ingress replicas and two actors of each role, with small pools, through one fault after
another. The weights and the cache are FP8. The tests run in order."""

import asyncio
import json
import math
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import openai
import psutil
import pytest

from benchmarks.cluster import load_generator
from benchmarks.cluster.chaos import faults
from benchmarks.cluster.chaos.cluster import Cluster
from benchmarks.cluster.chaos.processes import CONTROLLER, INGRESS, find_processes, logged_requests
from benchmarks.cluster.chaos.runs import Load, inject_faults
from tandem import LLM, SamplingParams
from tests.cluster.server import Server, eventually, is_alive, open_request
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.client_recipes import stream_chat, stream_token_ids
from tests.helpers.quantized.checkpoint import quantize_checkpoint
from tests.helpers.quantized.fp8 import Fp8Blocks
from tests.helpers.tiny_models import save_random_model

pytestmark = pytest.mark.serial  # it times refusals, and how soon a fault is noticed

POOL_TOKENS = 4096


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_random_model(folder, "qwen3", max_position_embeddings=8192, num_hidden_layers=4)
    quantize_checkpoint(folder, Fp8Blocks())
    return add_tokenizer(folder)


@pytest.fixture(scope="module")
def server(folder):
    flags = "--device cpu --prefill 2 --decode 2 --min-remote-prefill 20 --num-blocks 256"
    flags += " --num-threads 1 --min-prefill 2 --min-decode 2 --enable-log-requests"
    flags += " --kv-cache-dtype fp8"
    with Server(folder, flags + " --api-server-count 2 --max-num-queued-reqs 24") as server:
        yield server


@pytest.fixture(scope="module")
def alone(folder):
    llm = LLM(folder, device="cpu", kv_cache_dtype="fp8")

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
    return find_processes(psutil.Process(server.process.pid), CONTROLLER)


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


def test_the_documented_clients_survive_the_death_of_their_ingress_replica(server, alone):
    def count_send(request):
        sends[request.headers["x-request-id"]] += 1

    def request(name):
        headers, extra = {"x-request-id": name}, {"ignore_eos": True}
        return {"model": server.model, "extra_headers": headers, "extra_body": extra, **LONG}

    def begin_on_each_replica(kind, open_stream):
        """HAProxy gives a request to the replica with fewer, so two are enough."""
        for name in (f"{kind}-0", f"{kind}-1"):
            streams[name] = open_stream(name)
            starts[name] = list(islice(streams[name], 5))

    eventually(lambda: all(len(serving(server)) == 4 for _ in "ab"), 90)
    sends, streams, starts = Counter(), {}, {}
    hooks = openai.DefaultHttpxClient(event_hooks={"request": [count_send]})
    client = server.client.with_options(http_client=hooks)
    chat, prompt = {"messages": [{"role": "user", "content": "Hello"}]}, [4] * 50
    whole = server.client.chat.completions.create(**chat, **request("whole"))
    victim, _ = find_processes(psutil.Process(server.process.pid), INGRESS)
    server.wait_until_idle()

    begin_on_each_replica("chat", lambda name: stream_chat(client, **chat, **request(name)))
    begin_on_each_replica("ids", lambda name: stream_token_ids(client, prompt, **request(name)))
    held = logged_requests(victim) & set(streams)
    victim.kill()
    with ThreadPoolExecutor(4) as pool:
        ends = dict(zip(streams, pool.map(list, streams.values()), strict=True))

    assert sorted(name[:-2] for name in held) == ["chat", "ids"]
    assert {name for name, count in sends.items() if count > 1} == held
    for number in "01":
        text = "".join(starts[f"chat-{number}"] + ends[f"chat-{number}"])
        assert text == whole.choices[0].message.content
        ids = starts[f"ids-{number}"] + ends[f"ids-{number}"]
        assert ids == [token for token, _ in alone(prompt, **LONG)]
    server.wait_until_idle(40)


# The chaos run can fail. tests/benchmarks/test_chaos.py has one that passes.


def run_chaos(server, alone, kind, change=lambda answer: answer):
    """What the run reports after one fault."""
    prompt, fields = [2] * 50, {"seed": 4, "max_tokens": 500}
    body = fields | {"prompt": prompt, "ignore_eos": True}
    load = Load([load_generator.Case(body, change(alone(prompt, **fields)))], clients=8, seed=0)
    cluster = Cluster(server.url, psutil.Process(server.process.pid), actors=4)
    return asyncio.run(inject_faults(cluster, load, count=1, kinds=[kind], overlap=1))


def test_the_chaos_run_fails_for_one_changed_bit_and_for_blocks_in_use(server, alone, monkeypatch):
    def change_last_bit(answer):
        token, logprob = answer[0]
        return [(token, math.nextafter(logprob, 0)), *answer[1:]]

    async def while_blocks_are_held(generator):
        with open_request(server, prompt=[1] * 50, n=8):
            eventually(lambda: any(actor["blocks"]["used"] for actor in server.actors()))
            return await leaked_blocks(generator)

    leaked_blocks = load_generator.LoadGenerator.leaked_blocks
    monkeypatch.setattr(load_generator.LoadGenerator, "leaked_blocks", while_blocks_are_held)
    monkeypatch.setattr(load_generator, "LEAK_SECONDS", 0)
    wrong, leak = run_chaos(server, alone, "actor-drained", change_last_bit)
    assert wrong.endswith("wrong streams") and leak.endswith("blocks leaked")
    server.wait_until_idle()


def test_the_chaos_run_excuses_no_stream_of_another_replica(server, alone, monkeypatch):
    def swap_logs(replica):
        """So the run kills one replica, and takes the other's requests for the victim's."""
        others = set(find_processes(psutil.Process(server.process.pid), INGRESS)) - {replica}
        return logged_requests(others.pop()) if others else set()

    monkeypatch.setattr(faults, "logged_requests", swap_logs)
    [lost] = run_chaos(server, alone, "ingress-killed")
    assert lost.endswith("lost streams")
