"""A real `tandem serve` for tests."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tandem.cluster.ray_settings import free_port


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.02)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Client:
    def __init__(self, model, port, key="-"):
        self.key = key
        self.model, self.port, self.url = str(model), port, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=90
        )

    def request(self, path, body=None, key=None):
        """The status and the text. `body` is bytes, or an object to send as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"content-type": "application/json"}
        if key != "":
            headers["authorization"] = f"Bearer {key or self.key}"
        request = urllib.request.Request(self.url + path, data, headers)
        try:
            with urllib.request.urlopen(request, timeout=90) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def actors(self, role=None):
        actors = json.loads(self.request("/cluster")[1])["actors"]
        return [actor for actor in actors if role in (None, actor["role"])]

    def metric(self, name, **labels):
        samples = [
            sample
            for family in text_string_to_metric_families(self.request("/metrics")[1])
            for sample in family.samples
            if sample.name == f"tandem:{name}" and labels.items() <= sample.labels.items()
        ]
        assert samples, f"no metric {name}"
        return sum(sample.value for sample in samples)

    def wait_until_idle(self, seconds=10):
        def idle():
            return not any(
                a["blocks"]["used"] or a["running"] or a["waiting"] for a in self.actors()
            )

        eventually(idle, seconds)

    def stream(self, prompt, **fields):
        """A completion as a stream of (token id, logprob)."""
        with self.client.completions.create(
            model=self.model,
            prompt=prompt,
            logprobs=0,
            stream=True,
            extra_body={"return_token_ids": True, "ignore_eos": True} | fields,
        ) as chunks:
            for chunk in chunks:
                [choice] = chunk.choices
                yield from zip(choice.token_ids, choice.logprobs.token_logprobs, strict=True)


class Server(Client):
    def __init__(
        self, model, flags="", env=None, cwd=None, key="-", python=sys.executable, port=None
    ):
        super().__init__(model, port or free_port(), key)
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = ["-m", "tandem", "serve", self.model, "--port", str(self.port), *flags.split()]
        self._began = time.monotonic()
        self.process = subprocess.Popen(
            [python, *command],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )

    def __enter__(self):
        try:
            eventually(lambda: "is ready" in self.log() or self.process.poll() is not None, 240)
            assert self.process.poll() is None, self.log()
        except BaseException:
            self.stop()
            raise
        self.start_seconds = time.monotonic() - self._began
        return self

    def __exit__(self, *_):
        self.stop()

    def log(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def ray_logs(self):
        folder = Path(re.search(r"Logs are in (\S+)\.", self.log())[1])
        return "".join(p.read_text(errors="replace") for p in folder.rglob("*") if p.is_file())

    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def stop(self):
        """As a terminal does on Ctrl-C: the signal goes to the whole process group."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(60)


def open_request(server, **fields):
    body = json.dumps({"max_tokens": 4000, "ignore_eos": True} | fields).encode()
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode())
    time.sleep(0.01)  # as from a real client, whose late body a proxy may treat otherwise
    connection.sendall(body)
    return connection
