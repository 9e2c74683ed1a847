"""Starts a server, and times streamed completions from it."""

import asyncio
import json
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import aiohttp
import psutil


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process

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
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, flags = f"http://127.0.0.1:{port}", ["--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, *flags], stdout=log, stderr=log)
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} ended:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield Server(url, psutil.Process(process.pid))
        finally:
            process.terminate()
            process.wait()


def _is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


def seconds_for(url: str, prompts: Sequence[Sequence[int]], output_tokens: int) -> float:
    """One greedy stream for each prompt, all at once."""

    async def run() -> float:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            start = time.perf_counter()
            await asyncio.gather(*(_stream(session, url, p, output_tokens) for p in prompts))
            return time.perf_counter() - start

    return asyncio.run(run())


async def _stream(
    session: aiohttp.ClientSession, url: str, prompt: Sequence[int], tokens: int
) -> None:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    async with session.post(f"{url}/v1/completions", json=body | streamed) as response:
        response.raise_for_status()
        events = [line async for line in response.content if line.startswith(b"data: {")]
    usage = json.loads(events[-1].removeprefix(b"data: "))["usage"]
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), tokens):
        raise RuntimeError(f"asked for {tokens} tokens after {len(prompt)}, and got {usage}")
