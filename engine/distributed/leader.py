"""An attention group's first rank. It commands its followers, exchanges values with the other
groups' leaders, and notices when any of them is lost."""

import itertools
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, TypeVar, assert_never

from tandem.core.errors import TandemError
from tandem.core.parallel import ParallelConfig
from tandem.engine.distributed.channel import RankAddress, RankChannel, RankListener, RankLost
from tandem.engine.distributed.group_steps import GroupStep
from tandem.engine.distributed.messages import (
    HEARTBEAT_SECONDS,
    Contribution,
    Copied,
    CopyBlocks,
    Failed,
    FollowerMessage,
    Gathered,
    Heartbeat,
    LeaderMessage,
    LeaderValue,
    Load,
    StepCommand,
)
from tandem.engine.distributed.rank_group import RankGroup, Value
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.kv_cache.host_tier import Direction
from tandem.ops.collectives import AbortGroup

Exchanged = TypeVar("Exchanged", bound=LeaderValue)

_MAX_MISSED_HEARTBEATS = 16
_MAX_MISSED_HEARTBEATS_LOADING = 90  # until the first request, since imports hold the GIL


def connect_leader(
    listener: RankListener, addresses: Sequence[RankAddress], rank: int, parallel: ParallelConfig
) -> "Leader":
    """Every leader calls it at about the same time. `addresses` are all the actor's, by rank."""
    leaders = range(0, parallel.ranks, parallel.tensor)
    later = [*range(rank + 1, rank + parallel.tensor), *(each for each in leaders if each > rank)]
    channels = {each: listener.connect(rank, each, addresses[each]) for each in later}
    return Leader(parallel, rank, channels | listener.accept(range(0, rank, parallel.tensor)))


class Leader(RankGroup):
    def __init__(
        self, parallel: ParallelConfig, rank: int, channels: Mapping[int, RankChannel]
    ) -> None:
        """`channels` has one for each follower and each other leader, by rank."""
        super().__init__(parallel, rank, next(iter(channels.values())).host)
        self.lost: Future[Exception] = Future()  # why the actor cannot go on
        self.on_step_wanted: Callable[[], object] = lambda: None  # called on another thread
        self._channels = channels
        self._followers = range(rank + 1, rank + parallel.tensor)
        self._peers = sorted(channels.keys() - self._followers)
        # None when a rank is lost. Steps wait apart, since only they make an idle group step.
        self._contributions = {each: SimpleQueue[Contribution | None]() for each in channels}
        self._steps = {each: SimpleQueue[Contribution | None]() for each in self._peers}
        self.is_exchanging = False
        self.has_loaded = False  # and has run the steps that are part of its start
        self._followers_serve = self._peers_serve = False  # from the first request on
        self._copy_numbers = itertools.count()
        self._copies: dict[int, tuple[Future[float], list[float]]] = {}  # with the seconds so far
        self._copies_lock = threading.Lock()
        for each in channels:
            threading.Thread(target=self._listen, args=(each,), daemon=True).start()
        if self._peers:
            threading.Thread(target=self._beat, daemon=True).start()

    # Loading.

    def send_load(self, spec: EngineSpec, sharers: int) -> None:
        for rank in self._followers:
            with suppress(OSError):  # `_listen` says why
                self._channels[rank].send(Load(rank, spec, sharers))

    def all_gather(self, value: Value) -> list[Value]:
        own = [value, *(self._take(self._contributions[rank]) for rank in self._followers)]
        values = [each for group in self.exchange(own) for each in group]
        self._send(self._followers, Gathered(values))
        return values

    @contextmanager
    def deadline(self, seconds: float, task: str) -> Iterator[None]:
        reason = RankLost(
            f"{task} has taken over {seconds:g} s; `tandem doctor --address` tries the "
            "collectives between the nodes"
        )
        timer = threading.Timer(seconds, self._give_up, [reason])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self.raise_if_lost()  # which says more than an aborted collective

    def on_joined(self, abort: AbortGroup) -> None:
        # The abort ends NCCL's waits at once, but returns only when its graphs are gone.
        self.lost.add_done_callback(lambda _: threading.Thread(target=abort, daemon=True).start())

    # With the other leaders.

    def exchange(self, value: Exchanged) -> list[Exchanged]:
        """Waits for every leader's value, and returns them in the order of the groups."""
        self.is_exchanging = True
        self._send(self._peers, Contribution(value))
        queues = self._queues_for(value)
        values = [self._take(queues[rank]) for rank in self._peers]
        self.is_exchanging = False
        values.insert(self.group, value)
        return values

    def share_step(self, step: GroupStep) -> list[GroupStep]:
        steps = self.exchange(step)
        self._peers_serve = True
        return steps

    @property
    def is_step_wanted(self) -> bool:
        """Whether another leader waits in `share_step`."""
        return any(not queue.empty() for queue in self._steps.values())

    # With the followers.

    def send_step(self, command: StepCommand) -> None:
        self._followers_serve = self.has_loaded
        self._send(self._followers, command)

    def send_command(self, command: LeaderMessage) -> None:
        self._send(self._followers, command)

    def send_each(self, messages: Sequence[LeaderMessage]) -> None:
        for rank, message in zip(self._followers, messages, strict=True):
            self._send([rank], message)

    def send_copy(self, direction: Direction, blocks: list[int], slots: list[int]) -> Future[float]:
        """The result is the slowest follower's seconds. It never comes if one is lost."""
        number, future = next(self._copy_numbers), Future[float]()
        self._copies[number] = future, []
        self._send(self._followers, CopyBlocks(number, direction, blocks, slots))
        return future

    # Ending.

    def raise_if_lost(self) -> None:
        if self.lost.done():
            raise self.lost.result()

    def close(self, failed: Failed | None = None) -> None:
        """The followers then exit, and the other leaders give up for that reason."""
        for rank in self._peers if failed else ():
            with suppress(OSError):
                self._channels[rank].send(failed)
        for channel in self._channels.values():
            channel.close()

    def _give_up(self, reason: TandemError) -> None:
        with suppress(InvalidStateError):  # another rank was lost first
            self.lost.set_result(reason)
            for queue in (*self._contributions.values(), *self._steps.values()):
                queue.put(None)
            self.close(Failed.of(reason))

    def _send(self, ranks: Iterable[int], message: object) -> None:
        data = pickle.dumps(message) if ranks else b""
        try:
            for rank in ranks:
                self._channels[rank].send_pickled(data)
        except OSError:
            raise self.lost.result() from None

    def _queues_for(self, value: object) -> dict[int, SimpleQueue[Contribution | None]]:
        return self._steps if isinstance(value, GroupStep) else self._contributions

    def _take(self, queue: SimpleQueue[Contribution | None]) -> Any:
        self.raise_if_lost()
        if contribution := queue.get():
            return contribution.value
        raise self.lost.result()

    def _beat(self) -> None:
        with suppress(TandemError):
            while not self.lost.done():
                self._send(self._peers, Heartbeat())
                time.sleep(HEARTBEAT_SECONDS)

    def _on_copied(self, copied: Copied) -> None:
        with self._copies_lock:
            future, seconds = self._copies[copied.number]
            seconds.append(copied.seconds)
            if len(seconds) == len(self._followers):
                del self._copies[copied.number]
                future.set_result(max(seconds))

    def _max_missed(self, rank: int) -> int:
        serves = self._followers_serve if rank in self._followers else self._peers_serve
        return _MAX_MISSED_HEARTBEATS if serves else _MAX_MISSED_HEARTBEATS_LOADING

    def _listen(self, rank: int) -> None:
        self._give_up(self._receive_until_lost(rank, self._channels[rank]))

    def _receive_until_lost(self, rank: int, channel: RankChannel) -> TandemError:
        """Counts polls and not seconds, so that a leader that was frozen itself blames nobody."""
        name = f"rank {rank}" + f" on {channel.peer_host}" * (channel.peer_host != self.host)
        missed = 0
        while missed < self._max_missed(rank):
            try:
                if not channel.poll(HEARTBEAT_SECONDS):
                    missed += 1
                    continue
                message: FollowerMessage = channel.receive()
            except (EOFError, OSError):
                return RankLost(f"{name} has died")
            missed = 0
            match message:
                case Heartbeat():
                    pass
                case Contribution():
                    self._queues_for(message.value)[rank].put(message)
                    if rank not in self._followers and not self.is_exchanging:
                        self.on_step_wanted()
                case Copied():
                    self._on_copied(message)
                case Failed(reason, kind):
                    return (kind or RankLost)(f"{name} failed: {reason}")
                case _:
                    assert_never(message)
        return RankLost(f"{name} has been silent for {missed * HEARTBEAT_SECONDS:g} s")
