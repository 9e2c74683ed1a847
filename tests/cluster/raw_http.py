"""HTTP on bare sockets, for requests that no client library would send."""

import json
import select
import threading
from contextlib import contextmanager
from http.client import HTTPResponse

import uvicorn

from tests.cluster.server import eventually


def head(length, path="/v1/completions", **headers):
    headers = {"Host": "127.0.0.1", "Content-Length": length} | headers
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode()


def answer(connection):
    """The status, and the message of an error in OpenAI's form."""
    with HTTPResponse(connection) as response:
        response.begin()
        is_json = response.getheader("content-type") == "application/json"
        body = json.loads(response.read()) if is_json else {}
        return response.status, body.get("error", {}).get("message")


def answered(connections):
    poll = select.poll()
    for connection in connections:
        poll.register(connection, select.POLLIN)
    ready = dict(poll.poll(0))
    return [connection for connection in connections if connection.fileno() in ready]


@contextmanager
def serving(app, port, **options):
    """Runs an ASGI app on loopback, in a thread."""
    server = uvicorn.Server(
        uvicorn.Config(app, port=port, log_config=None, lifespan="off", **options)
    )
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    try:
        eventually(lambda: server.started, 30)
        yield port
    finally:
        server.should_exit = server.force_exit = True
        thread.join()
