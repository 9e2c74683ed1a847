"""Token masks for structured output. Other threads compute them, so no step hangs on one.

A row whose mask is late generates no token in that step, and is skipped until the mask is ready.
Rows with the same grammar share one job, so a slow grammar takes one thread and delays only them.
The mask of `allowed_token_ids` never changes, so it needs no job and is never late.
"""

import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache

from llguidance import LLExecutor, LLTokenizer

from tandem.engine.sequence import Sequence
from tandem.ops.device import HostArray
from tandem.text.structured_output.grammar_state import (
    GrammarState,
    Mask,
    compute_masks,
    consume_tokens,
)

# A step waits for masks while its forward pass runs, and then for about this grace period.
_GRACE_SECONDS = 0.002
_GRACE_SHARE = 0.1  # of the step's time so far, if that is more
_MASK_SECONDS = 0.0001  # added for each mask; an ordinary one takes this long

_MAX_STARTS = 16  # sequences in one starting job, which compiles the grammar for each
_MAX_STARTING_JOBS = 4  # of one grammar at a time, if it starts quickly; otherwise one
_QUICK_START_SECONDS = 0.01  # for each sequence
_MAX_JOB_THREADS = 16
_POLL_SECONDS = 0.0002

# Takes a test of whether the step's forward pass still runs. Gives the masks for as many of each
# row's slots as are ready in time.
CollectMasks = Callable[[Callable[[], bool]], list[list[Mask]]]
GuidedRow = tuple[Sequence, int, list[int]]  # with its first slot in the step, and its drafts


@dataclass(eq=False)
class _GrammarGroup:
    """What the running sequences of one grammar share."""

    starting: list[Future[None]] = field(default_factory=list)  # for new sequences' first masks
    starts_quickly: bool = False
    is_slow: bool = False  # its last job overran, so the next gets no grace period and no drafts


@dataclass(eq=False)
class _MaskState:
    """One sequence's place in its grammar. While its job runs, only that job changes it."""

    group: _GrammarGroup
    grammar: GrammarState
    job: Future[None] | None = None
    slot: int = 0  # its first, in the step for which the masks were requested
    length: int = -1  # of the sequence, when the masks were requested
    new_tokens: list[int] = field(default_factory=list)  # output that `grammar` has not seen
    drafts: list[int] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)  # the next token's, then one after each draft
    has_failed: bool = False  # the grammar went past llguidance's limits

    def request_masks(self, sequence: Sequence, drafts: list[int]) -> bool:
        """Notes what the next job must do. Returns whether there is anything to compute."""
        self.new_tokens = sequence.tokens[max(self.length, sequence.request.prompt_length) :]
        self.masks = self.masks[: self.length == len(sequence.tokens)]
        self.length, self.drafts = len(sequence.tokens), [] if self.group.is_slow else drafts
        return bool(self.drafts or not self.masks)

    def try_next_draft(self) -> bool:
        return bool(self.drafts) and self.grammar.try_draft(self.drafts.pop(0), self.masks[-1])


@dataclass(eq=False)
class _Task:
    """What one job does."""

    group: _GrammarGroup
    states: list[_MaskState]
    table: HostArray | None = None  # for the masks, by slot
    underway: threading.Event = field(default_factory=threading.Event)  # its tokens are consumed

    def compute_next_masks(self, states: list[_MaskState], executor: LLExecutor) -> list[Mask]:
        slots = [state.slot + len(state.masks) for state in states]
        return compute_masks([state.grammar for state in states], executor, self.table, slots)


@dataclass(eq=False)
class _StepJobs:
    """The jobs that compute one step's masks."""

    all: list[Future[None]] = field(default_factory=list)
    quick: list[Future[None]] = field(default_factory=list)
    quick_masks: int = 0
    # Until then the engine's thread does other work, and may keep the GIL from the jobs.
    awaited_since: float = math.inf


class GrammarManager:
    def __init__(self, load_vocabulary: Callable[[], LLTokenizer | None]) -> None:
        self.vocabulary = cache(load_vocabulary)  # the first call holds the GIL for up to seconds
        self._groups: dict[str, _GrammarGroup] = {}
        self._running: set[Sequence] = set()
        self._states: dict[Sequence, _MaskState] = {}  # of those whose masks change
        self._quick_pool = ThreadPoolExecutor(4, "masks")
        self._slow_pool = ThreadPoolExecutor(8, "grammars")
        self._thread_local = threading.local()

    def find_unready(self, running: set[Sequence]) -> set[Sequence]:
        """Of the running sequences with a grammar, those that must skip the next step."""
        if running != self._running:
            self._regroup(running)
        jobs = {state.job for state in self._states.values()}
        if None not in jobs and not _unfinished(jobs):
            return set()
        self._start_new_sequences()
        busy = {None, *_unfinished(state.job for state in self._states.values())}
        return {sequence for sequence, state in self._states.items() if state.job in busy}

    def _start_new_sequences(self) -> None:
        unstarted: defaultdict[_GrammarGroup, list[Sequence]] = defaultdict(list)
        for sequence, state in self._states.items():
            if state.job is None:
                unstarted[state.group].append(sequence)
        for group, sequences in unstarted.items():
            group.starting = _unfinished(group.starting)
            idle = (_MAX_STARTING_JOBS if group.starts_quickly else 1) - len(group.starting)
            for first in range(0, min(len(sequences), idle * _MAX_STARTS), _MAX_STARTS):
                group.starting.append(self._start(group, sequences[first : first + _MAX_STARTS]))

    def wait_briefly(self) -> None:
        """Waits a moment for any job to end, so that an idle engine does not spin."""
        jobs = [state.job for state in self._states.values()]
        jobs += [job for group in self._groups.values() for job in group.starting]
        wait(_unfinished(jobs), _GRACE_SECONDS, FIRST_COMPLETED)

    def request_masks(
        self, rows: list[GuidedRow], table: HostArray | None, began: float
    ) -> CollectMasks:
        """Starts to compute a step's masks, each at its slot of `table` if there is one. `began` is
        when the step was launched. The result must be called before any other method is."""
        work: defaultdict[_GrammarGroup, list[_MaskState]] = defaultdict(list)
        for sequence, slot, drafts in rows:
            if (state := self._states.get(sequence)) and state.request_masks(sequence, drafts):
                state.slot = slot
                work[state.group].append(state)
        jobs = self._submit(work, table)

        def collect(is_busy: Callable[[], bool]) -> list[list[Mask]]:
            jobs.awaited_since = time.monotonic()
            while is_busy() and wait(jobs.all, _POLL_SECONDS).not_done:
                pass
            grace = max(_GRACE_SECONDS, _GRACE_SHARE * (time.monotonic() - began))
            wait(jobs.quick, grace + jobs.quick_masks * _MASK_SECONDS)
            return [self._ready_masks(sequence, drafts) for sequence, _, drafts in rows]

        return collect

    def _ready_masks(self, sequence: Sequence, drafts: list[int]) -> list[Mask]:
        if isinstance(mask := sequence.request.grammar, bytes):
            return [mask] * (1 + len(drafts))
        state = self._states[sequence]
        masks, sequence.grammar_failed = list(state.masks), state.has_failed
        return masks

    def _submit(
        self, work: dict[_GrammarGroup, list[_MaskState]], table: HostArray | None
    ) -> _StepJobs:
        """Returns once the largest quick job needs the GIL no more for its first masks, so that it
        runs beside whatever the caller does next."""
        jobs, largest = _StepJobs(), None
        for group, states in sorted(work.items(), key=lambda item: -len(item[1])):
            is_quick = not group.is_slow
            count = _count_masks(states)  # first, since the job uses up the drafts
            # A slow job would keep the table from later steps.
            task = _Task(group, states, table if is_quick else None)
            pool = self._quick_pool if is_quick else self._slow_pool
            job = pool.submit(self._compute_for_step, task, count, jobs)
            jobs.all.append(job)
            if is_quick:
                jobs.quick.append(job)
                jobs.quick_masks += count
                largest = largest or task.underway
            for state in states:
                state.job = job
        if largest:
            largest.wait(_GRACE_SECONDS)
        return jobs

    def _regroup(self, running: set[Sequence]) -> None:
        groups, states = self._groups, self._states
        self._running, self._groups, self._states = set(running), {}, {}
        for sequence in running:
            if not isinstance(grammar := sequence.request.grammar, str):
                continue
            group = self._groups.setdefault(grammar, groups.get(grammar) or _GrammarGroup())
            self._states[sequence] = states.get(sequence) or self._new_state(sequence, group)
        for grammar, group in groups.items():
            for job in () if grammar in self._groups else group.starting:
                job.cancel()

    def _new_state(self, sequence: Sequence, group: _GrammarGroup) -> _MaskState:
        vocabulary = self.vocabulary()
        assert vocabulary is not None, "the request was refused otherwise"
        return _MaskState(group, GrammarState(vocabulary, sequence.request))

    def _start(self, group: _GrammarGroup, sequences: list[Sequence]) -> Future[None]:
        states = [self._states[sequence] for sequence in sequences]
        for sequence, state in zip(sequences, states, strict=True):
            state.request_masks(sequence, [])
        job = self._slow_pool.submit(self._compute_first, _Task(group, states))
        for state in states:
            state.job = job
        return job

    def _compute_first(self, task: _Task) -> None:
        began, allowed = time.monotonic(), len(task.states) * _QUICK_START_SECONDS
        self._compute(task)
        task.group.starts_quickly = time.monotonic() - began < allowed

    def _compute_for_step(self, task: _Task, count: int, jobs: _StepJobs) -> None:
        began, allowed = time.monotonic(), _GRACE_SECONDS + count * _MASK_SECONDS
        self._compute(task)
        task.group.is_slow = time.monotonic() - max(began, jobs.awaited_since) > 2 * allowed

    def _compute(self, task: _Task) -> None:
        # Each thread has its own executor, or slow masks would block the others.
        if not hasattr(self._thread_local, "executor"):
            threads = min(len(os.sched_getaffinity(0)), _MAX_JOB_THREADS)
            self._thread_local.executor = LLExecutor(threads)
        executor, states = self._thread_local.executor, task.states
        outdated = [state for state in states if not state.masks]
        for state in outdated:
            state.grammar.accept_tokens(state.new_tokens)
        consume_tokens([state.grammar for state in outdated], executor)
        task.underway.set()
        masks = task.compute_next_masks(outdated, executor)
        for state, mask in zip(outdated, masks, strict=True):
            state.has_failed = state.grammar.matcher.is_error()
            state.masks.append(mask)

        active = drafting = [state for state in states if state.drafts and not state.has_failed]
        while active := [state for state in active if state.try_next_draft()]:
            masks = task.compute_next_masks(active, executor)
            for state, mask in zip(active, masks, strict=True):
                if state.grammar.matcher.is_error():
                    state.drafts = []
                else:
                    state.masks.append(mask)
        for state in drafting:
            state.grammar.rollback_drafts()


def _count_masks(states: list[_MaskState]) -> int:
    return sum(1 + len(state.drafts) for state in states)


def _unfinished(jobs: Iterable[Future[None] | None]) -> list[Future[None]]:
    found = []
    for job in filter(None, set(jobs)):
        if job.done():
            job.result()  # a bug of ours must not pass for a late mask
        else:
            found.append(job)
    return found
