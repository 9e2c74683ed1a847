"""A worker's mail: the queue into its engine thread, and the ways out to the cluster."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

from tandem.cluster.link import Link
from tandem.core.messages import ActorReport, PeerLost, StepMessage

_HEARTBEAT_SECONDS = 1.0
_INGRESS_SILENCE_SECONDS = 10.0  # an ingress that collects nothing for so long counts as dead
_FORGET_SECONDS = 600.0


@dataclass
class _Mailbox:
    messages: list[StepMessage] = field(default_factory=list)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    last_seen: float = field(default_factory=time.monotonic)


class WorkerPost:
    """Actors are pushed to. An ingress is a Serve replica with no name, so it collects instead.

    `to_ingress`, `to_actor` and `publish` are for any thread; the rest runs on the event loop.
    """

    def __init__(self, actor_id: str) -> None:
        self.inbox: SimpleQueue[object] = SimpleQueue()
        self._id = actor_id
        self._loop = asyncio.get_running_loop()
        self._links: dict[str, Link] = {}
        self._mailboxes: defaultdict[str, _Mailbox] = defaultdict(_Mailbox)
        self._report: ActorReport | None = None
        self._sweeper = asyncio.create_task(self._sweep())

    def to_ingress(self, ingress: str, message: StepMessage) -> None:
        self._loop.call_soon_threadsafe(self._file, ingress, message)

    def to_actor(self, actor: str, message: object) -> None:
        if actor == self._id:
            self.inbox.put(message)
        else:
            self._loop.call_soon_threadsafe(lambda: self._link(actor).send(message))

    def publish(self, report: ActorReport, urgent: bool) -> None:
        """A report rides along with the next tokens or heartbeat, unless it is urgent."""
        self._report = report
        if urgent:
            self._loop.call_soon_threadsafe(self._wake_all)

    def deliver(self, sender: str | None, messages: list[object]) -> None:
        for message in messages:
            self.inbox.put(message)
        if sender:
            self._link(sender)  # to hear of its death

    async def collect(self, ingress: str, wait: bool) -> tuple[list[StepMessage], ActorReport]:
        mailbox = self._mailboxes[ingress]
        mailbox.last_seen = time.monotonic()
        if wait:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    await mailbox.has_news.wait()
        mailbox.has_news.clear()
        messages, mailbox.messages = mailbox.messages, []
        assert self._report is not None
        return messages, self._report

    def _file(self, ingress: str, message: StepMessage) -> None:
        mailbox = self._mailboxes[ingress]
        mailbox.messages.append(message)
        mailbox.has_news.set()

    def _wake_all(self) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.has_news.set()

    def _link(self, actor: str) -> Link:
        if actor not in self._links:
            self._links[actor] = Link(actor, self._id, self._lost)
        return self._links[actor]

    def _lost(self, actor: str) -> None:
        del self._links[actor]
        self.inbox.put(PeerLost(actor))

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            for ingress, mailbox in list(self._mailboxes.items()):
                silence = time.monotonic() - mailbox.last_seen
                if silence > _FORGET_SECONDS:
                    del self._mailboxes[ingress]
                elif silence > _INGRESS_SILENCE_SECONDS:
                    self.inbox.put(PeerLost(ingress))
