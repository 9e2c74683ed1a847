"""Load adds an actor and a prefill role, and calm removes both, under Ray's own autoscaler."""

import itertools
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tandem.cluster.ray_settings import free_port
from tests.cluster.server import Client, eventually
from tests.cluster.test_nodes import start_head
from tests.helpers.network_namespace import run_in_namespace

CLIENTS, FIELDS = 4, {"seed": 1, "max_tokens": 12}


@pytest.mark.timeout(500)
@pytest.mark.serial  # the controller decides by measured speeds
def test_the_cluster_grows_and_splits_under_load_and_undoes_both_afterwards(smollm_folder):
    script = f"from {__name__} import scenario; scenario({str(smollm_folder)!r})"
    done = run_in_namespace([sys.executable, "-c", script], timeout=480)
    assert done.returncode == 0, done.stdout[-6000:]


def scenario(folder):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        start_head(Path(scratch), idle_minutes=0.1)
        check(folder)


def check(folder):
    import ray
    from ray import serve

    from tandem import LLM, SamplingParams
    from tandem.cluster.application import application
    from tandem.cluster.common.names import APPLICATION
    from tandem.cluster.controller.resources import RankResources
    from tandem.core.config import ServeConfig
    from tandem.engine.spec_resolution import prepare_spec

    def roles():
        found = sorted(actor["role"] for actor in server.actors() if actor["state"] == "serving")
        if found != history[-1]:
            history.append(found)
            print(time.strftime("%X"), found, flush=True)  # shown on failure
        return found

    def nodes():
        return sum(node["Alive"] for node in ray.nodes())

    def prompt(number):
        return [100 + number] * 200

    def ask_until_done():
        while not is_done.is_set():
            number = next(numbers)
            answers[number] = list(server.stream(prompt(number), **FIELDS))

    # No prompt meets this limit, so speed counts for much, and a prefill actor is the fastest.
    settings = {"device": "cpu", "num_threads": 1, "num_blocks": 200}
    scaling = {"min_prefill": 0, "max_actors": 3, "actors_per_device": 1, "target_ttft_ms": 100}
    config = ServeConfig(model=folder, **settings, **scaling)
    server, spec = Client(folder, free_port()), prepare_spec(config)
    history = [None]
    ray.init("127.0.0.1:6379")
    serve.start(http_options={"host": "127.0.0.1", "port": server.port})
    serve.run(application(config, spec, RankResources.of(config, spec)), name=APPLICATION)
    eventually(lambda: server.request("/health")[0] == 200 and roles() == ["decode"] * 2, 150)
    assert nodes() == 2

    answers, numbers, is_done = {}, itertools.count(), threading.Event()
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(ask_until_done) for _ in range(CLIENTS)]
        try:
            eventually(lambda: len(roles()) == 3 and server.metric("handoffs_total"), 150)
        finally:
            is_done.set()
    for client in clients:
        client.result()
    assert nodes() == 3
    assert min(server.metric("prompts_run_total", role=role) for role in ("prefill", "decode")) > 0

    llm, params = LLM(folder, **settings), SamplingParams(ignore_eos=True, **FIELDS)
    for number, answer in answers.items():
        [output] = llm.generate(prompt(number), params)[0].outputs
        assert answer == list(zip(output.token_ids, output.token_logprobs, strict=True))
    eventually(lambda: roles() == ["decode"] * 2 and len(server.actors()) == 2, 150)
    assert server.metric("controller_decisions_total", kind="drain") == 1
    assert server.metric("actors_lost_total") == server.metric("replays_total") == 0
    eventually(lambda: nodes() == 2, 60)
    server.wait_until_idle()
