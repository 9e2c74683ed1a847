"""Runs a server as a child process on loopback."""

import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from tandem.cluster.ray_settings import free_port


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    start_seconds: float

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Stops its processes, since even an idle server takes cores from one that is timed."""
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


def serve_command(folder: str, flags: str) -> list[str]:
    """`tandem serve` with dummy weights."""
    return [sys.executable, "-m", "tandem", "serve", folder, "--load-format=dummy", *flags.split()]


def fixed_chunk_flags(tokens: int) -> str:
    """Steps are then sized by tokens alone."""
    return f"--target-itl-ms 3600000 --max-num-batched-tokens {tokens}"


@contextmanager
def start_server(command: Sequence[str]) -> Iterator[Server]:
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
