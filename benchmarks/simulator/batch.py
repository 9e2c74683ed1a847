"""A request, and the rows that decode together on one GPU."""

from dataclasses import dataclass
from heapq import heappop, heappush


@dataclass(eq=False, slots=True)
class SimulatedRequest:
    at: float  # when it arrives
    prompt: int
    output: int
    first: float = 0  # the times of its first and last tokens
    end: float = 0
    generated: int = 0  # stale while it is in a batch; ask `Batch.generated`
    unscheduled: int = 0  # prompt tokens that no step has been given yet
    ready: float = 0  # when it reaches the engine that is to run it next

    @property
    def length(self) -> int:
        return self.prompt + self.generated


class Batch:
    """Every row gains a token in each step, so only the step of each row's end is stored."""

    def __init__(self) -> None:
        self.rows: dict[SimulatedRequest, int] = {}  # with their last steps, the oldest first
        self.tokens = 0
        self._steps = 0
        self._ends: list[
            tuple[int, float, int, SimulatedRequest]
        ] = []  # a heap; rows that left stay in it

    def generated(self, request: SimulatedRequest) -> int:
        return request.output - (self.rows[request] - self._steps)

    def length(self, request: SimulatedRequest) -> int:
        return request.prompt + self.generated(request)

    def add(self, request: SimulatedRequest) -> None:
        last = self.rows[request] = self._steps + request.output - request.generated
        self.tokens += request.length
        heappush(self._ends, (last, request.at, id(request), request))

    def remove(self, request: SimulatedRequest) -> None:
        request.generated = self.generated(request)
        self.tokens -= request.length
        del self.rows[request]

    def steps_to_next_finish(self) -> int:
        return self._ends[0][0] - self._steps

    def advance(self, steps: int) -> list[SimulatedRequest]:
        """Runs at most `steps_to_next_finish` steps. Returns the requests that have ended."""
        self._steps += steps
        self.tokens += steps * len(self.rows)
        ended, ends = [], self._ends
        while ends and ends[0][0] <= self._steps:
            last, _, _, request = heappop(ends)
            if self.rows.get(request) == last:
                self.remove(request)
                ended.append(request)
        return ended
