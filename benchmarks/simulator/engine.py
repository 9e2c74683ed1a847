"""One engine, as engine/scheduler/scheduler.py runs it, in tokens instead of blocks.

Time passes in stretches: one step that has prompt chunks, or several equal steps that only decode.
As in the real engine, a step is planned when the one before it starts, so work that comes later
waits for the step after.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Protocol

from benchmarks.simulator.batch import Batch, Job
from benchmarks.simulator.cost_model import Costs, attended
from benchmarks.simulator.event_queue import Agenda
from benchmarks.simulator.measurements import Measured
from tandem.core.block_counts import BlockCounts
from tandem.core.stats import Counters, EngineStats

_LONGEST_STRETCH = 32  # steps, over which the growth of contexts is ignored


@dataclass(frozen=True)
class Card:
    costs: Costs
    pool_tokens: int
    block_size: int
    token_bytes: int
    max_rows: int

    @classmethod
    def of(cls, measured: Measured) -> "Card":
        sizes = measured.pool_tokens, measured.block_size, measured.token_bytes, measured.max_rows
        return cls(Costs.fit(measured.steps), *sizes)


class Role(Protocol):
    def admitted(self, job: Job) -> None:
        """It holds a row and blocks, until `start` or `release`."""

    def prefilled(self, job: Job, chunk: int) -> None:
        """Likewise. `chunk` is the tokens of its last step."""

    def ended(self, job: Job) -> None: ...

    def stepped(self) -> None: ...


class Gpu:
    def __init__(self, card: Card, budget: int, ratio: float, agenda: Agenda, role: Role) -> None:
        self.batch = Batch()
        self.waiting: deque[Job] = deque()
        self.held: dict[Job, int] = {}  # the tokens of those that are admitted and do not decode
        self.headroom: int | None = None
        self.busy_seconds = 0.0
        self.step_seconds = 0.0  # of the current stretch; 0 when idle
        self._card, self._budget, self._ratio = card, budget, ratio
        self._agenda, self._role = agenda, role
        self._prompts: deque[Job] = deque()
        self._joining: list[Job] = []  # to the batch, once their blocks have come
        self._held_tokens = self._waiting_tokens = self._unplanned = 0
        self._prefill_tokens = self._preemptions = self._finished = 0
        self._began, self._due, self._steps = 0.0, math.inf, 0
        self._chunks: list[tuple[Job, int]] = []

    @property
    def is_empty(self) -> bool:
        return not (self.batch.rows or self.held or self.waiting)

    def report(self) -> EngineStats:
        size, rows = self._card.block_size, self.batch.rows
        total = self._card.pool_tokens // size
        used = min((self.batch.tokens + self._held_tokens) // size, total)
        return EngineStats(
            running=len(rows) + len(self.held),
            waiting=len(self.waiting),
            blocks=BlockCounts(total, total - used, 0, used),
            counters=Counters(
                self._prefill_tokens, preemptions=self._preemptions, finished=self._finished
            ),
            transfer_bytes={},
            queued_tokens=self._waiting_tokens + self._unplanned,
            longest_output=self.batch.made(next(iter(rows))) if rows else 0,
            headroom=self.headroom,
        )

    # A request's way in and out.

    def add(self, job: Job, resumed: bool = False) -> None:
        (self.waiting.appendleft if resumed else self.waiting.append)(job)
        self._waiting_tokens += job.length

    def withdraw(self, job: Job) -> None:
        self.waiting.remove(job)
        self._waiting_tokens -= job.length

    def admit(self) -> None:
        while self.waiting and self._unplanned < self._budget:
            job = self.waiting[0]
            if not self.reserve(job, job.length):
                return
            self.withdraw(job)
            self._role.admitted(job)

    def reserve(self, job: Job, tokens: int) -> bool:
        """Clients set no `max_tokens`, so every request keeps the whole headroom."""
        pool, rows = self._card.pool_tokens, len(self.batch.rows) + len(self.held)
        kept = (1 - self._ratio) * pool if self.headroom is None else (rows + 1) * self.headroom
        is_over = self.batch.tokens + self._held_tokens + tokens + kept > pool
        if rows >= self._card.max_rows or (is_over and rows):
            return False
        self.held[job] = tokens
        self._held_tokens += tokens
        return True

    def release(self, job: Job) -> None:
        self._held_tokens -= self.held.pop(job)

    def prefill(self, job: Job) -> None:
        job.unplanned = job.length
        self._unplanned += job.unplanned
        self._prompts.append(job)
        self._wake(job.ready)

    def start(self, job: Job) -> None:
        self._joining.append(job)
        self._wake(job.ready)

    def take_out(self, job: Job) -> None:
        """A decoding request, with the tokens that it has made in this stretch so far."""
        self.batch.remove(job)
        steps = int((self._agenda.now - self._began) / self.step_seconds)
        job.made = min(job.made + steps, job.output - 1)

    # Stretches.

    def _wake(self, ready: float) -> None:
        """Ends the current stretch as soon as work that comes at that time could run."""
        if not self.step_seconds:
            if (due := max(ready, self._agenda.now)) < self._due:
                self._end_at(due)
        elif (steps := self._steps_until(ready)) < self._steps:
            self._steps = steps
            self._end_at(self._began + steps * self.step_seconds)

    def _steps_until(self, ready: float) -> int:
        return max(math.ceil((ready - self._began) / self.step_seconds), 0) + 1

    def _end_at(self, due: float) -> None:
        self._due = due
        self._agenda.add(due, self._turn)

    def _turn(self) -> None:
        if self._agenda.now != self._due:
            return  # that stretch was cut short
        last_step = self.step_seconds
        self._complete()
        self.admit()
        if not self._plan(self._due - last_step) and not self._plan(self._due):
            self.step_seconds, self._due = 0, math.inf
        for job in self._joining:
            self._wake(job.ready)
        if self._prompts:
            self._wake(self._prompts[0].ready)
        self.admit()
        self._role.stepped()

    def _complete(self) -> None:
        steps, self._steps = self._steps, 0
        self.busy_seconds += steps * self.step_seconds
        for job in self.batch.advance(steps):
            self._finished += 1
            self._role.ended(job)
        while self._chunks:
            job, chunk = self._chunks.pop()
            self._prefill_tokens += chunk
            if not job.unplanned:
                self._prompts.remove(job)
                job.made += 1
                self._role.prefilled(job, chunk)
        batch = self.batch
        while batch.tokens + self._held_tokens > self._card.pool_tokens and len(batch.rows) > 1:
            victim = min(batch.rows, key=batch.length)
            batch.remove(victim)
            self._preemptions += 1
            self.add(victim, resumed=True)

    def _plan(self, planned: float) -> bool:
        """Starts a stretch with the work that had come by that time, if there is any."""
        batch, planned = self.batch, planned + 1e-9  # against rounding
        for job in [job for job in self._joining if job.ready <= planned]:
            self._joining.remove(job)
            self.release(job)
            batch.add(job)
        rows, tokens, pairs = len(batch.rows), 0, 0.0
        for job in self._prompts:
            chunk = min(job.unplanned, self._budget - rows - tokens)
            if chunk <= 0 or job.ready > planned:
                break
            tokens += chunk
            pairs += attended(chunk, job.length - job.unplanned)
            job.unplanned -= chunk
            self._chunks.append((job, chunk))
        if not rows and not tokens:
            return False
        self._unplanned -= tokens
        self._began = self._agenda.now
        self._steps = 1 if tokens else min(batch.steps_to_an_end(), _LONGEST_STRETCH)
        self.step_seconds = self._card.costs.step(rows, batch.tokens, tokens, pairs)
        self._end_at(self._began + self._steps * self.step_seconds)
        return True
