"""What the request log says of bodies and of bugs."""

import json

from fastapi import FastAPI
from fastapi.testclient import TestClient

from tandem.cluster.ingress.api.error_handlers import add_error_handlers
from tests.cluster.server import eventually


def test_a_body_is_logged_on_one_line_and_no_key_is(shared_server):
    body = b'{"prompt": [5, 6], "max_tokens": 1,\r\n"user": "xylophone"\n}'
    status, text = shared_server.request("/v1/completions", body)
    assert status == 200
    request_id = json.loads(text)["id"].removeprefix("cmpl-")
    eventually(lambda: f"request {request_id} has the body {body!r}\n" in shared_server.ray_logs())
    assert shared_server.key not in shared_server.ray_logs()


def test_a_bug_gets_a_500_and_its_message_cannot_forge_a_record(caplog):
    app = FastAPI()
    add_error_handlers(app)

    @app.get("/")
    def fail(text: str):
        raise ValueError(text)

    response = TestClient(app).get("/", params={"text": "a\nrequest 7 finished\r\x1b[2J"})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    first, *rest = caplog.records[0].getMessage().splitlines()
    assert first.endswith("failed:") and "  | ValueError: a" in rest
    assert all(line.startswith("  | ") and line.isprintable() for line in rest)
