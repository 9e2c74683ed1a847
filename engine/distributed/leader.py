"""How the ranks of a tensor-parallel engine keep in step.

Rank 0 leads: it has the scheduler, and passes each call of its runner on to the followers, over a
Unix socket each. Every rank has the same batch and the same logits, so each samples for itself and
nothing comes back but a sign of life.
"""

import os
import pickle
import socket
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Protocol

from tandem.core.errors import TandemError
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.runner.model_runner import Masks, ModelRunner
from tandem.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from tandem.models.loader.sharding import Shard
from tandem.ops.device import Device

_BEAT_SECONDS = 0.5
_SILENT_BEATS = 16
_SILENT_BEATS_LOADING = 90  # until the first step, since imports hold the GIL


class RankLost(TandemError):
    pass


class Ranks(Protocol):
    """The others, as one rank sees them while all load."""

    shard: Shard

    def join(self, device: Device) -> None:
        """Makes the device's collectives work."""

    def least(self, number: int) -> int:
        """Waits for every rank's number."""


class Alone:
    shard = Shard()

    def join(self, device: Device) -> None:
        pass

    def least(self, number: int) -> int:
        return number


class Leader:
    def __init__(self, sockets: Sequence[socket.socket]) -> None:
        """One for each follower, by rank."""
        self.shard = Shard(0, len(sockets) + 1)
        self.lost: Future[Exception] = Future()  # why the group cannot go on
        self._sockets = sockets
        self._wires = [Connection(os.dup(end.fileno())) for end in sockets]
        self._numbers: SimpleQueue[int | None] = SimpleQueue()
        self._patience = _SILENT_BEATS_LOADING
        for rank, wire in enumerate(self._wires, 1):
            threading.Thread(target=self._listen, args=(rank, wire), daemon=True).start()

    def invite(self, *arguments: object) -> None:
        """Tells each follower what to load."""
        for rank, wire in enumerate(self._wires, 1):
            with suppress(OSError):  # `_listen` says why
                wire.send((Shard(rank, self.shard.size), *arguments))

    def join(self, device: Device) -> None:
        meeting = device.create_rendezvous(self.shard.size)
        self.least(0)  # on a GPU, nothing can end the wait below
        self._tell(meeting.token)
        for end in self._sockets:
            with suppress(OSError):
                socket.send_fds(end, [b"."], meeting.files)
        abandon = device.join(meeting, 0, self.shard.size)
        # NCCL ends its waits at once, but returns only when the graphs that use it are gone.
        self.lost.add_done_callback(lambda _: threading.Thread(target=abandon, daemon=True).start())

    def least(self, number: int) -> int:
        for _ in self._wires:
            if (theirs := self._numbers.get()) is None:
                raise self.lost.result()
            number = min(number, theirs)
        self._tell(number)
        return number

    def order(self, method: Callable[..., Any], arguments: tuple[object, ...]) -> None:
        """Has the followers call a method of their runners."""
        self._patience = _SILENT_BEATS
        self._tell((method, arguments))

    def close(self) -> None:
        """The followers then exit."""
        for end in self._sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _tell(self, message: object) -> None:
        data = pickle.dumps(message)
        try:
            for wire in self._wires:
                wire.send_bytes(data)
        except OSError:
            raise self.lost.result() from None

    def _listen(self, rank: int, wire: Connection) -> None:
        with suppress(InvalidStateError):  # another was first
            self.lost.set_result(self._until_lost(rank, wire))
        self._numbers.put(None)
        self.close()

    def _until_lost(self, rank: int, wire: Connection) -> Exception:
        """Counts beats and not seconds, so that a leader that was frozen itself blames nobody."""
        silent = 0
        while silent < self._patience:
            silent += 1
            try:
                if wire.poll(_BEAT_SECONDS):
                    silent, message = 0, wire.recv()
                    if isinstance(message, Exception):
                        return message
                    if message is not None:
                        self._numbers.put(message)
            except (EOFError, OSError):
                return RankLost(f"rank {rank} has died")
        return RankLost(f"rank {rank} has been silent for {silent * _BEAT_SECONDS:g} s")


class LeadingRunner(ModelRunner):
    """A runner whose followers do as it does."""

    def __init__(self, leader: Leader, *parts: Any) -> None:
        super().__init__(*parts)
        self._leader = leader
        weakref.finalize(self, leader.close).atexit = False

    def launch(self, pool: KVPool, plan: SchedulerOutput) -> Callable[[], ModelRunnerOutput]:
        return self._with_all(ModelRunner.launch, pool, plan)

    def launch_to_logits(
        self, pool: KVPool, plan: SchedulerOutput
    ) -> Callable[[], dict[int, list[int]]]:
        return self._with_all(ModelRunner.launch_to_logits, pool, plan)

    def launch_rest(
        self, pool: KVPool, plan: SchedulerOutput, masks: Masks
    ) -> Callable[[], ModelRunnerOutput]:
        return self._with_all(ModelRunner.launch_rest, pool, plan, masks)

    def _with_all(self, method: Callable[..., Any], pool: KVPool, *arguments: object) -> Any:
        self._leader.order(method, arguments)
        wait = self._checked(method, self, pool, *arguments)
        return lambda: self._checked(wait)

    def _checked(self, work: Callable[..., Any], *arguments: object) -> Any:
        """A GPU's step ends without an error when its collectives are aborted, but with garbage."""
        try:
            return work(*arguments)
        finally:
            if self._leader.lost.done():
                raise self._leader.lost.result()
