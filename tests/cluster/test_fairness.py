"""Clients share a real server of two rows and 4-bit weights, whose target no step can meet."""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tandem import LLM, SamplingParams
from tests.cluster.server import Server, eventually
from tests.helpers.quantized.checkpoint import quantize_checkpoint
from tests.helpers.quantized.integers import Gptq
from tests.helpers.tiny_models import save_random_model

pytestmark = pytest.mark.serial  # the clients must keep up with the actor

FLOOD = {"max_tokens": 600}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"max_position_embeddings": 4096, "num_hidden_layers": 4, "intermediate_size": 256}
    save_random_model(folder, "llama", **sizes)
    quantize_checkpoint(folder, Gptq(desc_act=True))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = "--device cpu --prefill 0 --max-num-seqs 2 --num-threads 1 --target-itl-ms 0.001"
    with Server(folder, f"{flags} --target-ttft-ms 600000 --scheduling-policy priority") as server:
        yield server


@pytest.fixture
def send(server):
    """Sends a request from an address of the loopback network, and hangs up after the test."""
    with ExitStack() as connections:

        def send(address="127.0.0.2", headers=None, **fields):
            connection = http.client.HTTPConnection("127.0.0.1", server.port, 90, (address, 0))
            connections.enter_context(closing(connection))
            body = {"prompt": [1, 2, 3, 4], "max_tokens": 4, "ignore_eos": True} | fields
            connection.request("POST", "/v1/completions", json.dumps(body), headers or {})
            return connection

        yield send
    server.wait_until_idle(30)


def waiting(server):
    return server.actors()[0]["waiting"]


def rows_freed_before_answer(server, send, **fields):
    """The flood's requests that were given a row while this one waited, and as it ran."""
    before = waiting(server)
    assert before > 100
    assert send(**fields).getresponse().status == 200
    return before - waiting(server)


def test_the_target_is_warned_of_once_and_a_long_prompt_advances_beside_a_stream(server, folder):
    assert server.log().count("warning: --target-itl-ms is 0.001, but the shortest step") == 1
    stream, prompt = server.stream([1], max_tokens=4000), list(range(100)) * 15
    next(stream)
    got = list(server.stream(prompt, seed=1, max_tokens=9))
    stream.close()
    params = SamplingParams(seed=1, max_tokens=9, ignore_eos=True)
    [output] = LLM(folder, device="cpu").generate(prompt, params)[0].outputs
    assert got == list(zip(output.token_ids, output.token_logprobs, strict=True))
    assert server.metric("requests_by_latency_total", outcome="long_gaps") == 1
    assert server.metric("latency_target_seconds", latency="itl") == 1e-6


def test_a_flood_of_200_keeps_no_other_client_from_the_next_rows(server, send):
    for _ in range(230):
        send(user="flood", **FLOOD)
    eventually(lambda: waiting(server) >= 200)
    for other in {"user": "other"}, {"cache_salt": "other"}, {"address": "127.0.0.3"}:
        assert rows_freed_before_answer(server, send, **other) <= 4


def test_made_up_users_and_addresses_and_a_low_priority_gain_a_flood_little(server, send):
    for number in range(200):
        send(user=str(number), headers={"x-forwarded-for": f"10.0.0.{number}"}, **FLOOD)
    eventually(lambda: waiting(server) >= 170)
    assert rows_freed_before_answer(server, send, address="127.0.0.3") <= 4
    assert 5 <= rows_freed_before_answer(server, send, address="127.0.0.3", priority=9) <= 12


def test_a_request_with_128_choices_takes_turns_with_its_clients_next_one(server, send):
    send(n=128, **FLOOD)
    eventually(lambda: waiting(server) > 110)
    assert rows_freed_before_answer(server, send) <= 4


def test_lower_priorities_are_answered_first(server, send):
    blockers = send(n=2, max_tokens=4000)
    eventually(lambda: server.actors()[0]["running"] == 2)
    connections = {priority: send(priority=priority, **FLOOD) for priority in (5, 4, 0, 1, -3, -2)}
    eventually(lambda: waiting(server) == 6)
    blockers.close()

    def end_of(priority):
        connections[priority].getresponse().read()
        return time.monotonic()

    with ThreadPoolExecutor(6) as pool:
        ends = dict(zip(connections, pool.map(end_of, connections), strict=True))
    order = sorted(ends, key=ends.get)
    assert [set(order[first : first + 2]) for first in (0, 2, 4)] == [{-3, -2}, {0, 1}, {4, 5}]
    status, text = server.request("/v1/completions", {"prompt": [1], "priority": 2**63})
    assert status == 400 and json.loads(text)["error"]["param"] == "priority"
