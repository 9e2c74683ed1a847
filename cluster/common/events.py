"""What has happened to the cluster lately, for /cluster, the live page and `tandem status`."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

EventKind = Literal[
    "start",
    "waiting",
    "ready",
    "start_failed",
    "death",
    "drain",
    "stop",
    "replay",
    "sleep",
    "wake_up",
    "weights",
    "adapter",
    "update",
    "shutdown",
]

_EVENTS_KEPT = 100


@dataclass(frozen=True)
class ClusterEvent:
    kind: EventKind
    message: str
    actor: str = ""
    role: str = ""  # the actor's
    time: float = field(default_factory=time.time)

    def __str__(self) -> str:
        return f"{self.kind} {self.actor}".strip() + f": {self.message}"


class EventLog:
    """The controller and each ingress replica keep one, and pass all of it to each other at every
    tick. So the events outlive any one of them."""

    def __init__(self) -> None:
        self.latest: tuple[ClusterEvent, ...] = ()  # the oldest first

    def merge(self, events: Iterable[ClusterEvent]) -> None:
        merged = dict.fromkeys((*self.latest, *events))
        self.latest = tuple(sorted(merged, key=lambda event: event.time)[-_EVENTS_KEPT:])

    def add(self, event: ClusterEvent) -> None:
        self.merge([event])
