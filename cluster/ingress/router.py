"""Which actors a request goes to: by load, and by how much of its prompt each has cached."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tandem.core.messages import ActorInfo, RoleName, Status

Landmarks = Sequence[tuple[int, int]]  # see core/blocks.py

_CANDIDATES = 16  # in a larger pool, so many are drawn at random, and so many for their cache
_CACHE_WORTH = 4  # of a cached token, in free ones: it saves both a slot and its prefill
_STEPS_AHEAD = 2  # of work, with which a prefill actor never waits for the next prompt
_LATE_SECONDS = 2  # an actor reports every second at least


@dataclass(eq=False)
class Load:
    """An actor as one ingress sees it."""

    info: ActorInfo
    status: Status
    queued_tokens: int = 0  # of our prompts there that have no first token yet
    ordered: int = 0  # by a decode actor for those prompts: the `work` of their routes
    landmarks: frozenset[int] = frozenset()
    silent_seconds: int = 0

    @property
    def id(self) -> str:
        return self.info.endpoint.id

    @property
    def is_late(self) -> bool:
        return self.silent_seconds >= _LATE_SECONDS

    @property
    def backlog(self) -> int:
        """A report counts every ingress's requests, but trails a burst of our own."""
        return max(self.queued_tokens, self.status.report.queued_tokens)

    @property
    def room(self) -> float:
        """In tokens. An actor that is short of rows has that much less use for its blocks."""
        endpoint, report = self.info.endpoint, self.status.report
        by_rows = (report.running + report.waiting) / self.info.max_rows * endpoint.pool_tokens
        used = max(report.blocks.used * endpoint.fingerprint.block_size, by_rows)
        return endpoint.pool_tokens - used - self.backlog


@dataclass(frozen=True)
class Route:
    """A request's, until its first token."""

    decode: Load
    prefill: Load | None
    tokens: int
    work: int  # for the prefill actor; a step's at most, so that one long prompt holds up no other


class Router:
    def __init__(
        self, rng: random.Random, step_tokens: int, min_remote_prefill: int, replicas: int = 1
    ) -> None:
        self.loads: dict[str, Load] = {}  # the actors that have answered and are alive
        self.serving: dict[RoleName, list[Load]] = {"prefill": [], "decode": []}
        self._holders: defaultdict[int, dict[Load, None]] = defaultdict(dict)  # by landmark
        self._rng = rng
        self._step_tokens = step_tokens
        self._min_remote_prefill = min_remote_prefill
        self._replicas = replicas  # of the ingress, which divide the prefill actors' time
        self._under_way = 0  # `_counted`, summed over the loads

    def add(self, info: ActorInfo, status: Status) -> None:
        self.loads[info.endpoint.id] = Load(info, status)
        self._sort()

    def update(self, actor: str, status: Status, landmarks: frozenset[int] | None = None) -> None:
        load = self.loads[actor]
        self._under_way -= self._counted(load)
        before, load.status, load.silent_seconds = load.status, status, 0
        self._under_way += self._counted(load)
        if (before.role, before.state) != (status.role, status.state):
            self._sort()
        if landmarks is not None:
            self._index(load, landmarks)

    def second_passed(self) -> None:
        for load in self.loads.values():
            load.silent_seconds += 1
        self._sort()

    def remove(self, actor: str) -> None:
        self._index(self.loads.pop(actor), frozenset())
        self._sort()

    def enter(self, decode: Load, prefill: Load | None, tokens: int, marks: Landmarks) -> Route:
        work = 0
        if prefill:
            known = (prefill.landmarks, decode.landmarks)
            cached = max((n for mark, n in marks if any(mark in k for k in known)), default=0)
            work = min(tokens - cached, self._step_tokens)
        self._count(route := Route(decode, prefill, tokens, work), 1)
        return route

    def leave(self, route: Route) -> None:
        self._count(route, -1)

    @property
    def prefill_is_full(self) -> bool:
        return 0 < self._most_under_way() <= self._under_way

    def is_local(self, prompt: int, landmarks: Landmarks) -> bool:
        """Whether a decode actor is known to lack so little of it that it would run it itself."""
        mark, depth = landmarks[-1] if landmarks else (0, 0)
        is_cached = any(load.status.role == "decode" for load in self._holders.get(mark, ()))
        return prompt - depth * is_cached < self._min_remote_prefill

    def decode_for(self, max_length: int, landmarks: Landmarks) -> Load | None:
        return self._best(
            "decode", max_length, landmarks, lambda load, cached: load.room + _CACHE_WORTH * cached
        )

    def prefill_for(self, prompt: int, landmarks: Landmarks) -> Load | None:
        """The one that would have the fewest tokens to compute, up to this prompt's end."""
        return self._best(
            "prefill", prompt + 1, landmarks, lambda load, cached: cached - load.backlog
        )

    def _best(
        self, role: RoleName, tokens: int, landmarks: Landmarks, worth: Callable[[Load, int], float]
    ) -> Load | None:
        pool = self.serving[role]
        drawn = pool if len(pool) <= _CANDIDATES else self._rng.choices(pool, k=_CANDIDATES)
        cached = dict.fromkeys(drawn, 0)
        for mark, depth in reversed(landmarks):
            for load in self._holders.get(mark, ()):
                if (load.status.role, load.status.state) == (role, "serving") and (
                    load in cached or len(cached) < 2 * _CANDIDATES
                ):
                    cached[load] = cached.get(load) or depth
        fitting = (load for load in cached if load.info.endpoint.pool_tokens >= tokens)
        return max(fitting, key=lambda x: (not x.is_late, worth(x, cached[x])), default=None)

    def _most_under_way(self) -> int:
        tokens = len(self.serving["prefill"]) * _STEPS_AHEAD * self._step_tokens
        return math.ceil(tokens / self._replicas)

    def _counted(self, load: Load) -> int:
        """A decode actor that is frozen or out of blocks must not use up the others' shares."""
        if load.is_late:
            return 0
        if not load.status.report.waiting:
            return load.ordered
        share = self._most_under_way() / max(len(self.serving["decode"]), 1)
        return min(load.ordered, math.ceil(share))

    def _count(self, route: Route, sign: int) -> None:
        for load in filter(None, (route.decode, route.prefill)):
            load.queued_tokens += sign * route.tokens
        if self.loads.get(route.decode.id) is route.decode:
            self._under_way -= self._counted(route.decode)
            route.decode.ordered += sign * route.work
            self._under_way += self._counted(route.decode)

    def _sort(self) -> None:
        serving = [load for load in self.loads.values() if load.status.state == "serving"]
        for role in self.serving:
            self.serving[role] = [load for load in serving if load.status.role == role]
        self._under_way = sum(map(self._counted, self.loads.values()))

    def _index(self, load: Load, landmarks: frozenset[int]) -> None:
        for mark in landmarks - load.landmarks:
            self._holders[mark][load] = None
        for mark in load.landmarks - landmarks:
            del self._holders[mark][load]
            if not self._holders[mark]:
                del self._holders[mark]
        load.landmarks = landmarks
