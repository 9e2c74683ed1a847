"""NEEDS A DOCSTRING."""

import os
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from tandem.core.errors import TandemError
from tandem.engine.distributed.leader import (
    _BEAT_SECONDS,
    RankLost,
)
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.runner.model_runner import ModelRunner
from tandem.ops.device import Device, Rendezvous


class Follower:
    """It ends its process when the leader is gone, whatever that is doing."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._wire = Connection(os.dup(end.fileno()))
        self._sending = threading.Lock()
        threading.Thread(target=self._beat, daemon=True).start()
        self.shard, *self.load_arguments = self._receive()

    def join(self, device: Device) -> None:
        self.least(0)
        token, (_, files, _, _) = self._receive(), socket.recv_fds(self._socket, 1, 1)
        device.join(Rendezvous(token, files), self.shard.rank, self.shard.size)

    def least(self, number: int) -> int:
        self._send(number)
        return self._receive()

    def follow(self, runner: ModelRunner, pool: KVPool) -> NoReturn:
        earlier: Callable[[], object] = dict
        while True:
            method, arguments = self._receive()
            latest = method(runner, pool, *arguments)
            earlier()  # which frees its buffers, while the device has the latest to do
            earlier = latest

    def fail(self, error: BaseException) -> NoReturn:
        reason = str(error) if isinstance(error, TandemError) else repr(error)
        self._send(RankLost(f"rank {self.shard.rank} failed: {reason}"))
        self._exit(1)

    def _beat(self) -> None:
        while True:
            self._send(None)
            time.sleep(_BEAT_SECONDS)

    def _send(self, message: object) -> None:
        try:
            with self._sending:
                self._wire.send(message)
        except OSError:
            self._exit(0)

    def _receive(self) -> Any:
        try:
            return self._wire.recv()
        except (EOFError, OSError):
            self._exit(0)

    def _exit(self, status: int) -> NoReturn:
        os._exit(status)
