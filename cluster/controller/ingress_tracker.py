"""The ingress replicas, as they last reported to the controller."""

import asyncio
import math
import time
from collections.abc import Callable

from tandem.cluster.common.messages import SILENCE_SECONDS, IngressStatus

ABSENT_SECONDS = SILENCE_SECONDS + 2
_STALL_SECONDS = 2  # between two uses of the tracker, which has one at each tick


class IngressTracker:
    """Its clock stands still while the controller does, or every replica would then seem gone."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._seconds, self._read_at = 0.0, time.monotonic()
        self._heard_at = 0.0
        self._first_serving_at = math.inf
        self._latest: dict[str, tuple[float, IngressStatus]] = {}
        self.has_heard = False

    def update(self, status: IngressStatus) -> None:
        self._heard_at, self.has_heard = self._now(), True
        self._latest[status.id] = self._heard_at, status
        if status.phase not in (None, "starting"):
            self._first_serving_at = min(self._first_serving_at, self._heard_at)

    @property
    def silent_seconds(self) -> float:
        """Since any replica called, or since this controller began."""
        return self._now() - self._heard_at

    @property
    def served_seconds(self) -> float:
        """From a replica's first call after the launch had started, to the latest call."""
        return self._heard_at - self._first_serving_at

    def all_satisfy(self, condition: Callable[[IngressStatus], bool]) -> bool:
        """A replica that has been silent for long does not count."""
        since = self._now() - ABSENT_SECONDS
        self._latest = {name: last for name, last in self._latest.items() if last[0] > since}
        has_all = len(self._latest) >= self._expected or since > 0
        return has_all and all(condition(status) for _, status in self._latest.values())

    def _now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, _STALL_SECONDS)
        return self._seconds


async def wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
