"""Which actors a request goes to: by load, and by how much of its prompt each has cached."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tandem.core.messages import ActorInfo, RoleName, Status

Landmarks = Sequence[tuple[int, int]]  # see core/blocks.py

_CANDIDATES = 16  # in a larger pool, so many are drawn at random, and so many for their cache
_CACHE_WORTH = 4  # of a cached token, in free ones: it saves both a slot and its prefill


@dataclass(eq=False)
class Load:
    """An actor as one ingress sees it."""

    info: ActorInfo
    status: Status
    queued_tokens: int = 0  # of our prompts there that have no first token yet
    landmarks: frozenset[int] = frozenset()

    @property
    def id(self) -> str:
        return self.info.endpoint.id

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


class Router:
    def __init__(self, rng: random.Random) -> None:
        self.loads: dict[str, Load] = {}  # the actors that have answered and are alive
        self.serving: dict[RoleName, list[Load]] = {"prefill": [], "decode": []}
        self._holders: defaultdict[int, dict[Load, None]] = defaultdict(dict)  # by landmark
        self._rng = rng

    def add(self, info: ActorInfo, status: Status) -> None:
        self.loads[info.endpoint.id] = Load(info, status)
        self._sort()

    def update(self, actor: str, status: Status, landmarks: frozenset[int] | None = None) -> None:
        load = self.loads[actor]
        before, load.status = load.status, status
        if (before.role, before.state) != (status.role, status.state):
            self._sort()
        if landmarks is not None:
            self._index(load, landmarks)

    def remove(self, actor: str) -> None:
        self._index(self.loads.pop(actor), frozenset())
        self._sort()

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
        return max(fitting, key=lambda load: worth(load, cached[load]), default=None)

    def _sort(self) -> None:
        serving = [load for load in self.loads.values() if load.status.state == "serving"]
        for role in self.serving:
            self.serving[role] = [load for load in serving if load.status.role == role]

    def _index(self, load: Load, landmarks: frozenset[int]) -> None:
        for mark in landmarks - load.landmarks:
            self._holders[mark][load] = None
        for mark in load.landmarks - landmarks:
            del self._holders[mark][load]
            if not self._holders[mark]:
                del self._holders[mark]
        load.landmarks = landmarks
