"""A worker's messages: the queue into its engine thread, and the ways out to the cluster."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from tandem.cluster.common.background_tasks import BackgroundTasks
from tandem.cluster.common.connection import Connection
from tandem.cluster.common.messages import WorkerMessage, WorkerUpdate
from tandem.core.messages import ActorStatus, LossCause, PeerLost, StepMessage
from tandem.core.prefix_hash_set import PrefixChanges, apply_changes, merge_changes
from tandem.kvtransfer.messages import TransferMessage

_HEARTBEAT_SECONDS = 1.0
_URGENT_SECONDS = 0.02  # an urgent status waits so long for tokens to go with, and out of their way
_DEAD_AFTER_HEARTBEATS = 10  # an ingress that collects nothing for so long counts as dead
_FORGET_AFTER_HEARTBEATS = 600


@dataclass(frozen=True)
class EngineCall:
    """Work for the engine thread, between two steps."""

    work: Callable[[], Any]
    result: Future[Any]


@dataclass
class _IngressQueue:
    """What waits for one ingress to collect it."""

    messages: list[StepMessage] = field(default_factory=list)
    is_ready: asyncio.Event = field(default_factory=asyncio.Event)
    missed_heartbeats: int = 0
    connection: int = -1  # the ingress's latest; a call over an earlier one gets nothing
    prefix_changes: PrefixChanges = field(default_factory=dict)


class Mailbox:
    """It pushes messages to actors. An ingress is a Serve replica with no name, so it collects.

    `to_ingress` and `flush` are for the engine thread, `to_actor` and `wake_engine` are for any,
    and the rest runs on the event loop.
    """

    status: ActorStatus  # from the first `flush` on

    def __init__(self, actor_id: str, tasks: BackgroundTasks) -> None:
        self.inbox: SimpleQueue[WorkerMessage | PeerLost | EngineCall | None] = SimpleQueue()
        self.unflushed: list[tuple[str, StepMessage]] = []
        self._prefix_hashes: set[int] = set()  # for an ingress that connects
        self._id = actor_id
        self._loop = asyncio.get_running_loop()
        self._connections: dict[str, Connection] = {}
        self._queues: defaultdict[str, _IngressQueue] = defaultdict(_IngressQueue)
        self._tasks = tasks
        tasks.start(self._watch_ingresses())

    def to_ingress(self, ingress: str, message: StepMessage) -> None:
        self.unflushed.append((ingress, message))

    def to_actor(self, actor: str, message: TransferMessage) -> None:
        if actor == self._id:
            self.inbox.put(message)
        else:
            self._loop.call_soon_threadsafe(lambda: self._connect(actor).send(message))

    def wake_engine(self) -> None:
        self.inbox.put(None)

    def flush(
        self, status: ActorStatus, is_urgent: bool = False, changes: PrefixChanges | None = None
    ) -> None:
        """The status and the changes go with the next tokens or heartbeat, unless urgent."""
        self.status = status
        if self.unflushed or is_urgent or changes:
            messages, self.unflushed = self.unflushed, []
            self._loop.call_soon_threadsafe(self._enqueue, messages, is_urgent, changes or {})

    def deliver(self, sender: str | None, messages: list[WorkerMessage]) -> None:
        for message in messages:
            self.inbox.put(message)
        if sender:
            self._connect(sender)  # to hear of its death

    async def collect(self, ingress: str, connection: int) -> WorkerUpdate:
        queue = self._queues[ingress]
        queue.missed_heartbeats = 0
        if is_first := connection > queue.connection:
            queue.connection = connection
            queue.prefix_changes = dict.fromkeys(self._prefix_hashes, True)
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    await queue.is_ready.wait()
        if connection < queue.connection:
            return WorkerUpdate([], self.status, {}, is_first=False)
        queue.is_ready.clear()
        messages, queue.messages = queue.messages, []
        changes, queue.prefix_changes = queue.prefix_changes, {}
        return WorkerUpdate(messages, self.status, changes, is_first)

    def _enqueue(
        self, messages: list[tuple[str, StepMessage]], is_urgent: bool, changes: PrefixChanges
    ) -> None:
        apply_changes(self._prefix_hashes, changes)
        for queue in self._queues.values():
            merge_changes(queue.prefix_changes, changes)
        for ingress, message in messages:
            self._queues[ingress].messages.append(message)
            self._queues[ingress].is_ready.set()
        if is_urgent:
            self._loop.call_later(_URGENT_SECONDS, self._wake_all)

    def _wake_all(self) -> None:
        for queue in self._queues.values():
            queue.is_ready.set()

    def _connect(self, actor: str) -> Connection:
        if actor not in self._connections:
            self._connections[actor] = Connection(self._tasks, actor, self._id, self._on_lost)
        return self._connections[actor]

    def _on_lost(self, actor: str, _: LossCause) -> None:
        del self._connections[actor]
        self.inbox.put(PeerLost(actor))

    async def _watch_ingresses(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            for ingress, queue in list(self._queues.items()):
                queue.missed_heartbeats += 1
                if queue.missed_heartbeats > _FORGET_AFTER_HEARTBEATS:
                    del self._queues[ingress]
                elif queue.missed_heartbeats > _DEAD_AFTER_HEARTBEATS:
                    self.inbox.put(PeerLost(ingress))
