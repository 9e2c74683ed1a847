"""Between roles: how many actors each should have.

A role's load is the number of actors that it would just fill. For prefill that comes from the time
they work and their queued prompt tokens, and for decode from the blocks that are not free.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tandem.cluster.policy.terms import ROLES, Bounds, Seen
from tandem.core.messages import OTHER_ROLE, RoleName

_SMOOTHING_SECONDS = 2.0  # doubled for each swing after the first
_SWING_SECONDS = 60.0  # a large change that is undone so soon was noise
_MOST_SWINGS = 7
_STEADY_SECONDS = 600.0  # with no swing, after which one is forgotten
_REST_SECONDS = 1.0  # after a change, for the loads to show it
_REVERSAL_SECONDS = 30.0  # before a role that gave an actor takes one back, unless it is overfull
_CALM_SECONDS = 60.0  # before an actor is given up
_BACKLOG_SECONDS = 2.0  # in which queued prompts should be worked off
_OVERFULL, _HIGH, _AIM, _LOW = 1.2, 0.8, 0.7, 0.5  # load for each actor
_MARGIN = 0.8  # a role gives an actor only if it stays this much calmer than the other was
_RESERVED = 0.2  # of a decode actor's blocks, for the prompts that are under way


@dataclass(frozen=True)
class Sizes:
    wanted: dict[RoleName, int]
    at: float
    changed: float = -math.inf
    shrank: dict[RoleName, float] = field(default_factory=dict)  # when each role last did
    swings: int = 0
    swung: float = -math.inf  # when their number last changed
    load: dict[RoleName, float] = field(default_factory=lambda: dict.fromkeys(ROLES, 0.0))
    calm_since: dict[RoleName, float] = field(default_factory=dict)
    work: dict[str, tuple[float, int]] = field(default_factory=dict)  # seconds, tokens by actor
    seconds_a_token: float = 0.0  # of prefill


def resize(bounds: Bounds, sizes: Sizes, actors: Sequence[Seen], now: float) -> Sizes:
    if now <= sizes.at:
        return sizes
    sizes = _observe(sizes, actors, now)
    if now - sizes.changed < _REST_SECONDS:
        return sizes
    wanted, load = dict(sizes.wanted), sizes.load
    for role in sorted(ROLES, key=lambda role: -load[role] / max(wanted[role], 1)):
        has_just_shrunk = now - sizes.shrank.get(role, -math.inf) < _REVERSAL_SECONDS
        if load[role] > (_OVERFULL if has_just_shrunk else _HIGH) * wanted[role]:
            _grow(bounds, wanted, load, role)
        elif now - sizes.calm_since.get(role, now) >= _CALM_SECONDS:
            spare = min(math.ceil(wanted[role] / 4), sum(wanted.values()) - bounds.fewest_in_all)
            fewest = max(math.ceil(load[role] / _LOW), bounds.fewest[role], wanted[role] - spare)
            wanted[role] = min(wanted[role], fewest)
    sizes = _count_swings(sizes, wanted, now)
    if wanted == sizes.wanted:
        return sizes
    shrank = sizes.shrank | {role: now for role in ROLES if wanted[role] < sizes.wanted[role]}
    return replace(sizes, wanted=wanted, changed=now, shrank=shrank, calm_since={})


def _count_swings(sizes: Sizes, wanted: dict[RoleName, int], now: float) -> Sizes:
    """A few actors' load is bursty, and how much so shows only in the changes that get undone."""
    for role in ROLES:
        is_large = 3 * (wanted[role] - sizes.wanted[role]) >= max(min(sizes.wanted.values()), 1)
        if is_large and now - sizes.shrank.get(role, -math.inf) < _SWING_SECONDS:
            return replace(sizes, swings=min(sizes.swings + 1, _MOST_SWINGS), swung=now)
    if sizes.swings and now - sizes.swung > _STEADY_SECONDS:
        return replace(sizes, swings=sizes.swings - 1, swung=now)
    return sizes


def _grow(
    bounds: Bounds, wanted: dict[RoleName, int], load: dict[RoleName, float], role: RoleName
) -> None:
    other = OTHER_ROLE[role]
    while wanted[role] < min(load[role] / _AIM, bounds.most[role]):
        can_give = wanted[other] > bounds.fewest[other]
        after = load[other] / (wanted[other] - 1) if can_give else math.inf
        is_full = sum(wanted.values()) >= bounds.most_in_all
        # However long this role's queue is, it gains nothing by starting one in the other.
        bearable = min(_MARGIN * load[role] / wanted[role], 1)
        if after < _LOW or (is_full and after < bearable):
            wanted[other] -= 1
        elif is_full:
            return
        wanted[role] += 1


def _observe(sizes: Sizes, actors: Sequence[Seen], now: float) -> Sizes:
    prefills = [actor for actor in actors if actor.status.role == "prefill"]
    work = {
        a.id: (a.status.busy_seconds, a.status.report.counters.prefill_tokens) for a in prefills
    }
    spans = [(done, sizes.work[actor]) for actor, done in work.items() if actor in sizes.work]
    seconds, tokens = (sum(after[i] - before[i] for after, before in spans) for i in (0, 1))
    weight = 1 - math.exp((sizes.at - now) / (_SMOOTHING_SECONDS * 2 ** max(sizes.swings - 1, 0)))
    pace = sizes.seconds_a_token
    if tokens:
        pace += (seconds / tokens - pace) * (weight if pace else 1)
    backlog = pace * sum(actor.status.report.queued_tokens for actor in prefills)
    latest: dict[RoleName, float] = {
        "prefill": seconds / (now - sizes.at) + backlog / _BACKLOG_SECONDS,
        "decode": sum(_decode_load(actor) for actor in actors if actor.status.role == "decode"),
    }
    load = {role: old + weight * (latest[role] - old) for role, old in sizes.load.items()}
    calm_since = {
        role: sizes.calm_since.get(role, now)
        for role in ROLES
        if load[role] <= _LOW * (sizes.wanted[role] - 1)
    }
    return replace(sizes, at=now, load=load, calm_since=calm_since, work=work, seconds_a_token=pace)


def _decode_load(actor: Seen) -> float:
    """Requests that wait for a prefill actor hold blocks here. Decode needs room for some of them
    even when prefill keeps up; more than that is prefill's backlog, and not decode's load."""
    report = actor.status.report
    backlog = max(report.reserved_blocks - _RESERVED * report.blocks.total, 0)
    by_blocks = (report.blocks.used - backlog) / report.blocks.total
    by_rows = (report.running - report.reserved) / actor.info.max_rows
    return max(by_blocks, by_rows, 0) * (1 + min(report.waiting / max(report.running, 1), 1))
