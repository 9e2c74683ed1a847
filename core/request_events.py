"""What happens to a request on an actor, for its trace and for the histograms of its phases.

Machines' clocks differ, so an event has no time of day. It says how long ago it happened.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class _Event:
    request_id: str
    age: float = field(default=0.0, kw_only=True)  # in seconds, when its message was sent


@dataclass(frozen=True)
class Reserved(_Event):
    """A decode actor has blocks for it, and has asked a peer to fill them."""


@dataclass(frozen=True)
class Scheduled(_Event):
    """An engine begins to compute its prompt, or to recompute what it had.

    A prefill actor's comes from the decode actor too, as the first token does: the ingress needs
    it no later than that token.
    """

    on_prefill_actor: bool = False


@dataclass(frozen=True)
class Preempted(_Event):
    pass


@dataclass(frozen=True)
class Transferred(_Event):
    """A hand-off or a migration to the sender of this event has ended."""

    source: str
    is_migration: bool
    seconds: float  # since the first offer, or since the fetch if none came
    transport: str | None
    size: int  # in bytes
    error: str | None


RequestEvent = Reserved | Scheduled | Preempted | Transferred
