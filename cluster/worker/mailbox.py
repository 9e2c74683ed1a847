"""A worker's mail: the queue into its engine thread, and the ways out to the cluster."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

from tandem.cluster.common.connection import Connection
from tandem.core.messages import ActorStatus, PeerLost, StepMessage

_HEARTBEAT_SECONDS = 1.0
_NEWS_SECONDS = 0.02  # a status waits so long for tokens to ride with, and out of their way
_SILENT_BEATS = 10  # an ingress that collects nothing for so long counts as dead
_FORGOTTEN_BEATS = 600

Mail = tuple[
    list[StepMessage], ActorStatus, frozenset[int] | None
]  # the landmarks, if they changed


@dataclass
class _IngressQueue:
    messages: list[StepMessage] = field(default_factory=list)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    silent_beats: int = 0
    link: int = -1  # the ingress's latest; a call over an earlier one gets nothing
    prefix_hashes: frozenset[int] | None = None


class Mailbox:
    """Actors are pushed to. An ingress is a Serve replica with no name, so it collects instead.

    `to_ingress` and `flush` are for the engine thread, `to_actor` is for any, and the rest runs on
    the event loop.
    """

    status: ActorStatus  # from the first `flush` on

    def __init__(self, actor_id: str) -> None:
        self.inbox: SimpleQueue[object] = SimpleQueue()
        self.outbox: list[tuple[str, StepMessage]] = []
        self.prefix_hashes: frozenset[int] = frozenset()
        self._id = actor_id
        self._loop = asyncio.get_running_loop()
        self._connections: dict[str, Connection] = {}
        self._mailboxes: defaultdict[str, _IngressQueue] = defaultdict(_IngressQueue)
        self._sweeper = asyncio.create_task(self._sweep())

    def to_ingress(self, ingress: str, message: StepMessage) -> None:
        self.outbox.append((ingress, message))

    def to_actor(self, actor: str, message: object) -> None:
        if actor == self._id:
            self.inbox.put(message)
        else:
            self._loop.call_soon_threadsafe(lambda: self._link(actor).send(message))

    def flush(self, status: ActorStatus, is_news: bool = False) -> None:
        """A status rides along with the next tokens or heartbeat, unless it is news."""
        self.status = status
        if self.outbox or is_news:
            outbox, self.outbox = self.outbox, []
            self._loop.call_soon_threadsafe(self._file, outbox, is_news)

    def deliver(self, sender: str | None, messages: list[object]) -> None:
        for message in messages:
            self.inbox.put(message)
        if sender:
            self._link(sender)  # to hear of its death

    async def collect(self, ingress: str, link: int) -> Mail:
        mailbox = self._mailboxes[ingress]
        mailbox.silent_beats = 0
        if link > mailbox.link:
            mailbox.link, mailbox.prefix_hashes = link, None
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    await mailbox.has_news.wait()
        if link < mailbox.link:
            return [], self.status, None
        mailbox.has_news.clear()
        messages, mailbox.messages = mailbox.messages, []
        known, mailbox.prefix_hashes = mailbox.prefix_hashes, self.prefix_hashes
        return (
            messages,
            self.status,
            None if known is mailbox.prefix_hashes else mailbox.prefix_hashes,
        )

    def _file(self, outbox: list[tuple[str, StepMessage]], is_news: bool) -> None:
        for ingress, message in outbox:
            self._mailboxes[ingress].messages.append(message)
            self._mailboxes[ingress].has_news.set()
        if is_news:
            self._loop.call_later(_NEWS_SECONDS, self._wake_all)

    def _wake_all(self) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.has_news.set()

    def _link(self, actor: str) -> Connection:
        if actor not in self._connections:
            self._connections[actor] = Connection(actor, self._id, self._lost)
        return self._connections[actor]

    def _lost(self, actor: str) -> None:
        del self._connections[actor]
        self.inbox.put(PeerLost(actor))

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            for ingress, mailbox in list(self._mailboxes.items()):
                mailbox.silent_beats += 1
                if mailbox.silent_beats > _FORGOTTEN_BEATS:
                    del self._mailboxes[ingress]
                elif mailbox.silent_beats > _SILENT_BEATS:
                    self.inbox.put(PeerLost(ingress))
