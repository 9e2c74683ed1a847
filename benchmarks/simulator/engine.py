"""One engine, as engine/scheduler/scheduler.py runs it, in tokens instead of blocks.

Time passes in stretches: one step that has prompt chunks, or several equal steps that only decode.
As in the real engine, a step is scheduled when the one before it starts, so work that comes later
waits for the step after.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Protocol

from benchmarks.simulator.batch import Batch, SimulatedRequest
from benchmarks.simulator.cost_model import CostModel, attention_pairs
from benchmarks.simulator.event_queue import EventQueue
from benchmarks.simulator.measurements import Measurements
from tandem.core.block_counts import BlockCounts
from tandem.core.stats import Counters, EngineStats

_MAX_STRETCH_STEPS = 32  # steps, over which the growth of contexts is ignored


@dataclass(frozen=True)
class GpuProfile:
    costs: CostModel
    pool_tokens: int
    block_size: int
    token_bytes: int
    max_rows: int

    @classmethod
    def of(cls, measured: Measurements) -> "GpuProfile":
        sizes = measured.pool_tokens, measured.block_size, measured.token_bytes, measured.max_rows
        return cls(CostModel.fit(measured.steps), *sizes)


class Role(Protocol):
    def admitted(self, request: SimulatedRequest) -> None:
        """The request now holds a row and blocks, until `start` or `release`."""

    def prefilled(self, request: SimulatedRequest, chunk: int) -> None:
        """Its prompt is computed, and it still holds them. `chunk` is its last step's tokens."""

    def ended(self, request: SimulatedRequest) -> None: ...

    def stepped(self) -> None: ...


class SimulatedEngine:
    def __init__(
        self, profile: GpuProfile, budget: int, ratio: float, events: EventQueue, role: Role
    ) -> None:
        self.batch = Batch()
        self.waiting: deque[SimulatedRequest] = deque()
        self.held: dict[
            SimulatedRequest, int
        ] = {}  # tokens of admitted requests that do not decode
        self.headroom: int | None = None
        self.busy_seconds = 0.0
        self.step_seconds = 0.0  # of the current stretch; 0 when idle
        self._profile, self._budget, self._ratio = profile, budget, ratio
        self._events, self._role = events, role
        self._prompts: deque[SimulatedRequest] = deque()
        self._joining: list[SimulatedRequest] = []  # join the batch once their blocks have come
        self._held_tokens = self._waiting_tokens = self._unscheduled = 0
        self._prefill_tokens = self._preemptions = self._finished = 0
        self._began, self._due, self._steps = 0.0, math.inf, 0
        self._chunks: list[tuple[SimulatedRequest, int]] = []

    @property
    def is_empty(self) -> bool:
        return not (self.batch.rows or self.held or self.waiting)

    def report(self) -> EngineStats:
        size, rows = self._profile.block_size, self.batch.rows
        total = self._profile.pool_tokens // size
        used = min((self.batch.tokens + self._held_tokens) // size, total)
        return EngineStats(
            running=len(rows) + len(self.held),
            waiting=len(self.waiting),
            blocks=BlockCounts(total, total - used, 0, used),
            counters=Counters(
                self._prefill_tokens, preemptions=self._preemptions, finished=self._finished
            ),
            transfer_bytes={},
            queued_tokens=self._waiting_tokens + self._unscheduled,
            longest_output=self.batch.generated(next(iter(rows))) if rows else 0,
            headroom=self.headroom,
        )

    # A request's way in and out.

    def add(self, request: SimulatedRequest, resumed: bool = False) -> None:
        (self.waiting.appendleft if resumed else self.waiting.append)(request)
        self._waiting_tokens += request.length

    def withdraw(self, request: SimulatedRequest) -> None:
        self.waiting.remove(request)
        self._waiting_tokens -= request.length

    def admit(self) -> None:
        while self.waiting and self._unscheduled < self._budget:
            request = self.waiting[0]
            if not self.reserve(request, request.length):
                return
            self.withdraw(request)
            self._role.admitted(request)

    def reserve(self, request: SimulatedRequest, tokens: int) -> bool:
        """Clients set no `max_tokens`, so every request keeps the whole headroom."""
        pool, rows = self._profile.pool_tokens, len(self.batch.rows) + len(self.held)
        reserved = (1 - self._ratio) * pool if self.headroom is None else (rows + 1) * self.headroom
        is_over = self.batch.tokens + self._held_tokens + tokens + reserved > pool
        if rows >= self._profile.max_rows or (is_over and rows):
            return False
        self.held[request] = tokens
        self._held_tokens += tokens
        return True

    def release(self, request: SimulatedRequest) -> None:
        self._held_tokens -= self.held.pop(request)

    def prefill(self, request: SimulatedRequest) -> None:
        request.unscheduled = request.length
        self._unscheduled += request.unscheduled
        self._prompts.append(request)
        self._wake(request.ready)

    def start(self, request: SimulatedRequest) -> None:
        self._joining.append(request)
        self._wake(request.ready)

    def remove_running(self, request: SimulatedRequest) -> None:
        """Takes a request out of the batch, with its tokens of this stretch so far."""
        self.batch.remove(request)
        steps = int((self._events.now - self._began) / self.step_seconds)
        request.generated = min(request.generated + steps, request.output - 1)

    # Stretches.

    def _wake(self, ready: float) -> None:
        """Ends the current stretch as soon as work that comes at that time could run."""
        if not self.step_seconds:
            if (due := max(ready, self._events.now)) < self._due:
                self._end_at(due)
        elif (steps := self._steps_until(ready)) < self._steps:
            self._steps = steps
            self._end_at(self._began + steps * self.step_seconds)

    def _steps_until(self, ready: float) -> int:
        return max(math.ceil((ready - self._began) / self.step_seconds), 0) + 1

    def _end_at(self, due: float) -> None:
        self._due = due
        self._events.add(due, self._end_stretch)

    def _end_stretch(self) -> None:
        if self._events.now != self._due:
            return  # that stretch was cut short
        last_step = self.step_seconds
        self._complete()
        self.admit()
        if not self._schedule(self._due - last_step) and not self._schedule(self._due):
            self.step_seconds, self._due = 0, math.inf
        for request in self._joining:
            self._wake(request.ready)
        if self._prompts:
            self._wake(self._prompts[0].ready)
        self.admit()
        self._role.stepped()

    def _complete(self) -> None:
        steps, self._steps = self._steps, 0
        self.busy_seconds += steps * self.step_seconds
        for request in self.batch.advance(steps):
            self._finished += 1
            self._role.ended(request)
        while self._chunks:
            request, chunk = self._chunks.pop()
            self._prefill_tokens += chunk
            if not request.unscheduled:
                self._prompts.remove(request)
                request.generated += 1
                self._role.prefilled(request, chunk)
        batch = self.batch
        while batch.tokens + self._held_tokens > self._profile.pool_tokens and len(batch.rows) > 1:
            victim = min(batch.rows, key=batch.length)
            batch.remove(victim)
            self._preemptions += 1
            self.add(victim, resumed=True)

    def _schedule(self, scheduled_at: float) -> bool:
        """Starts a stretch with the work that had come by that time, if there is any."""
        batch, scheduled_at = self.batch, scheduled_at + 1e-9  # against rounding
        for request in [request for request in self._joining if request.ready <= scheduled_at]:
            self._joining.remove(request)
            self.release(request)
            batch.add(request)
        rows, tokens, pairs = len(batch.rows), 0, 0.0
        for request in self._prompts:
            chunk = min(request.unscheduled, self._budget - rows - tokens)
            if chunk <= 0 or request.ready > scheduled_at:
                break
            tokens += chunk
            pairs += attention_pairs(chunk, request.length - request.unscheduled)
            request.unscheduled -= chunk
            self._chunks.append((request, chunk))
        if not rows and not tokens:
            return False
        self._unscheduled -= tokens
        self._began = self._events.now
        self._steps = 1 if tokens else min(batch.steps_to_next_finish(), _MAX_STRETCH_STEPS)
        self.step_seconds = self._profile.costs.step(rows, batch.tokens, tokens, pairs)
        self._end_at(self._began + self._steps * self.step_seconds)
        return True
