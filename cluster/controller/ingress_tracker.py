"""The ingress replicas, as they last reported to the controller."""

import asyncio
import time
from collections.abc import Callable

from tandem.cluster.common.messages import SILENCE_SECONDS, IngressStatus

ABSENT_SECONDS = SILENCE_SECONDS + 2


class IngressTracker:
    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._began = self._heard_at = time.monotonic()
        self._latest: dict[str, tuple[float, IngressStatus]] = {}

    def update(self, status: IngressStatus) -> None:
        self._heard_at = time.monotonic()
        self._latest[status.id] = self._heard_at, status

    @property
    def has_heard(self) -> bool:
        return self._heard_at > self._began

    @property
    def silent_seconds(self) -> float:
        """Since any replica called, or since this controller began."""
        return time.monotonic() - self._heard_at

    def all_satisfy(self, condition: Callable[[IngressStatus], bool]) -> bool:
        """A replica that has been silent for long does not count."""
        since = time.monotonic() - ABSENT_SECONDS
        self._latest = {name: last for name, last in self._latest.items() if last[0] > since}
        has_all = len(self._latest) >= self._expected or self._began < since
        return has_all and all(condition(status) for _, status in self._latest.values())


async def wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
