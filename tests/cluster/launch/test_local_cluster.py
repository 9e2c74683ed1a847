"""What is left when the launcher is killed, and what the launcher does when Ray dies under it."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.cluster.server import Server, eventually, is_alive, open_request

FLAGS = "--device cpu --prefill 0 --num-threads 1 --num-blocks 64"


def named(server, name):
    return [process for process in server.processes() if process.name() == name]


def scratch_folder(server):
    [raylet] = named(server, "raylet")
    return Path(raylet.environ()["RAY_SERVE_HAPROXY_BINARY_PATH"]).parent


def assert_all_end(processes, scratch):
    try:
        eventually(lambda: not scratch.exists() and not any(map(is_alive, processes)), 20)
    finally:
        for process in filter(is_alive, processes):
            process.kill()


def test_a_killed_launcher_leaves_nothing_and_its_port_serves_again(tiny_llama, monkeypatch):
    with Server(tiny_llama, FLAGS) as server, open_request(server, prompt=[5], max_tokens=9):
        processes, scratch = server.processes(), scratch_folder(server)
        # Neither could notice a death by itself, like an old HAProxy that waits for its streams.
        for process in (psutil.Process(server.actors()[0]["pid"]), *named(server, "haproxy")):
            process.suspend()
        server.process.kill()
        assert_all_end(processes, scratch)

    monkeypatch.setattr("tests.cluster.server.free_port", lambda: server.port)
    with Server(tiny_llama, FLAGS) as server:
        assert len(list(server.stream([5, 6], max_tokens=3))) == 3
        processes, scratch = server.processes(), scratch_folder(server)
        named(server, "raylet")[0].kill()
        assert server.process.wait(30) == 1
        assert not scratch.exists() and not any(map(is_alive, processes))
        assert "error: Ray's raylet has died" in server.log().splitlines()[-1]


@pytest.mark.parametrize("victim", ["gcs_server", "the process group"])
def test_a_death_during_start_up_leaves_nothing(tiny_llama, victim):
    server = Server(tiny_llama, FLAGS)
    try:
        eventually(lambda: any("ServeController" in p.name() for p in server.processes()), 120)
        processes, scratch = server.processes(), scratch_folder(server)
        if victim == "gcs_server":
            named(server, victim)[0].kill()
            assert server.process.wait(30) == 1
            assert "error: Ray's gcs_server has died" in server.log()
        else:
            os.killpg(server.process.pid, signal.SIGKILL)
        assert_all_end(processes, scratch)
    finally:
        server.stop()
