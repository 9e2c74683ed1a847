"""A server on loopback whose answers a test writes, and a way to run a command against it."""

import json
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import pytest

from tandem.cli import main


@contextmanager
def mock_server(answer):
    """Yields the URL. `answer(path, body)` gives a status, and text or an iterator of texts."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, parts = answer(self.path, json.loads(body or "null"))
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                for part in [parts] if isinstance(parts, str) else parts:
                    self.wfile.write(part.encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def tandem(*arguments):
    """Runs the command in this process. Returns its exit status, or its error message."""
    argv = ["tandem", *map(str, arguments)]
    with patch.object(sys, "argv", argv), pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code
