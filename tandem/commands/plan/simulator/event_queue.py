"""The simulated clock, and the events that are due on it."""

from collections.abc import Callable
from heapq import heappop, heappush

Event = Callable[[], None]


class EventQueue:
    def __init__(self) -> None:
        self.now = 0.0
        self._heap: list[tuple[float, int, Event]] = []
        self._added = 0  # breaks ties, so that a run can be repeated

    def add(self, when: float, event: Event) -> None:
        self._added += 1
        heappush(self._heap, (when, self._added, event))

    def run_until(self, when: float) -> None:
        heap = self._heap
        while heap and heap[0][0] <= when:
            self.now, _, event = heappop(heap)
            event()
        self.now = when
