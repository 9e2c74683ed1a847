"""Which actors a request goes to: by load, and by how much of its prompt each has cached."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tandem.core.messages import ActorInfo, ActorStatus, RoleName

PrefixHashes = Sequence[tuple[int, int]]  # each with its length; see core/block_hashes.py

_CANDIDATES = 16  # in a larger pool, so many are drawn at random, and so many for their cache
_CACHED_TOKEN_WEIGHT = 4  # of a cached token, in free ones: it saves both a slot and its prefill
_STEPS_AHEAD = 2  # of work, with which a prefill actor never waits for the next prompt
_LATE_SECONDS = 2  # an actor reports every second at least


@dataclass(eq=False)
class ActorLoad:
    """An actor as one ingress sees it."""

    info: ActorInfo
    status: ActorStatus
    queued_tokens: int = 0  # of our prompts there that have no first token yet
    prefill_in_flight: int = 0  # on a decode actor: their routes' `work`
    prefix_hashes: frozenset[int] = frozenset()
    silent_seconds: int = 0

    @property
    def id(self) -> str:
        return self.info.endpoint.id

    @property
    def is_late(self) -> bool:
        return self.silent_seconds >= _LATE_SECONDS

    def shares_kv_with(self, other: "ActorLoad") -> bool:
        """Not so on another kind of GPU or processor, for one."""
        return self.info.endpoint.fingerprint == other.info.endpoint.fingerprint

    @property
    def backlog(self) -> int:
        """A report counts every ingress's requests, but trails a burst of our own."""
        return max(self.queued_tokens, self.status.report.queued_tokens)

    @property
    def room(self) -> float:
        """Free KV, in tokens. An actor that is short of rows has less use for its blocks."""
        endpoint, report = self.info.endpoint, self.status.report
        by_rows = (report.running + report.waiting) / self.info.max_rows * endpoint.pool_tokens
        used = max(report.blocks.used * endpoint.fingerprint.block_size, by_rows)
        return endpoint.pool_tokens - used - self.backlog


@dataclass(frozen=True)
class Route:
    """Where a request has been sent. It counts as load until its first token."""

    decode: ActorLoad
    prefill: ActorLoad | None
    tokens: int
    work: int  # for the prefill actor; a step's at most, so that one long prompt holds up no other


class Router:
    def __init__(
        self, rng: random.Random, step_tokens: int, min_remote_prefill: int, replicas: int = 1
    ) -> None:
        self.loads: dict[str, ActorLoad] = {}  # the actors that have answered and are alive
        self.serving: dict[RoleName, list[ActorLoad]] = {"prefill": [], "decode": []}
        self._cached_on: defaultdict[int, dict[ActorLoad, None]] = defaultdict(dict)  # by prefix
        self._rng = rng
        self._step_tokens = step_tokens
        self._min_remote_prefill = min_remote_prefill
        self._replicas = replicas  # of the ingress, which divide the prefill actors' time
        self._prefill_in_flight = 0  # `_counted_in_flight`, summed over the loads

    def add(self, info: ActorInfo, status: ActorStatus) -> None:
        self.loads[info.endpoint.id] = ActorLoad(info, status)
        self._regroup()

    def update(
        self, actor: str, status: ActorStatus, prefix_hashes: frozenset[int] | None = None
    ) -> None:
        load = self.loads[actor]
        self._prefill_in_flight -= self._counted_in_flight(load)
        before, load.status, load.silent_seconds = load.status, status, 0
        self._prefill_in_flight += self._counted_in_flight(load)
        if (before.role, before.state) != (status.role, status.state):
            self._regroup()
        if prefix_hashes is not None:
            self._index_prefixes(load, prefix_hashes)

    def second_passed(self) -> None:
        for load in self.loads.values():
            load.silent_seconds += 1
        self._regroup()

    def remove(self, actor: str) -> None:
        self._index_prefixes(self.loads.pop(actor), frozenset())
        self._regroup()

    def add_route(
        self, decode: ActorLoad, prefill: ActorLoad | None, tokens: int, prefix_hashes: PrefixHashes
    ) -> Route:
        work = 0
        if prefill:
            known = (prefill.prefix_hashes, decode.prefix_hashes)
            cached = max(
                (n for digest, n in prefix_hashes if any(digest in k for k in known)), default=0
            )
            work = min(tokens - cached, self._step_tokens)
        self._count(route := Route(decode, prefill, tokens, work), 1)
        return route

    def remove_route(self, route: Route) -> None:
        self._count(route, -1)

    @property
    def prefill_is_full(self) -> bool:
        return 0 < self._max_prefill_in_flight() <= self._prefill_in_flight

    def is_local(self, prompt: int, prefix_hashes: PrefixHashes) -> bool:
        """Whether a decode actor is known to have so much of the prompt that it runs it."""
        digest, depth = prefix_hashes[-1] if prefix_hashes else (0, 0)
        is_cached = any(load.status.role == "decode" for load in self._cached_on.get(digest, ()))
        return prompt - depth * is_cached < self._min_remote_prefill

    def pick_decode(self, max_length: int, prefix_hashes: PrefixHashes) -> ActorLoad | None:
        return self._best(
            "decode",
            lambda load: load.info.endpoint.pool_tokens >= max_length,
            prefix_hashes,
            lambda load, cached: load.room + _CACHED_TOKEN_WEIGHT * cached,
        )

    def pick_prefill(
        self, prompt: int, prefix_hashes: PrefixHashes, decode: ActorLoad | None = None
    ) -> ActorLoad | None:
        """The actor that would have the fewest tokens to compute, up to this prompt's end, of
        those whose KV blocks `decode` can use."""

        def is_eligible(load: ActorLoad) -> bool:
            fits = load.info.endpoint.pool_tokens > prompt
            return fits and (decode is None or load.shares_kv_with(decode))

        return self._best(
            "prefill", is_eligible, prefix_hashes, lambda load, cached: cached - load.backlog
        )

    def _best(
        self,
        role: RoleName,
        is_eligible: Callable[[ActorLoad], bool],
        prefix_hashes: PrefixHashes,
        score: Callable[[ActorLoad, int], float],
    ) -> ActorLoad | None:
        pool = self.serving[role]
        drawn = pool if len(pool) <= _CANDIDATES else self._rng.choices(pool, k=_CANDIDATES)
        cached = dict.fromkeys(drawn, 0)
        for digest, depth in reversed(prefix_hashes):
            for load in self._cached_on.get(digest, ()):
                if (load.status.role, load.status.state) == (role, "serving") and (
                    load in cached or len(cached) < 2 * _CANDIDATES
                ):
                    cached[load] = cached.get(load) or depth
        eligible = filter(is_eligible, cached)
        return max(eligible, key=lambda x: (not x.is_late, score(x, cached[x])), default=None)

    def _max_prefill_in_flight(self) -> int:
        tokens = len(self.serving["prefill"]) * _STEPS_AHEAD * self._step_tokens
        return math.ceil(tokens / self._replicas)

    def _counted_in_flight(self, load: ActorLoad) -> int:
        """A decode actor that is frozen or out of blocks must not use up the others' shares."""
        if load.is_late:
            return 0
        if not load.status.report.waiting:
            return load.prefill_in_flight
        share = self._max_prefill_in_flight() / max(len(self.serving["decode"]), 1)
        return min(load.prefill_in_flight, math.ceil(share))

    def _count(self, route: Route, sign: int) -> None:
        for load in filter(None, (route.decode, route.prefill)):
            load.queued_tokens += sign * route.tokens
        if self.loads.get(route.decode.id) is route.decode:
            self._prefill_in_flight -= self._counted_in_flight(route.decode)
            route.decode.prefill_in_flight += sign * route.work
            self._prefill_in_flight += self._counted_in_flight(route.decode)

    def _regroup(self) -> None:
        serving = [load for load in self.loads.values() if load.status.state == "serving"]
        for role in self.serving:
            self.serving[role] = [load for load in serving if load.status.role == role]
        self._prefill_in_flight = sum(map(self._counted_in_flight, self.loads.values()))

    def _index_prefixes(self, load: ActorLoad, prefix_hashes: frozenset[int]) -> None:
        for digest in prefix_hashes - load.prefix_hashes:
            self._cached_on[digest][load] = None
        for digest in load.prefix_hashes - prefix_hashes:
            del self._cached_on[digest][load]
            if not self._cached_on[digest]:
                del self._cached_on[digest]
        load.prefix_hashes = prefix_hashes
