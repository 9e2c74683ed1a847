"""The log with --enable-log-requests."""

import json

from tests.cluster.server import eventually


def test_a_body_is_logged_on_one_line_and_no_key_is(shared_server):
    body = b'{"prompt": [5, 6], "max_tokens": 1,\r\n"user": "xylophone"\n}'
    status, text = shared_server.request("/v1/completions", body)
    assert status == 200
    request_id = json.loads(text)["id"].removeprefix("cmpl-")
    eventually(lambda: f"request {request_id} has the body {body!r}\n" in shared_server.ray_logs())
    assert shared_server.key not in shared_server.ray_logs()
