"""Takes sequences from waiting to done, and decides which of them run in each step."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import attrgetter

from tandem.core.block_counts import BlockCounts
from tandem.core.output_tokens import Tokens
from tandem.core.request import FinishReason, Request
from tandem.core.stats import Counters, DraftCounts, StepTotals
from tandem.core.step_budget import StepBudget
from tandem.core.step_costs import StepWork
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.kv_cache_manager import BlockDemand, KVCacheManager
from tandem.engine.kv_cache.prefix_loader import PrefixLoader
from tandem.engine.scheduler.adapter_slots import AdapterSlots
from tandem.engine.scheduler.admission import Watermark
from tandem.engine.scheduler.encoder_cache import EncoderCache
from tandem.engine.scheduler.output import ModelRunnerOutput, RowStart, RowStatus, SchedulerOutput
from tandem.engine.scheduler.preemption import choose_victim, is_out_of_blocks
from tandem.engine.scheduler.prompt_chunks import cut_chunks, size_by_time
from tandem.engine.scheduler.prompt_queue import PromptQueue
from tandem.engine.scheduler.step_options import (
    has_non_finite_prompt_logprobs,
    store_logprobs,
    with_adapters,
    with_step_options,
)
from tandem.engine.scheduler.waiting_queue import WaitingQueue
from tandem.engine.sequence import Sequence, SequenceStatus
from tandem.engine.spec_decode.draft_length import DraftLength
from tandem.engine.spec_decode.draft_tracker import DraftTracker
from tandem.ops.batch import PromptChunk

_FINISH_REASONS: dict[int, FinishReason] = {
    RowStatus.STOPPED: "stop",
    RowStatus.AT_LENGTH: "length",
    RowStatus.NON_FINITE: "non_finite",
}


class Scheduler:
    """A request goes through `add`, `admit` and `start`. Then `schedule` and `update_from_output`
    alternate until it ends.

    Up to two steps may be in flight. Each pins its sequences, and a sequence that ends or is
    preempted keeps its row and blocks until nothing pins it.
    """

    def __init__(
        self,
        limits: BatchLimits,
        num_blocks: int,
        admission_ratio: float,
        draft_length: DraftLength | None = None,
        enable_prefix_caching: bool = True,
    ) -> None:
        self.limits = limits
        self.step_budget: StepBudget | None = None  # without one, only tokens limit a step
        self.counters, self.step_totals = Counters(), StepTotals()
        self.on_preempt: Callable[[Sequence], None] = lambda _: None
        self.watermark = Watermark(admission_ratio)
        self.kv_cache = KVCacheManager(limits, num_blocks, enable_prefix_caching)
        self.pool = self.kv_cache.pool
        self._loader = PrefixLoader(self.kv_cache, self.counters)
        self.encoder_cache = EncoderCache(limits.encoder, self.counters)
        self._draft_tracker = DraftTracker(limits.width - 1, draft_length)

        # The sequences, by how far they have come.
        self.waiting = WaitingQueue(AdapterSlots(limits.adapter_slots, limits.max_rows))
        self.reserved: set[Sequence] = set()  # with those that are loading
        self.running: dict[Sequence, None] = {}  # in the order that they started
        self._prompts: PromptQueue[Sequence] = PromptQueue()  # running, with tokens to schedule
        self._leaving: set[Sequence] = set()  # no longer running, but pinned

        # The running sequences that need special treatment.
        self.solo: Sequence | None = None  # in quarantine: while there is one, nothing else runs
        self.guided: set[Sequence] = set()  # they have a grammar
        self.awaiting_masks: set[Sequence] = set()  # guided, and skipped until a mask is ready
        self._with_logprobs: set[Sequence] = set()  # they want top or prompt logprobs

        self._free_rows = list(reversed(range(limits.max_rows)))
        self._in_flight: deque[tuple[SchedulerOutput, list[Sequence]]] = deque()
        self._starts: dict[Sequence, RowStart] = {}  # for their first steps to write to the device
        self._any_paused = False
        self.last_work = self._last_decoding = StepWork()  # of the latest step, and of its rows
        self.peers_decode = False  # streams of other attention groups wait for each step too

    @property
    def admitted(self) -> int:
        return self.limits.max_rows - len(self._free_rows)

    @property
    def queued_tokens(self) -> int:
        loading = sum(tokens for _, tokens in self._loader.backlog.values())
        return self.waiting.tokens + loading + self._prompts.tokens

    @property
    def decoding(self) -> StepWork:
        return self._last_decoding if self.running else StepWork()

    @property
    def tokens_in_flight(self) -> int:
        return sum(count for step, _ in list(self._in_flight) for _, count in step.entries)

    @property
    def drafts(self) -> DraftCounts:
        return self._draft_tracker.counts

    def block_counts(self) -> BlockCounts:
        return self.kv_cache.block_counts()

    def reset_caches(self) -> None:
        self.kv_cache.reset_cache()
        self.encoder_cache.reset_cache()

    # 1. A sequence waits, gets a row and blocks, and starts.

    def add(self, request: Request, prefill_only: bool = False, resumed: bool = False) -> Sequence:
        sequence = Sequence(request, list(request.tokens), prefill_only, resumed=resumed)
        self.waiting.add(sequence)
        return sequence

    def admit(self) -> Iterator[Sequence]:
        """Reserves a row and blocks for each waiting sequence in turn, while there is room. Yields
        each once it has all of its prefix that any tier has, which may be in a later call."""
        if self.kv_cache.host:
            self.kv_cache.host.poll()
        yield from self._take_loaded()
        while self.waiting and self._free_rows and not self._any_paused:
            if (sequence := self._reserve_next()) is None:
                return
            self.waiting.admit(sequence)
            self.pin(sequence)
            self._loader.begin(sequence)
            yield from self._take_loaded()

    def admit_now(self, request: Request) -> Sequence | None:
        """Reserves ahead of the waiting sequences, or returns None if there is no room now."""
        sequence = Sequence(request, list(request.tokens), resumed=True)
        if not self._free_rows or self._any_paused:
            return None
        demand = self.kv_cache.find_demand(sequence)
        fits = self._has_room(sequence, demand) and self.waiting.slots.claim(sequence)
        if fits and self._reserve(sequence, demand, may_wait=False):
            return sequence
        self.waiting.release_slot(sequence)
        return None

    def _reserve_next(self) -> Sequence | None:
        """One that waits for a backlog or for saves may be passed, but not one that lacks room."""
        for sequence in self.waiting.candidates():
            demand = self.kv_cache.find_demand(sequence)
            if self._has_backlog_for(sequence, demand):
                continue
            if sequence.pins or not self._has_room(sequence, demand):
                return None
            if self._reserve(sequence, demand):
                return sequence
        return None

    def _take_loaded(self) -> Iterator[Sequence]:
        for sequence in self._loader.take_finished():
            self.unpin(sequence)
            if sequence.status is SequenceStatus.RESERVED:
                yield sequence

    def _has_backlog_for(self, sequence: Sequence, demand: BlockDemand) -> bool:
        """Whether the prompts that it may not pass fill the largest step already."""

        def is_behind(cached_blocks: int) -> bool:
            uncached = len(sequence.tokens) - cached_blocks * self.limits.block_size
            stalled, coming = self.awaiting_masks, self._loader.backlog.values()
            ahead = self._prompts.tokens_ahead(sequence.priority, uncached, stalled, coming)
            return ahead >= self.limits.token_budget

        # The host tier is asked only if it can change the answer.
        cached = demand.start.depth
        return is_behind(cached) and is_behind(self.kv_cache.depth_with_host(sequence, demand))

    def _has_room(self, sequence: Sequence, demand: BlockDemand) -> bool:
        admitted = chain(self.running, self.reserved)
        return self.watermark.has_room(self.kv_cache, sequence, demand, admitted, self.admitted)

    def _reserve(self, sequence: Sequence, demand: BlockDemand, may_wait: bool = True) -> bool:
        if not self.kv_cache.allocate(sequence, demand, may_wait):
            return False
        sequence.row = self._free_rows.pop()
        sequence.status = SequenceStatus.RESERVED
        self.reserved.add(sequence)
        if sequence.needs_prompt_logprobs:
            sequence.prompt_scores.clear()  # those from before a preemption
        if not sequence.resumed:
            sequence.cached_tokens = sequence.computed
            self.counters.prefix_cache_queries += len(sequence.tokens)
            self.counters.add_hits("device", sequence.computed)
        return True

    def start(self, sequence: Sequence) -> None:
        """Lets a reserved sequence run, from its first token that is not computed."""
        assert sequence.status is SequenceStatus.RESERVED and sequence.row is not None
        uncomputed = len(sequence.tokens) - sequence.computed
        is_chunk = uncomputed > 1 or sequence.request.has_pictures_from(sequence.computed)
        if is_chunk or sequence.prefill_only:
            self._prompts.add(sequence, uncomputed)
            self.step_totals.add_prompt(self.step_budget, sequence.computed, len(sequence.tokens))
        sequence.status = SequenceStatus.RUNNING
        self.reserved.remove(sequence)
        self.running[sequence] = None
        if sequence.request.grammar:
            self.guided.add(sequence)
        if sequence.request.params.logprobs or sequence.needs_prompt_logprobs:
            self._with_logprobs.add(sequence)
        slot = self.waiting.slots.slot_of(sequence)
        self._starts[sequence] = RowStart.of(sequence, self.limits.block_size, slot)

    # 2. A step is scheduled.

    def schedule(self) -> SchedulerOutput | None:
        """The next step: every decoding row, then prompt chunks. None if nothing can run now."""
        if self._any_paused and self._is_out_of_blocks():
            if (victim := choose_victim(self.running, self.solo)) is None:
                return None
            self._preempt(victim)
        runnable = [self.solo] if self.solo else self.running
        if self.awaiting_masks:
            runnable = [s for s in runnable if s not in self.awaiting_masks]

        sequences = [s for s in runnable if not s.unscheduled and _wants_token(s)]
        # A GPU's attention starts from the end, and so is not left with one long row to finish.
        sequences.sort(key=attrgetter("computed"))
        decodes = len(sequences)
        width = self._width(decodes)
        counts = [width] * decodes
        keys = sum(map(attrgetter("computed"), sequences))
        self.last_work = self._last_decoding = StepWork(decodes * width, decodes * width, keys)
        chunks = (
            self._add_prompt_chunks(runnable, sequences, counts) if self._prompts.tokens else ()
        )
        if not sequences:
            return None
        self.step_totals.add_rows(decodes, keys)

        step = SchedulerOutput(
            starts=self._take_starts(sequences) if self._starts else (),
            clear_free_list=self.kv_cache.free_list.pop_reclaimed(),
            refill=self.kv_cache.lend(sum(not s.prefill_only for s in self.running)),
            entries=tuple(zip(map(_row, sequences), counts, strict=True)),
            decodes=decodes,
            sampled=len(sequences) - bool(sequences[-1].unscheduled),
            width=width,
            encoder_inputs=self.encoder_cache.end_step(),
            chunks=chunks,
        )
        if self.guided or self._with_logprobs:
            step = with_step_options(step, sequences)
        if self.limits.adapter_slots:
            step = with_adapters(step, sequences, self.waiting.slots)
            self.counters.adapter_loads += len(step.adapter_loads)
        for sequence in sequences:
            sequence.pins += 1
        self._in_flight.append((step, sequences))
        return step

    def revise(self, step: SchedulerOutput) -> None:
        """The latest step runs in this form, which has the same rows and no more drafts."""
        self._in_flight[-1] = step, self.last_scheduled

    @property
    def last_scheduled(self) -> list[Sequence]:
        """The sequences of the latest step, by entry."""
        return self._in_flight[-1][1]

    def _take_starts(self, sequences: list[Sequence]) -> tuple[RowStart, ...]:
        """A start may copy blocks, so it goes with a step that pins its sequence."""
        return tuple(self._starts.pop(each) for each in sequences if each in self._starts)

    def _is_out_of_blocks(self) -> bool:
        steps = (step for step, _ in self._in_flight)
        return is_out_of_blocks(self.kv_cache, self._leaving, steps)

    def _preempt(self, sequence: Sequence) -> None:
        self.counters.preemptions += 1
        sequence.resumed = True
        self._leave(sequence, SequenceStatus.WAITING)
        self.waiting.add(sequence)
        self.on_preempt(sequence)

    def _width(self, decodes: int) -> int:
        """The tokens that each decoding row runs: its last one, and its drafts."""
        return 1 + self._draft_tracker.choose_length(decodes) if decodes else 1

    def _add_prompt_chunks(
        self, runnable: Iterable[Sequence], sequences: list[Sequence], counts: list[int]
    ) -> tuple[PromptChunk, ...]:
        """Time limits a step only while a stream waits for it, or may do so before it ends."""
        prompts = self._prompts.next_step(filter(attrgetter("unscheduled"), runnable))
        size, decoding = self.limits.token_budget, self._last_decoding
        is_awaited = decoding.tokens or self.peers_decode or self.reserved or self.awaiting_masks
        if self.step_budget and is_awaited:
            size = size_by_time(self.step_budget, decoding, prompts)
        room, entry, chunks = size - sum(counts), len(sequences), []
        for sequence, chunk in cut_chunks(prompts, room, self.encoder_cache, entry):
            self._prompts.advance(sequence, count := len(chunk))
            logits = count if sequence.needs_prompt_logprobs else not sequence.unscheduled
            self.last_work = self.last_work.with_chunk(chunk.start, count, logits)
            sequences.append(sequence)
            counts.append(count)
            chunks.append(PromptChunk(count, chunk.stop))
        return tuple(chunks)

    # 3. Its output comes back.

    def update_from_output(self, output: ModelRunnerOutput) -> list[tuple[Sequence, Tokens]]:
        """Takes in the oldest step in flight, and returns the tokens that it generated."""
        step, sequences = self._in_flight[0]
        generated = []
        store_logprobs(output, sequences)
        for index, sequence in enumerate(sequences):
            accepted, row_status, blocks_taken, _ = output.reports[index]
            if blocks_taken:
                sequence.blocks += self.kv_cache.free_list.take(blocks_taken)
            sequence.paused = row_status == RowStatus.PAUSED
            if index >= step.decodes:
                self.counters.prefill_tokens += step.entries[index][1]
            if sequence.status is SequenceStatus.DONE:
                pass
            elif accepted:
                sequence.tokens += output.tokens[index][:accepted]
                sequence.logprobs += output.logprobs[index][:accepted]
                self._set_computed(sequence, len(sequence.tokens) - 1)
                if index >= step.decodes and has_non_finite_prompt_logprobs(sequence):
                    sequence.prompt_scores.clear()
                    row_status = RowStatus.NON_FINITE
                finish_reason = self._end_if_finished(sequence, row_status)
                generated.append((sequence, sequence.latest(accepted, finish_reason)))
            elif index >= step.sampled:
                self._set_computed(sequence, sequence.computed + step.entries[index][1])
            self.unpin(sequence)
        self._in_flight.popleft()
        if step.decodes and self.limits.width > 1:
            self._draft_tracker.record_step(output.reports[: step.decodes], step.width)
        self._any_paused = any(sequence.paused for sequence in self.running)
        self._reclaim_if_idle()
        return generated

    def _set_computed(self, sequence: Sequence, computed: int) -> None:
        sequence.computed = computed
        if sequence.confirmed:
            self.kv_cache.publish(sequence, computed)

    def _end_if_finished(self, sequence: Sequence, row_status: int) -> FinishReason | None:
        finish_reason = _FINISH_REASONS.get(row_status)
        if finish_reason and sequence.grammar_failed and finish_reason != "non_finite":
            finish_reason = "error"
        if finish_reason == "non_finite":
            self.kv_cache.unpublish(sequence)  # if the cause was a fault, a retry gets past it
        if finish_reason or sequence.prefill_only:
            self.counters.finished += 1
            self.end(sequence)
        return finish_reason

    # 4. A sequence stops, and gives back its row and blocks.

    def suspend(self, sequence: Sequence) -> None:
        """Schedules no more steps for a running sequence. It keeps its row and blocks."""
        self._stop(sequence, SequenceStatus.RESERVED)
        self.reserved.add(sequence)

    def end(self, sequence: Sequence) -> None:
        """Finishes or aborts a sequence, whatever its status."""
        self.waiting.discard(sequence)
        self._leave(sequence, SequenceStatus.DONE)

    def _leave(self, sequence: Sequence, status: SequenceStatus) -> None:
        self._stop(sequence, status)
        self.reserved.discard(sequence)
        if sequence is self.solo:
            self.solo = None
        if sequence.row is not None:
            self._leaving.add(sequence)
            self._free_if_unpinned(sequence)
        else:
            self.waiting.release_slot(sequence)

    def _stop(self, sequence: Sequence, status: SequenceStatus) -> None:
        sequence.status = status
        self.running.pop(sequence, None)
        self._starts.pop(sequence, None)
        for group in (self.guided, self.awaiting_masks, self._with_logprobs):
            group.discard(sequence)
        self._prompts.advance(sequence, sequence.unscheduled)
        if sequence.paused:
            self._any_paused = any(other.paused for other in self.running)
        self._reclaim_if_idle()

    def _free_if_unpinned(self, sequence: Sequence) -> None:
        if sequence.pins:
            return
        self._leaving.remove(sequence)
        self.kv_cache.free(sequence)
        self._free_rows.append(_row(sequence))
        sequence.row, sequence.paused = None, False
        if sequence.status is SequenceStatus.DONE:
            self.waiting.release_slot(sequence)

    def _reclaim_if_idle(self) -> None:
        if not self.running and not self._in_flight:
            self.kv_cache.free_list.reclaim()

    # For hand-offs and migrations, which read and fill a sequence's blocks outside any step.

    def pin(self, sequence: Sequence) -> None:
        sequence.pins += 1

    def unpin(self, sequence: Sequence) -> None:
        sequence.pins -= 1
        if sequence in self._leaving:
            self._free_if_unpinned(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Gives a reserved sequence the blocks for tokens that were added to it, if it can."""
        return self.kv_cache.grow(sequence)

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Puts the full blocks among its first `tokens` tokens into the prefix cache."""
        self.kv_cache.publish(sequence, tokens)

    def hash_ahead(self, sequence: Sequence) -> None:
        """Computes the hashes that `publish` will need, while there is time."""
        full = len(sequence.tokens) // self.limits.block_size
        if full and self.kv_cache.enable_prefix_caching:
            sequence.block_hash(full - 1, self.limits.block_size)


def _wants_token(sequence: Sequence) -> bool:
    """False if the steps in flight are expected to finish it."""
    expected = len(sequence.tokens) + sequence.pins
    return not sequence.prefill_only and expected < sequence.request.max_length


def _row(sequence: Sequence) -> int:
    assert sequence.row is not None
    return sequence.row
