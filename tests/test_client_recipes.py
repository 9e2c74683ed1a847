"""What the functions of docs/clients.md do with each way that a stream can fail.

tests/cluster/test_many_actors.py runs them against a real server.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest

from tests.helpers.client_recipes import stream_chat, stream_token_ids


def text(content, finish_reason=None):
    return {"choices": [{"delta": {"content": content}, "finish_reason": finish_reason}]}


def tokens(ids, finish_reason=None):
    return {"choices": [{"token_ids": ids, "finish_reason": finish_reason}]}


@contextmanager
def scripted_server(*responses):
    """Each response is a status or a list of events. Yields a client, and the bodies it sent."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            response = responses[len(bodies)]
            bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            status, events = (response, []) if isinstance(response, int) else (200, response)
            self.send_response(status)
            self.end_headers()
            self.wfile.write("".join(f"data: {json.dumps(e)}\n\n" for e in events).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield openai.OpenAI(base_url=url, api_key="-", max_retries=0), bodies
        finally:
            server.shutdown()


def chat(client):
    return stream_chat(client, tries=3, model="m", messages=[])


def complete(client):
    return stream_token_ids(client, [1], 4, tries=3, model="m")


def test_a_chat_is_sent_again_with_its_seed_and_other_chunks_are_skipped():
    again = [text("a"), text("bcd"), text("e", "stop")]
    with scripted_server([text("ab"), text("c")], 503, again) as (client, bodies):
        assert list(chat(client)) == ["ab", "c", "d", "e"]
    assert bodies == [bodies[0]] * 3 and "seed" in bodies[0]


@pytest.mark.parametrize("again", [[text("axcd", "stop")], [text("ab", "stop")]])
def test_a_chat_that_changes_is_not_spliced(again):
    with scripted_server([text("abc")], again) as (client, _):
        stream = chat(client)
        assert next(stream) == "abc"
        with pytest.raises(RuntimeError, match="changed"):
            next(stream)


def test_a_completion_continues_from_its_tokens():
    with scripted_server([tokens([2, 3])], 503, [tokens([4, 5], "length")]) as (client, bodies):
        assert list(complete(client)) == [2, 3, 4, 5]
    assert (bodies[2]["prompt"], bodies[2]["max_tokens"]) == ([1, 2, 3], 2)


@pytest.mark.parametrize("recipe", [chat, complete])
@pytest.mark.parametrize("response", [400, 500, [{"error": {"message": "it crashed actors"}}]])
def test_a_live_servers_error_is_not_retried(recipe, response):
    with scripted_server(response) as (client, bodies), pytest.raises(openai.APIError):
        list(recipe(client))
    assert len(bodies) == 1


@pytest.mark.parametrize("recipe", [chat, complete])
def test_the_tries_run_out(recipe):
    with scripted_server(503, [], 503) as (client, _), pytest.raises(RuntimeError, match="3 tries"):
        list(recipe(client))
