"""Starts a server, and times streamed completions from it."""

import asyncio
import json
import signal
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import aiohttp
import psutil

from tandem.cluster.ray_settings import free_port

Result = TypeVar("Result")


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    start_seconds: float

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Even an idle server takes some of the cores from another that is being timed."""
        processes = [self.process, *self.process.children(recursive=True)]
        try:
            _signal(processes, signal.SIGSTOP)
            yield
        finally:
            _signal(processes, signal.SIGCONT)


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def serving(command: Sequence[str]) -> Iterator[Server]:
    """Gives the command a free port on loopback, and yields once /health answers."""
    port = free_port()
    url, flags = f"http://127.0.0.1:{port}", ["--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        began = time.monotonic()
        process = subprocess.Popen([*command, *flags], stdout=log, stderr=log)
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} ended:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield Server(url, psutil.Process(process.pid), time.monotonic() - began)
        finally:
            process.terminate()
            process.wait()


def _is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


@dataclass(frozen=True)
class Stream:
    sent: float
    arrivals: list[float]  # of the chunks that had tokens

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [after - before for before, after in pairwise(self.arrivals)]


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = f"{url}/v1/completions"

    async def stream(self, prompt: Sequence[int], tokens: int, temperature: float = 0) -> Stream:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": temperature}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        sent = time.perf_counter()
        async with self._session.post(self._url, json=body) as response:
            response.raise_for_status()
            *chunks, (_, last) = [
                (time.perf_counter(), line)
                async for line in response.content
                if line.startswith(b"data: {")
            ]
        usage = json.loads(last.removeprefix(b"data: "))["usage"]
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), tokens):
            raise RuntimeError(f"asked for {tokens} tokens after {len(prompt)}, and got {usage}")
        return Stream(sent, [when for when, _ in chunks])


def with_client(url: str, work: Callable[[Client], Awaitable[Result]]) -> Result:
    async def run() -> Result:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await work(Client(session, url))

    return asyncio.run(run())


def seconds_for(url: str, prompts: Sequence[Sequence[int]], output_tokens: int) -> float:
    """One greedy stream for each prompt, all at once."""

    async def run(client: Client) -> float:
        start = time.perf_counter()
        await asyncio.gather(*(client.stream(prompt, output_tokens) for prompt in prompts))
        return time.perf_counter() - start

    return with_client(url, run)
