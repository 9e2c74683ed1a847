"""SIGTERM under load."""

import json
import os
import signal
import time
from itertools import islice

import openai
import pytest

from tests.cluster.server import Server, eventually, is_alive
from tests.cluster.steady_load import CASES, SteadyLoad, answers_of
from tests.helpers.tiny_models import save_random_model

TIMEOUT = 12


@pytest.mark.serial  # streams must finish within TIMEOUT
def test_sigterm_refuses_new_requests_finishes_streams_and_ends_the_rest_with_an_error(tmp_path):
    save_random_model(tmp_path, "llama", max_position_embeddings=200_000)
    answers = answers_of(tmp_path)
    flags = f"--device cpu --num-threads 1 --api-server-count 2 --shutdown-timeout {TIMEOUT}"
    with Server(tmp_path, flags) as server:
        processes = server.processes()
        endless = server.stream([9], max_tokens=190_000)
        next(endless)
        with SteadyLoad(server, answers, may_be_refused=True):
            prompt, fields = CASES[-1]
            stream = server.stream(prompt, **fields)
            start = list(islice(stream, 1))
            os.killpg(server.process.pid, signal.SIGTERM)  # as `timeout` does
            began = time.monotonic()
            eventually(lambda: all(server.request("/health")[0] == 503 for _ in range(4)), 5)
            assert start + list(stream) == answers[-1]

        with pytest.raises(openai.InternalServerError, match="is shutting down") as refusal:
            list(server.stream([1]))
        assert (refusal.value.status_code, refusal.value.code) == (503, "shutting_down")
        cluster = json.loads(server.request("/cluster")[1])
        assert cluster["state"] == "shutting_down" and cluster["events"][-1]["kind"] == "shutdown"
        assert server.request("/sleep", b"")[0] == 409

        with pytest.raises(openai.APIError, match="shut down before the request finished"):
            list(endless)
        assert server.process.wait(30) == 0
        assert TIMEOUT <= time.monotonic() - began < TIMEOUT + 20
        assert not any(map(is_alive, processes))
