"""A request, and the rows that decode together on one GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush

from tandem.commands.plan.simulator.workload import Turn
from tandem.core.request import Client


@dataclass(eq=False, slots=True)
class SimulatedRequest:
    at: float  # when it arrives
    prompt: int
    output: int
    blocks: Sequence[int] = ()
    later_turns: Sequence[Turn] = ()
    first: float = 0  # when the client gets its first, second and last tokens
    second: float = 0
    end: float = 0
    long_gaps: int = 0  # this and the next are stale while it is in a batch
    generated: int = 0
    paused_at: float = 0  # of its latest token, while it is in no batch
    unscheduled: int = 0  # prompt tokens that no step has been given yet
    ready: float = 0  # when it reaches the engine that is to run it next
    # All come from one client.
    priority: int = 0
    client: Client = ("", "")
    name: str = ""

    @property
    def length(self) -> int:
        return self.prompt + self.generated


class Batch:
    """Every row gains a token in each step, so only the step of each row's end is stored."""

    def __init__(self) -> None:
        self.rows: dict[SimulatedRequest, int] = {}  # with their last steps, the oldest first
        self.tokens = 0
        self.long_steps = 0  # so far, that were a long gap for every row
        self._steps = 0
        # A heap, in which rows that left stay.
        self._ends: list[tuple[int, float, int, SimulatedRequest]] = []

    def generated(self, request: SimulatedRequest) -> int:
        return request.output - (self.rows[request] - self._steps)

    def length(self, request: SimulatedRequest) -> int:
        return request.prompt + self.generated(request)

    def add(self, request: SimulatedRequest) -> None:
        last = self.rows[request] = self._steps + request.output - request.generated
        self.tokens += request.length
        request.long_gaps -= self.long_steps
        heappush(self._ends, (last, request.at, id(request), request))

    def remove(self, request: SimulatedRequest) -> None:
        request.generated = self.generated(request)
        self.tokens -= request.length
        request.long_gaps += self.long_steps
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
