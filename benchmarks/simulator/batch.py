"""A request, and the rows that decode together on one GPU."""

from dataclasses import dataclass
from heapq import heappop, heappush


@dataclass(eq=False, slots=True)
class Job:
    at: float
    prompt: int
    output: int
    first: float = 0  # the times of its first and last tokens
    end: float = 0
    made: int = 0  # not kept up while it is in a batch
    unplanned: int = 0  # prompt tokens that no step has been given yet
    ready: float = 0  # when it reaches the engine that is to run it next

    @property
    def length(self) -> int:
        return self.prompt + self.made


class Batch:
    """Every row gains a token in each step, so only the step of each row's end is stored."""

    def __init__(self) -> None:
        self.rows: dict[Job, int] = {}  # with their last steps, the oldest first
        self.tokens = 0
        self._steps = 0
        self._ends: list[tuple[int, float, int, Job]] = []  # a heap; rows that left stay in it

    def made(self, job: Job) -> int:
        return job.output - (self.rows[job] - self._steps)

    def length(self, job: Job) -> int:
        return job.prompt + self.made(job)

    def add(self, job: Job) -> None:
        last = self.rows[job] = self._steps + job.output - job.made
        self.tokens += job.length
        heappush(self._ends, (last, job.at, id(job), job))

    def remove(self, job: Job) -> None:
        job.made = self.made(job)
        self.tokens -= job.length
        del self.rows[job]

    def steps_to_an_end(self) -> int:
        return self._ends[0][0] - self._steps

    def advance(self, steps: int) -> list[Job]:
        """By `steps_to_an_end` at most. Returns the requests that have ended."""
        self._steps += steps
        self.tokens += steps * len(self.rows)
        ended, ends = [], self._ends
        while ends and ends[0][0] <= self._steps:
            last, _, _, job = heappop(ends)
            if self.rows.get(job) == last:
                self.remove(job)
                ended.append(job)
        return ended
