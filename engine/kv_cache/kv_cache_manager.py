"""Gives blocks to sequences, from the prefix cache where it can, and caches those they fill."""

from dataclasses import replace
from typing import NamedTuple

from tandem.core.block_counts import BlockCounts
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.block_pool import BlockPool
from tandem.engine.kv_cache.free_list import FreeList, blocks_per_row
from tandem.engine.sequence import Sequence


class BlockDemand(NamedTuple):
    """The blocks that a sequence needs to start. It is valid until the pool next changes."""

    hits: list[int]  # the blocks of its longest cached prefix
    new: int  # how many it needs after those
    taken: int  # how many of the pool's available blocks it takes: the new ones and unheld hits


class KVCacheManager:
    """It only keeps accounts. The scheduler decides who gets blocks, and `KVPool` has the bytes."""

    def __init__(self, limits: BatchLimits, num_blocks: int) -> None:
        self.limits = limits
        self.pool = BlockPool(num_blocks)
        self.free_list = FreeList(self.pool)

    def block_counts(self) -> BlockCounts:
        """Blocks on the device's free list count as free, although the pool has lent them out."""
        counts, lent = self.pool.counts(), len(self.free_list.blocks)
        return replace(counts, free=counts.free + lent, used=counts.used - lent)

    def find_demand(self, sequence: Sequence) -> BlockDemand:
        size = self.limits.block_size
        # A token must run to give logits, and a shared block must not be written.
        full_blocks = 0 if sequence.needs_prompt_logprobs else (len(sequence.tokens) - 1) // size
        hits = self.pool.match(sequence.block_hash(index, size) for index in range(full_blocks))
        new = self._blocks_to_run(sequence) - len(hits)
        return BlockDemand(hits, new, new + sum(self.pool.holders(block) == 0 for block in hits))

    def allocate(self, sequence: Sequence, demand: BlockDemand) -> None:
        hits = demand.hits
        self.pool.hold(hits)
        sequence.blocks = hits + self.pool.allocate(demand.new)
        sequence.computed, sequence.published = len(hits) * self.limits.block_size, len(hits)

    def grow(self, sequence: Sequence) -> bool:
        """Adds blocks for tokens that came after `allocate`. False if too few are available."""
        # One token fewer: the blocks are for a step from the last token, not for one after it.
        missing = max(self._blocks_to_run(sequence, -1) - len(sequence.blocks), 0)
        if missing > self.pool.available:
            return False
        sequence.blocks += self.pool.allocate(missing)
        return True

    def lend(self, rows: int) -> tuple[int, ...]:
        """Tops up the device's free list for so many growing rows. Returns the added blocks."""
        return self.free_list.top_up(
            rows * blocks_per_row(self.limits.width, self.limits.block_size)
        )

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Puts the full blocks among its first `tokens` tokens into the prefix cache."""
        size = self.limits.block_size
        while sequence.published < tokens // size:
            index = sequence.published
            sequence.published += 1
            self.pool.publish(sequence.blocks[index], sequence.block_hash(index, size), index + 1)

    def unpublish(self, sequence: Sequence) -> None:
        """Takes its blocks out of the prefix cache. Others that hold them keep them."""
        for block in sequence.blocks:
            self.pool.unpublish(block)

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def _blocks_to_run(self, sequence: Sequence, extra_tokens: int = 0) -> int:
        """Enough for the step after the prompt as well, which then never starts paused."""
        positions = len(sequence.tokens) + extra_tokens + self.limits.width
        return self.limits.blocks_for(min(positions, sequence.request.max_length - 1))
