"""What the openai client gets from Serve's real proxies when no ingress replica answers."""

import os
import sys
import tempfile
from pathlib import Path

import openai
import pytest
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.testclient import TestClient

from tandem.cluster.ingress.api.proxy_errors import ProxyErrors
from tandem.cluster.ray_settings import configure_ray, free_port
from tests.cluster.server import Client, eventually
from tests.helpers.network_namespace import run_in_namespace


async def no_answer(scope, receive, send):
    pass


@pytest.mark.parametrize("proxy", [PlainTextResponse("unavailable", 503), no_answer])
def test_the_python_proxys_own_failures_are_rewritten(proxy):
    response = TestClient(ProxyErrors(proxy)).post("/v1/completions")
    assert (response.status_code, response.json()["error"]["code"]) == (503, "no_ingress")


@pytest.mark.parametrize(
    ("path", "answer"),
    [
        ("/health", JSONResponse({"error": {"code": "asleep"}}, 503)),
        ("/metrics", PlainTextResponse("tandem:actors 2")),
        ("/-/healthz", PlainTextResponse("draining", 503)),
    ],
)
def test_other_answers_pass_unchanged(path, answer):
    response = TestClient(ProxyErrors(answer)).get(path)
    assert (response.status_code, response.content) == (answer.status_code, answer.body)


class Ingress:
    """It starts unless `broken` exists. If `fatal` does, the next completion kills it."""

    def __init__(self, broken, fatal):
        assert not broken.exists()
        self._fatal = fatal

    async def __call__(self, request):
        if request.url.path == "/health":
            return JSONResponse({"error": {"code": "asleep"}}, 503)
        if request.method == "POST" and self._fatal.exists():
            self._fatal.unlink()
            os._exit(1)
        return {"id": "served"}


@pytest.mark.timeout(240)
@pytest.mark.parametrize("haproxy", ["1", "0"])
def test_a_proxy_with_no_ingress_answers_in_openais_form(haproxy, monkeypatch):
    monkeypatch.setenv("RAY_SERVE_ENABLE_HA_PROXY", haproxy)
    script = f"from {__name__} import run_scenario; run_scenario()"
    done = run_in_namespace([sys.executable, "-c", script], timeout=220)
    assert done.returncode == 0, done.stdout[-6000:]


def run_scenario():
    """Runs in a namespace, all of whose processes end with this one."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        configure_ray("127.0.0.1", Path(scratch), max_requests=100)
        os.environ["RAY_TMPDIR"] = scratch
        check_proxy(Path(scratch) / "broken", Path(scratch) / "fatal")


def check_proxy(broken, fatal):
    from ray import serve

    from tandem.cluster.common.ray_compat import start_local_cluster

    def complete(**options):
        return server.client.with_options(**options).completions.create(model="m", prompt="")

    def assert_no_ingress():
        with pytest.raises(openai.InternalServerError) as caught:
            complete()
        error = caught.value
        assert (error.status_code, error.type, error.code) == (503, "server_error", "no_ingress")
        assert error.response.headers["retry-after"] == "5"

    start_local_cluster()
    server = Client("m", free_port())
    serve.start(http_options={"host": "127.0.0.1", "port": server.port})
    # HAProxy's old process answers once more on a connection that is kept across its reload.
    with Client("m", server.port).client as early, pytest.raises(openai.NotFoundError):
        early.completions.create(model="m", prompt="")

    options = {"ray_actor_options": {"num_cpus": 0}, "max_constructor_retry_count": 1}
    application = serve.deployment(Ingress, **options).bind(broken, fatal)
    broken.touch()
    with pytest.raises(RuntimeError, match="Failed to update"):
        serve.run(application)
    eventually(lambda: server.request("/health")[0] != 404, 30)
    assert_no_ingress()

    broken.unlink()
    serve.run(application)
    eventually(lambda: server.request("/health") == (503, '{"error":{"code":"asleep"}}'), 30)
    fatal.touch()
    try:
        assert_no_ingress()
    except openai.APIConnectionError:  # HAProxy hangs up if it had reused its own connection
        assert os.environ["RAY_SERVE_ENABLE_HA_PROXY"] == "1"
    assert not fatal.exists()
    assert complete(max_retries=2).id == "served"  # the client's default
