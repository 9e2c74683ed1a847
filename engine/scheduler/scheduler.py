"""Decides what runs in each step and who holds which block. Plain logic: no tensors, no clock."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from operator import attrgetter

from tandem.core.block_counts import BlockCounts
from tandem.core.output_tokens import Tokens
from tandem.core.request import FinishReason, Request
from tandem.core.stats import Counters, DraftCounts
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.block_pool import BlockPool
from tandem.engine.kv_cache.free_list import FreeList, blocks_per_row
from tandem.engine.scheduler.admission import Watermark
from tandem.engine.scheduler.encoder_cache import EncoderCache
from tandem.engine.scheduler.output import ModelRunnerOutput, RowStart, RowStatus, SchedulerOutput
from tandem.engine.scheduler.step_options import take_logprobs, with_wishes
from tandem.engine.scheduler.waiting_queue import WaitingQueue
from tandem.engine.sequence import Sequence, SequenceStatus
from tandem.engine.spec_decode.draft_length import DraftLength

_FINISH_REASONS: dict[int, FinishReason] = {
    RowStatus.STOPPED: "stop",
    RowStatus.AT_LENGTH: "length",
}


class Scheduler:
    """A request goes through add, admit and start; then `plan` and `complete` go round.

    Up to two steps may be planned and not yet complete. Each pins its sequences, and a sequence
    that ends or is preempted keeps its row and blocks until nothing pins it.
    """

    def __init__(
        self,
        limits: BatchLimits,
        num_blocks: int,
        admission_ratio: float,
        draft_length: DraftLength | None = None,
    ) -> None:
        self.limits = limits
        self.watermark = Watermark(admission_ratio)
        self.pool = BlockPool(num_blocks)
        self.free_list = FreeList(self.pool)
        self.counters = Counters()
        self.encoder_cache = EncoderCache(limits.encoder, self.counters)
        self.drafts = DraftCounts(accepted_by_position=(0,) * (limits.width - 1))
        self._draft_length = draft_length  # without one, every step has the most drafts
        self.waiting = WaitingQueue()
        self.reserved: set[Sequence] = set()
        self.running: dict[Sequence, None] = {}  # in the order that they started
        self.solo: Sequence | None = None  # while there is one, nothing else runs
        self.guided: set[Sequence] = set()  # the running ones that have a grammar
        self.held: set[Sequence] = set()  # of those, the ones that sit out until a mask is ready
        self._ranked: set[Sequence] = set()  # the running ones that want more logprobs
        self._free_rows = list(reversed(range(limits.max_rows)))
        self._leaving: set[Sequence] = set()  # no longer running, but pinned
        self._in_flight: deque[tuple[SchedulerOutput, list[Sequence]]] = deque()
        self._starts: dict[Sequence, RowStart] = {}
        self._unplanned = 0  # summed over the running sequences
        self._any_paused = False

    @property
    def admitted(self) -> int:
        return self.limits.max_rows - len(self._free_rows)

    @property
    def queued_tokens(self) -> int:
        return self.waiting.tokens + self._unplanned

    @property
    def tokens_in_flight(self) -> int:
        return sum(count for plan, _ in list(self._in_flight) for _, count in plan.entries)

    def block_counts(self) -> BlockCounts:
        counts, lent = self.pool.counts(), len(self.free_list.blocks)
        return replace(counts, free=counts.free + lent, used=counts.used - lent)

    # A sequence's way in and out.

    def add(self, request: Request, prefill_only: bool = False, resumed: bool = False) -> Sequence:
        sequence = Sequence(request, list(request.tokens), prefill_only, resumed=resumed)
        self.waiting.add(sequence)
        return sequence

    def admit(self) -> Iterator[Sequence]:
        """Reserves a row and blocks for each waiting sequence in turn, while there is room.

        It stops at a step's worth of prompts, so that the later ones can find the blocks of the
        earlier ones in the cache.
        """
        kept = self._kept_tokens() if self.waiting and self._free_rows else 0
        while self.waiting and self._free_rows and not self._any_paused:
            sequence = next(iter(self.waiting))
            stuck = sum(held.unplanned for held in self.held)
            backlog = self._unplanned - stuck >= self.limits.token_budget
            kept += self.watermark.growth(sequence)
            if backlog or sequence.pins or not self._reserve(sequence, kept):
                return
            self.waiting.leave(sequence)
            yield sequence

    def admit_now(self, request: Request) -> Sequence | None:
        """Ahead of those that wait, or not at all."""
        sequence = Sequence(request, list(request.tokens), resumed=True)
        kept = self._kept_tokens() + self.watermark.growth(sequence)
        is_open = self._free_rows and not self._any_paused
        return sequence if is_open and self._reserve(sequence, kept) else None

    def grow(self, sequence: Sequence) -> bool:
        """Gives a reserved sequence the blocks for tokens that were added to it, if it can."""
        # One token fewer: the blocks are for a step from the last token, not for one after it.
        missing = max(self._blocks_to_run(sequence, -1) - len(sequence.blocks), 0)
        if missing > self.pool.available:
            return False
        sequence.blocks += self.pool.allocate(missing)
        return True

    def start(self, sequence: Sequence) -> None:
        """Lets a reserved sequence run, from its first token that is not computed."""
        assert sequence.status is SequenceStatus.RESERVED and sequence.row is not None
        uncomputed = len(sequence.tokens) - sequence.computed
        is_chunk = uncomputed > 1 or sequence.request.has_pictures_from(sequence.computed)
        sequence.unplanned = uncomputed if is_chunk or sequence.prefill_only else 0
        sequence.status = SequenceStatus.RUNNING
        self.reserved.remove(sequence)
        self._unplanned += sequence.unplanned
        self.running[sequence] = None
        if sequence.request.grammar:
            self.guided.add(sequence)
        if sequence.request.params.logprobs or sequence.scores_prompt:
            self._ranked.add(sequence)
        self._starts[sequence] = RowStart(
            sequence.row,
            sequence.request.without_pixels(),
            tuple(sequence.tokens),
            sequence.computed,
            tuple(sequence.blocks),
        )

    def suspend(self, sequence: Sequence) -> None:
        """Plans no more steps for a running sequence. It keeps its row and blocks."""
        self._stop(sequence, SequenceStatus.RESERVED)
        self.reserved.add(sequence)

    def end(self, sequence: Sequence) -> None:
        """In any phase."""
        self.waiting.leave(sequence)
        self._leave(sequence, SequenceStatus.DONE)

    def pin(self, sequence: Sequence) -> None:
        sequence.pins += 1

    def unpin(self, sequence: Sequence) -> None:
        sequence.pins -= 1
        if sequence in self._leaving:
            self._release(sequence)

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Offers the full blocks among its first so many tokens to later prompts."""
        size = self.limits.block_size
        while sequence.published < tokens // size:
            index = sequence.published
            sequence.published += 1
            self.pool.publish(sequence.blocks[index], sequence.block_hash(index, size), index + 1)

    def hash_ahead(self, sequence: Sequence) -> None:
        """Does some of `publish`'s work while there is time."""
        if full := len(sequence.tokens) // self.limits.block_size:
            sequence.block_hash(full - 1, self.limits.block_size)

    # Steps.

    def plan(self) -> SchedulerOutput | None:
        """The next step, or None if nothing can run now."""
        if self._is_starved():
            if len(self.running) == 1:
                return None  # the other blocks are reserved for hand-offs, which will end
            self._preempt(min(self.running, key=lambda s: (s is self.solo, s.computed)))
        limits, running = self.limits, [self.solo] if self.solo else self.running
        if self.held:
            running = [sequence for sequence in running if sequence not in self.held]
        sequences = [s for s in running if not s.unplanned and self._wants_token(s)]
        # A GPU's attention starts from the end, and so is not left with one long row to finish.
        sequences.sort(key=attrgetter("computed"))
        decodes = len(sequences)
        width = self._width(decodes)
        counts = [width] * decodes
        if self._unplanned:
            self._add_chunks(running, sequences, counts)
        if not sequences:
            return None

        growing = sum(not sequence.prefill_only for sequence in self.running)
        plan = SchedulerOutput(
            starts=tuple(self._starts.values()),
            clear_free_list=self.free_list.pop_reclaimed(),
            refill=self.free_list.top_up(growing * blocks_per_row(limits.width, limits.block_size)),
            entries=tuple(zip(map(_row, sequences), counts, strict=True)),
            decodes=decodes,
            sampled=len(sequences) - bool(sequences[-1].unplanned),
            width=width,
            sights=self.encoder_cache.end_step(),
        )
        if self.guided or self._ranked:
            plan = with_wishes(plan, sequences)
        self._starts.clear()
        for sequence in sequences:
            sequence.pins += 1
        self._in_flight.append((plan, sequences))
        return plan

    def _add_chunks(
        self, running: Iterable[Sequence], sequences: list[Sequence], counts: list[int]
    ) -> None:
        """Only the last may stop short: at the token budget, or before a picture with no room."""
        budget = self.limits.token_budget - sum(counts)
        for sequence in filter(attrgetter("unplanned"), running):
            start = len(sequence.tokens) - sequence.unplanned
            wanted = range(start, start + min(sequence.unplanned, budget))
            if count := self.encoder_cache.provide(sequence.request, wanted, len(sequences)):
                budget -= count
                sequence.unplanned -= count
                self._unplanned -= count
                sequences.append(sequence)
                counts.append(count)
            if sequence.unplanned:
                return

    def planned(self, entry: int) -> Sequence:
        """Of the latest plan."""
        return self._in_flight[-1][1][entry]

    def complete(self, output: ModelRunnerOutput) -> list[tuple[Sequence, Tokens]]:
        """Takes in the oldest step in flight, and returns the tokens that it made."""
        plan, sequences = self._in_flight[0]
        made = []
        take_logprobs(output, sequences)
        for index, sequence in enumerate(sequences):
            accepted, status, blocks_taken, _ = output.reports[index]
            if blocks_taken:
                sequence.blocks += self.free_list.take(blocks_taken)
            sequence.paused = status == RowStatus.PAUSED
            if index >= plan.decodes:
                self.counters.prefill_tokens += plan.entries[index][1]
            if sequence.status is SequenceStatus.DONE:
                pass
            elif accepted:
                sequence.tokens += output.tokens[index][:accepted]
                sequence.logprobs += output.logprobs[index][:accepted]
                made.append((sequence, sequence.latest(accepted, self._settle(sequence, status))))
            elif index >= plan.sampled:
                self._advance(sequence, sequence.computed + plan.entries[index][1])
            self.unpin(sequence)
        self._in_flight.popleft()
        if plan.decodes and self.limits.width > 1:
            self._count_drafts(output.reports[: plan.decodes], plan.width)
        self._any_paused = any(sequence.paused for sequence in self.running)
        self._reclaim_if_idle()
        return made

    def _settle(self, sequence: Sequence, status: int) -> FinishReason | None:
        self._advance(sequence, len(sequence.tokens) - 1)
        finish_reason = _FINISH_REASONS.get(status)
        if finish_reason or sequence.prefill_only:
            self.counters.finished += 1
            self.end(sequence)
        return "error" if finish_reason and sequence.grammar_failed else finish_reason

    def _advance(self, sequence: Sequence, computed: int) -> None:
        sequence.computed = computed
        if sequence.confirmed:
            self.publish(sequence, computed)

    def _width(self, decodes: int) -> int:
        if decodes and self._draft_length:
            return 1 + self._draft_length.choose(decodes)
        return self.limits.width if decodes else 1

    def _count_drafts(self, reports: list[list[int]], width: int) -> None:
        made, _, _, drafts = zip(*reports, strict=True)
        rows_by_tokens = [made.count(count + 1) for count in range(width)]
        self.drafts = self.drafts.after_step(drafts, rows_by_tokens)
        if self._draft_length:
            self._draft_length.observe(rows_by_tokens)

    @staticmethod
    def _wants_token(sequence: Sequence) -> bool:
        """False if the steps in flight are expected to finish it."""
        expected = len(sequence.tokens) + sequence.pins
        return not sequence.prefill_only and expected < sequence.request.max_length

    # Blocks.

    def _kept_tokens(self) -> float:
        pool_tokens = self.pool.total * self.limits.block_size
        return self.watermark.kept_tokens(pool_tokens, chain(self.running, self.reserved))

    def _blocks_to_run(self, sequence: Sequence, more: int = 0) -> int:
        """Enough for the step after the prompt as well, which then never starts paused."""
        positions = len(sequence.tokens) + more + self.limits.width
        return self.limits.blocks_for(min(positions, sequence.request.max_length - 1))

    def _reserve(self, sequence: Sequence, kept_tokens: float) -> bool:
        limits, length = self.limits, len(sequence.tokens)
        # A token must run to give logits, and a shared block must not be written.
        full_blocks = range(0 if sequence.scores_prompt else (length - 1) // limits.block_size)
        hits = self.pool.match(sequence.block_hash(i, limits.block_size) for i in full_blocks)
        fresh = self._blocks_to_run(sequence) - len(hits)
        taken = fresh + sum(self.pool.holders(block) == 0 for block in hits)
        over = self.block_counts().used + taken + kept_tokens / limits.block_size > self.pool.total
        if taken > self.pool.available or (over and self.admitted and not sequence.prefill_only):
            return False

        self.pool.hold(hits)
        sequence.blocks = hits + self.pool.allocate(fresh)
        sequence.computed, sequence.published = len(hits) * limits.block_size, len(hits)
        sequence.row = self._free_rows.pop()
        sequence.status = SequenceStatus.RESERVED
        self.reserved.add(sequence)
        if sequence.scores_prompt:
            sequence.prompt_scores.clear()  # those from before a preemption
        if not sequence.resumed:
            sequence.cached_tokens = sequence.computed
            self.counters.prefix_cache_queries += length
            self.counters.prefix_cache_hits += sequence.computed
        return True

    def _is_starved(self) -> bool:
        """Whether a row is paused, and no block is on its way to the device."""
        return (
            self._any_paused
            and self.pool.available == 0
            and not self._leaving
            and not any(plan.refill for plan, _ in self._in_flight)
        )

    def _preempt(self, sequence: Sequence) -> None:
        """The victim has the least work done, so the oldest request always finishes."""
        self.counters.preemptions += 1
        sequence.resumed = True
        self._leave(sequence, SequenceStatus.WAITING)
        self.waiting.add(sequence)

    def _stop(self, sequence: Sequence, status: SequenceStatus) -> None:
        sequence.status = status
        self.running.pop(sequence, None)
        self._starts.pop(sequence, None)
        for group in (self.guided, self.held, self._ranked):
            group.discard(sequence)
        self._unplanned -= sequence.unplanned
        sequence.unplanned = 0
        if sequence.paused:
            self._any_paused = any(other.paused for other in self.running)
        self._reclaim_if_idle()

    def _leave(self, sequence: Sequence, status: SequenceStatus) -> None:
        self._stop(sequence, status)
        self.reserved.discard(sequence)
        if sequence is self.solo:
            self.solo = None
        if sequence.row is not None:
            self._leaving.add(sequence)
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        if sequence.pins:
            return
        self._leaving.remove(sequence)
        self.pool.release(sequence.blocks)
        self._free_rows.append(_row(sequence))
        sequence.row, sequence.blocks, sequence.computed, sequence.paused = None, [], 0, False

    def _reclaim_if_idle(self) -> None:
        if not self.running and not self._in_flight:
            self.free_list.reclaim()


def _row(sequence: Sequence) -> int:
    assert sequence.row is not None
    return sequence.row
