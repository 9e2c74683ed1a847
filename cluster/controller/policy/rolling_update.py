"""How a launch takes over from earlier ones, makes way for later ones, and shuts down.

A launch is one deployed version: ingress replicas, a controller and workers. Two launches share no
message, request or KV block, so they may differ in anything. All that a controller knows of
another is its LaunchRecord.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tandem.cluster.common.messages import Phase
from tandem.core.config import RoleName

_BATCH_SHARE = 0.25  # of its actors, that a launch loads at a time while an earlier one has any


@dataclass(frozen=True)
class LaunchRecord:
    """Other versions of Tandem read it, so fields may only be added, and with a default."""

    id: str
    number: int  # a later launch has a higher one
    phase: Phase
    actors: int = 0  # that hold resources or wait for them
    nodes: tuple[str, ...] = ()  # the ids of those with its actors
    roles: dict[str, RoleName] = field(default_factory=dict)  # of those that are ready, by id
    earlier_limit: int | None = None  # the most actors that earlier launches may keep, together
    actors_with_room: int = 0  # its own, when it last lowered that limit
    has_traffic: bool = False  # Serve sends the requests to its ingress, or has done so
    deadline: float = math.inf  # for running requests in a shutdown; Unix time on the head
    error: str | None = None  # why it stopped before it ever served

    def is_later_than(self, other: "LaunchRecord") -> bool:
        return (self.number, self.id) > (other.number, other.id)


@dataclass(frozen=True)
class LaunchStatus:
    """What a controller sees of its own launch."""

    wanted: int  # actors
    ready: int = 0
    loading: int = 0
    without_room: int = 0  # of those that load: they found no node, or too little free memory
    has_decode: bool = False
    start_error: str | None = None
    is_prepared: bool = False  # the earlier launches' nodes have its weights and kernels
    has_ingress: bool = False
    is_routed: bool = False  # a replica has served for long enough that Serve's proxy knows it
    has_requests: bool = True  # that need an actor; also while a replica may take new ones
    has_responses: bool = True  # that are still being sent; likewise


def advance(
    own: LaunchRecord, status: LaunchStatus, others: Sequence[LaunchRecord], now: float
) -> LaunchRecord:
    later = [other for other in others if other.is_later_than(own)]
    if own.phase == "starting" and any(other.phase != "stopped" for other in later):
        return replace(own, phase="stopped", error="a later update has taken its place")
    if own.phase in ("starting", "serving"):
        own = _ask_for_room(own, status, earlier_actors(own, others))
    match own.phase:
        case "starting":
            return _advance_start(own, status, others)
        case "serving" | "paused":
            own = replace(own, has_traffic=own.has_traffic or status.is_routed)
            if any(other.has_traffic for other in later):
                return replace(own, phase="replaced")
            if _allowance(own, others) == 0:
                return replace(own, phase="paused")
            if status.has_decode or status.start_error or not status.wanted:
                return replace(own, phase="serving")
        case "shutting_down" if now >= own.deadline or not status.has_responses:
            return replace(own, phase="stopped")
        case "stopped" if not own.actors:  # so the earlier launches find the memory free
            return replace(own, earlier_limit=None)
    return own


def shut_down(own: LaunchRecord, deadline: float) -> LaunchRecord:
    if own.phase == "starting":
        return replace(own, phase="stopped", error="it was stopped while it started")
    if own.phase == "stopped":
        return own
    return replace(own, phase="shutting_down", deadline=min(own.deadline, deadline))


def actor_limit(
    own: LaunchRecord, status: LaunchStatus, others: Sequence[LaunchRecord]
) -> int | None:
    """The most actors that the launch may have now, or None if only its settings limit them."""
    allowed, present = _allowance(own, others), status.ready + status.loading
    is_leaving = own.phase in ("replaced", "shutting_down")
    is_closed = is_leaving or (own.phase == "paused" and allowed == 0)
    if own.phase == "stopped" or (is_closed and not status.has_requests):
        return 0
    limits = [] if allowed is None else [allowed]
    if is_leaving:
        limits.append(present)
    elif own.phase == "starting" or status.ready < status.wanted:
        if _waits_for_room(own, earlier := earlier_actors(own, others)):
            return min([max(present - status.without_room, own.actors_with_room), *limits])
        if earlier:
            limits.append(status.ready + math.ceil(_BATCH_SHARE * status.wanted))
    return max(min(limits), 1) if limits else None  # running requests need one


def split_roles(count: int, wanted: Mapping[RoleName, int]) -> dict[RoleName, int]:
    """At most `count` of the wanted actors, in proportion. The first is a decode actor."""
    count = min(count, total := sum(wanted.values()))
    prefill = count * wanted["prefill"] // total
    return {"prefill": prefill, "decode": count - prefill}


def earlier_actors(own: LaunchRecord, others: Sequence[LaunchRecord]) -> int:
    return sum(other.actors for other in others if own.is_later_than(other))


def is_update(own: LaunchRecord, others: Sequence[LaunchRecord]) -> bool:
    """Whether there is an earlier launch to fall back on."""
    return any(own.is_later_than(o) and o.phase in ("serving", "paused") for o in others)


def _advance_start(
    own: LaunchRecord, status: LaunchStatus, others: Sequence[LaunchRecord]
) -> LaunchRecord:
    """A first launch that fails keeps trying. Where room is short, traffic moves once this launch
    has the larger share of the actors."""
    earlier = earlier_actors(own, others)
    if status.start_error and is_update(own, others) and not (status.without_room and earlier):
        return replace(own, phase="stopped", error=status.start_error)
    enough = status.wanted if own.earlier_limit is None else min(status.wanted, earlier)
    if status.has_ingress and status.has_decode and status.ready >= enough:
        return replace(own, phase="serving")
    return own


def _ask_for_room(own: LaunchRecord, status: LaunchStatus, earlier: int) -> LaunchRecord:
    """The last of the earlier actors is asked for on its own, since requests then have to wait."""
    is_worth_it = status.without_room and status.is_prepared and status.has_ingress
    if not (earlier and is_worth_it) or _waits_for_room(own, earlier):
        return own
    limit = max(earlier - status.without_room, int(earlier > 1))
    with_room = status.ready + status.loading - status.without_room
    return replace(own, earlier_limit=limit, actors_with_room=with_room)


def _waits_for_room(own: LaunchRecord, earlier: int) -> bool:
    return own.earlier_limit is not None and earlier > own.earlier_limit


def _allowance(own: LaunchRecord, others: Sequence[LaunchRecord]) -> int | None:
    """What later launches leave to this one. The earliest launch gives up its actors first."""
    later = [other for other in others if other.is_later_than(own)]
    allowances = (
        max(other.earlier_limit - earlier_actors(other, later), 0)
        for other in later
        if other.earlier_limit is not None
    )
    return min(allowances, default=None)
