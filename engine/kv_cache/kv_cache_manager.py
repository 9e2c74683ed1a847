"""Gives blocks to sequences, from the prefix cache where it can, and caches those they fill."""

from collections.abc import Container, Iterable
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from tandem.core.block_counts import BlockCounts
from tandem.core.block_hashes import BlockKey
from tandem.core.prefix_hash_set import PrefixChanges, PrefixHashSet
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.block_pool import BlockPool
from tandem.engine.kv_cache.cache_group import Start
from tandem.engine.kv_cache.cache_groups import CacheGroups, Search
from tandem.engine.kv_cache.free_list import FreeList, blocks_per_row
from tandem.engine.kv_cache.host_tier import HostTier
from tandem.engine.sequence import NO_BLOCK, Sequence, StateBlocks


class BlockDemand(NamedTuple):
    """The blocks that a sequence needs to start. It is valid until the pool next changes."""

    start: Start
    hits: list[list[int]]  # by group, the blocks of its longest cached prefix
    new: int  # how many it needs after those
    taken: int  # how many of the pool's available blocks it takes: the new ones and unheld hits


class KVCacheManager:
    """It only keeps accounts. The scheduler decides who gets blocks, and `KVPool` has the bytes."""

    def __init__(
        self, limits: BatchLimits, num_blocks: int, enable_prefix_caching: bool = True
    ) -> None:
        self.limits = limits
        # If not, no block is published, so routers and peers find none here either.
        self.enable_prefix_caching = enable_prefix_caching
        self.pool = BlockPool(num_blocks)
        self.groups = CacheGroups(limits)
        self.free_list = FreeList(self.pool)
        self.host: HostTier | None = None
        self._prefix_hashes = PrefixHashSet()  # of both tiers

    @property
    def pools(self) -> list[BlockPool]:
        return [self.pool, self.host.slots] if self.host else [self.pool]

    @property
    def saving(self) -> int:
        """The blocks that will be available once their saves have ended."""
        return self.host.saving if self.host else 0

    def block_counts(self) -> BlockCounts:
        """Blocks on the device's free list count as free, and those that are being saved as cached,
        although the pool has lent both out."""
        counts, lent, saving = self.pool.counts(), len(self.free_list.blocks), self.saving
        free, cached = counts.free + lent, counts.cached + saving
        return BlockCounts(counts.total, free, cached, counts.total - free - cached)

    def search(self, sequence: Sequence, depth: int = 0) -> Search:
        """For more of its prefix than the `depth` that it has."""
        size = self.limits.block_size
        may_hit = self.enable_prefix_caching and not sequence.needs_prompt_logprobs
        most = self._last_depth(sequence) if may_hit else depth
        return Search(self.groups, partial(sequence.block_hashes, size=size), depth, most)

    def find_demand(self, sequence: Sequence) -> BlockDemand:
        search, pool = self.search(sequence), self.pool
        depth, shared = search.depths(pool.__contains__)
        last = self._last_depth(sequence) if self.enable_prefix_caching else 0
        start = Start(depth, shared, last, self._depth_to_run(sequence))
        hits = [pool.match(search.hashes(group, depth)) for group in self.groups]
        new = sum(group.count_new(start) for group in self.groups)
        return BlockDemand(start, hits, new, new + [*map(pool.holders, chain(*hits))].count(0))

    def depth_with_host(self, sequence: Sequence, demand: BlockDemand) -> int:
        """Of its longest prefix in both tiers."""
        depth = demand.start.depth
        return self.host.reach(self.search(sequence, depth)) if self.host else depth

    def allocate(self, sequence: Sequence, demand: BlockDemand, may_wait: bool = True) -> bool:
        """False if it should be called again, when the blocks that it would evict are saved."""
        start = demand.start
        self.pool.hold(hits := list(chain(*demand.hits)))
        can_take = demand.new <= self.pool.available
        host = self.host if may_wait and demand.new > self.pool.spare else None
        if host and len(sequence.tokens) >= host.min_waiting_length:
            search, depth = (
                self.search(sequence, start.depth),
                self.depth_with_host(sequence, demand),
            )
            to_restore = chain(*(search.hashes(group, depth) for group in self.groups))
            can_take = host.make_spare(demand.new, to_restore)
        if not can_take:
            self.pool.release(hits)
            return False
        sequence.blocks = [NO_BLOCK] * (start.end * self.groups.columns)
        for group, own_hits in zip(self.groups, demand.hits, strict=True):
            group.allocate(self.pool, sequence, start, own_hits)
        sequence.computed, sequence.published = start.depth * self.limits.block_size, start.depth
        return True

    def missing_blocks(self, sequence: Sequence, depth: int) -> dict[bytes, int]:
        """What a tier must fill for an allocated sequence to go on from `depth`, by hash."""
        search, missing = self.search(sequence, sequence.published), dict[bytes, int]()
        for group in self.groups:
            indices = range(max(group.first_needed(depth), sequence.published), depth)
            blocks = chain.from_iterable(group.blocks_at(sequence, index) for index in indices)
            pairs = zip(search.hashes(group, depth), blocks, strict=True)
            missing |= {digest: block for digest, block in pairs if digest not in self.pool}
        return missing

    def is_missing(self, sequence: Sequence, key: BlockKey) -> bool:
        """Whether a cache could still give that block to an allocated sequence."""
        (digest, depth), search = key, self.search(sequence, sequence.published)
        is_ahead = search.depth < depth <= search.most
        return is_ahead and digest == sequence.block_hash(depth - 1, self.limits.block_size)

    def add_hits(self, sequence: Sequence, filled: Container[bytes] = ()) -> int:
        """Takes an allocated sequence as far as the device's cache and its `filled` blocks now
        allow. Returns the tokens that it has gained."""
        before, pool = sequence.published, self.pool
        depth = self.search(sequence, before).deepest(lambda h: h in pool or h in filled)
        if depth > before:
            for group in self.groups:
                group.skip_to(pool, sequence, depth)
            sequence.computed = depth * self.limits.block_size
            self.publish(sequence, sequence.computed)
        return (depth - before) * self.limits.block_size

    def allocate_for_cache(self, wanted: int, keep: Iterable[bytes] = ()) -> list[int] | None:
        """Blocks to fill for no request of this engine: at most half of those that are not in use.
        None means that it should be called again, as for `allocate`. The host tier keeps `keep`."""
        if not self.enable_prefix_caching:
            return []
        count = min(wanted, (self.pool.available + self.saving) // 2)
        if count > self.pool.available or (self.host and not self.host.make_spare(count, keep)):
            return None
        return self.pool.allocate(count)

    def grow(self, sequence: Sequence) -> bool:
        """Adds blocks for tokens that came after `allocate`. False if too few are available."""
        # One token fewer: the blocks are for a step from the last token, not for one after it.
        missing = max(
            self._depth_to_run(sequence, -1) * self.groups.columns - len(sequence.blocks), 0
        )
        if missing > self.pool.available:
            return False
        sequence.blocks += self.pool.allocate(missing)
        return True

    def lend(self, rows: int) -> tuple[int, ...]:
        """Tops up the device's free list for so many growing rows. Returns the added blocks."""
        lent = len(self.free_list.blocks)
        wanted = rows * blocks_per_row(self.limits) - lent
        # Where short prompts leave no spare block, rows would never get one by waiting.
        if self.host and not self.host.min_waiting_length and not self.host.make_spare(wanted):
            wanted = self.pool.spare
        return self.free_list.top_up(lent + wanted)

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Puts the full blocks among its first `tokens` tokens into the prefix cache, and releases
        those that have left a window."""
        depth = tokens // self.limits.block_size
        # Windows and states come with a transfer's last offer, and nothing is of use before.
        if depth > sequence.published and (sequence.confirmed or self.groups.keep_all_tokens):
            for group in self.groups:
                group.advance(self.pool, sequence, depth, self.enable_prefix_caching)
            sequence.published = depth

    def unpublish(self, sequence: Sequence) -> None:
        """Takes its blocks out of the prefix cache. Others that hold them keep them."""
        for group in self.groups:
            digests = sequence.hashes[group.stride - 1 :: group.stride]
            for pool in self.pools:
                pool.forget(group.hashes(digests))

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.held_blocks)
        sequence.blocks, sequence.reused, sequence.state = [], set(), StateBlocks()
        sequence.computed = 0

    # Hand-offs and migrations. Each tuple has an item for each group.

    def expect(self, sequence: Sequence) -> tuple[int, ...]:
        """A peer will compute an allocated sequence. Returns what the peer's `send` must know."""
        return tuple(group.expect(self.pool, sequence) for group in self.groups)

    def send(
        self, sequence: Sequence, wanted: tuple[int, ...], new: range, is_last: bool
    ) -> tuple[tuple[range, ...], list[int]]:
        """The spans and the blocks of the offer that brings the `new` indices."""
        pairs = zip(self.groups, wanted, strict=True)
        parts = [group.send(self.pool, sequence, own, new, is_last) for group, own in pairs]
        return tuple(span for span, _ in parts), [block for _, part in parts for block in part]

    def receive(self, sequence: Sequence, spans: tuple[range, ...]) -> list[int]:
        """The blocks to fill from such an offer."""
        pairs = zip(self.groups, spans, strict=True)
        return [b for group, span in pairs for b in group.receive(self.pool, sequence, span)]

    def reset_cache(self) -> None:
        for pool in self.pools:
            pool.reset_cache()

    def keys_by_recency(self, count: int) -> list[BlockKey]:
        """Of the latest used cached blocks, in both tiers."""
        keys = chain.from_iterable(pool.keys_by_recency() for pool in self.pools)
        return list(dict.fromkeys(islice(keys, count)))

    def take_prefix_changes(self) -> PrefixChanges:
        """To routers both tiers are one cache, since a restore costs little beside a prefill."""
        sets, known = [pool.prefix_hashes for pool in self.pools], self._prefix_hashes
        for digest in chain.from_iterable(each.take_changes() for each in sets):
            is_cached = any(digest in each.hashes for each in sets)
            (known.add if is_cached else known.discard)(digest)
        return known.take_changes()

    def _last_depth(self, sequence: Sequence) -> int:
        """A token must run to give logits, and a shared block must not be written."""
        return (len(sequence.tokens) - 1) // self.limits.block_size

    def _depth_to_run(self, sequence: Sequence, extra_tokens: int = 0) -> int:
        """Enough for the step after the prompt as well, which then never starts paused."""
        positions = len(sequence.tokens) + extra_tokens + self.limits.width
        return self.limits.blocks_for(min(positions, sequence.request.max_length - 1))
