"""A web server on loopback that serves files, redirects, stalls or never stops sending."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MediaServer(ThreadingHTTPServer):
    """A path's answer is a file's bytes, a URL to redirect to, or a function of the handler."""

    def __init__(self, answers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.requested_paths = answers, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        with suppress(ConnectionError):
            match self.server.answers.get(self.path):
                case None:
                    self.begin(404)
                case str(target):
                    self.begin(302, {"Location": target})
                case bytes(data):
                    self.begin(200, {"Content-Length": len(data)})
                    self.wfile.write(data)
                case answer:
                    answer(self)

    def begin(self, status, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def stall(handler):
    handler.server.closing.wait()


def drip(handler):
    handler.begin(200)
    while not handler.server.closing.wait(0.02):
        handler.wfile.write(b".")


def flood(handler):
    handler.begin(200)
    while not handler.server.closing.is_set():
        handler.wfile.write(bytes(1 << 20))


def headers_only(size):
    """States a length, and sends nothing."""
    return lambda handler: handler.begin(200, {"Content-Length": size})
