"""Stalled, silent, greedy and foreign clients, against a real server with no key and each proxy."""

import re
import resource
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from tests.cluster.raw_http import answer, answered, head
from tests.cluster.server import Server, eventually, open_request
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.tiny_models import save_random_model

SMALL_BODY = b'{"prompt": [5, 6], "max_tokens": 1}'


@pytest.fixture(scope="module", params=["HAProxy", "the Python proxy"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_random_model(folder, "llama", max_position_embeddings=4096)
    flags = "--device cpu --prefill 0 --num-threads 1 --num-blocks 512 --enable-log-requests"
    variables = {"RAY_SERVE_ENABLE_HA_PROXY": str(int(request.param == "HAProxy"))}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))  # as in a login shell
    try:
        server = Server(add_tokenizer(folder), f"{flags} --max-body-memory 64", variables)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        with server:
            yield server
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def connect(server):
    with ExitStack() as connections:

        def connect(data=b""):
            connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
            connections.enter_context(connection).sendall(data)
            return connection

        yield connect


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def assert_serves(server):
    assert server.request("/health")[0] == 200
    assert server.request("/v1/completions", SMALL_BODY)[0] == 200


def resident_mib(server):
    """Of the proxy and the ingress, whose titles change with the call that they run."""
    chosen = [p for p in server.processes() if re.search("ingress|Proxy|haproxy", p.cmdline()[0])]
    assert len(chosen) >= 2
    return sum(process.memory_info().rss for process in chosen) >> 20


def test_silent_connections_keep_nobody_waiting_and_get_a_408(server, connect):
    kept = connect(head(len(SMALL_BODY)) + SMALL_BODY)
    assert answer(kept) == (200, None)
    silent = [connect() for _ in range(4200)]
    partial = connect(b"POST /v1/completions HTTP/1.1\r\nHo")
    assert_serves(server)
    assert not answered(silent)  # so it was not their end that let us in
    for connection in (silent[0], silent[-1], partial):
        assert read_to_end(connection).startswith(b"HTTP/1.1 408 ")
    kept.sendall(head(len(SMALL_BODY)) + SMALL_BODY)  # it has been idle for longer than that
    assert answer(kept) == (200, None)


def test_half_sent_bodies_take_no_room_and_get_a_408_but_a_steady_one_is_served(server, connect):
    stalled = [connect(head(100) + b'{"prompt":') for _ in range(2048)]
    assert_serves(server)
    assert not answered(stalled)
    steady = connect(head(4096 * 24 + len(SMALL_BODY)))
    for _ in range(24):  # longer than any deadline
        steady.sendall(b" " * 4096)
        time.sleep(1)
    steady.sendall(SMALL_BODY)
    assert answer(steady) == (200, None)
    for connection in (stalled[0], stalled[-1]):
        status, message = answer(connection)
        assert status == 408 and message.startswith("the body stopped after 10 bytes")


def test_unfinished_large_bodies_stay_within_the_budget_and_keep_nobody_out(server, connect):
    before, uploads = resident_mib(server), []
    for _ in range(50):
        uploads.append(connect(head(15_000_001)))
        with suppress(ConnectionError):
            uploads[-1].sendall(b" " * 15_000_000)
    eventually(lambda: len(answered(uploads)) >= 46, 15)  # four fit
    status, message = answer(uploads[0])
    assert status == 429 and "the 64 of --max-body-memory" in message
    assert resident_mib(server) - before < 300  # they are 715 MiB
    assert_serves(server)
    assert server.request("/v1/completions", b" " * 8_000_000 + SMALL_BODY)[0] == 200


def test_choices_that_arrive_together_do_not_pass_the_limit(server):
    for _ in range(2):  # the second time, all the room must be back
        with ExitStack() as clients:
            requests = [
                clients.enter_context(open_request(server, prompt=[5] * 64, n=128))
                for _ in range(60)
            ]
            eventually(lambda: len(answered(requests)) >= 60 - 2048 // 128, 30)  # noqa: B023
            refusals = list(map(answer, answered(requests)))
            assert len(refusals) <= 45
            assert all(s == 429 and "--max-num-queued-reqs" in text for s, text in refusals)
        server.wait_until_idle(60)


def test_no_text_of_a_client_starts_a_line_of_any_log(server, connect):
    text = "x\nFORGED\rFORGED\u2028FORGED\x1b[2J"
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    schema = {"name": "a", "schema": {"type": text, text: 1}}
    for path, body in (
        ("/v1/completions", {"prompt": text, text: 1}),
        ("/v1/completions", {"prompt": text, "model": text}),
        ("/v1/completions", {"prompt": text, "logit_bias": {text: 1}}),
        ("/v1/completions", {"prompt": text, "structured_outputs": {"regex": f"({text}"}}),
        ("/v1/chat/completions", chat | {"user": text, "stop": text, "cache_salt": text}),
        ("/v1/chat/completions", chat | {"response_format": {"json_schema": schema}}),
        ("/sleep", {text: 1}),
        ("/wake_up", {text: 1}),
        ("/wake_up", {"model_path": text}),
        ("/sleep?x%0AFORGED=1", {}),
        ("/cluster/actors/x%0AFORGED/drain", {}),
        ("/x%0AFORGED", {}),
    ):
        assert server.request(path, body)[0] < 500
    last = head(0, "/none", **{"X-Request-Id": "the-last"})
    assert answer(connect(last))[0] == 404
    eventually(lambda: "request the-last refused" in server.ray_logs())
    assert r"refused with 400 for 'x\nFORGED" in (logs := server.ray_logs())
    assert not [line for line in logs.splitlines() if line.startswith("FORGED")]
    assert "\x1b[2J" not in logs


def test_a_foreign_origin_or_host_is_refused_through_the_proxy(server, connect):
    own, rebound = f"127.0.0.1:{server.port}", f"evil.example:{server.port}"
    for path, headers in (
        ("/sleep", {"Host": own, "Origin": "http://evil.example"}),
        ("/sleep", {"Host": rebound}),
        ("/tokenize", {"Host": rebound, "Origin": f"http://{rebound}"}),
    ):
        assert answer(connect(head(0, path, **headers)))[0] == 403
    ours = head(0, "/reset_prefix_cache", Host=own, Origin=f"http://{own}")
    assert answer(connect(ours)) == (200, None)
