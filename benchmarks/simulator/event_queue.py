"""Simulated time."""

from collections.abc import Callable
from heapq import heappop, heappush

Event = Callable[[], None]


class Agenda:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Event]] = []
        self._added = 0  # breaks ties, so that a run can be repeated

    def add(self, when: float, event: Event) -> None:
        self._added += 1
        heappush(self._events, (when, self._added, event))

    def run_until(self, when: float) -> None:
        events = self._events
        while events and events[0][0] <= when:
            self.now, _, event = heappop(events)
            event()
        self.now = when
