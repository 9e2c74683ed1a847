"""Fills an admitted sequence's blocks from the other tiers, before it runs."""

from collections import deque
from functools import partial

from tandem.core.kv_tier import KVTier
from tandem.core.stats import Counters, TierName
from tandem.engine.kv_cache.kv_cache_manager import KVCacheManager
from tandem.engine.sequence import Sequence, SequenceStatus


class PrefixLoader:
    """It takes a sequence's prefix as far as the tiers have it, from the nearest one first.

    Sequences that lack the same block share one load: all but the first wait for it, and then find
    its blocks on the device.
    """

    def __init__(self, kv_cache: KVCacheManager, counters: Counters) -> None:
        self._kv_cache = kv_cache
        self._counters = counters
        self._waiting: dict[bytes, list[Sequence]] = {}  # for each load, by its first hash
        self.finished: deque[Sequence] = deque()  # no load writes to their blocks any more

    def advance(self, sequence: Sequence) -> None:
        """Begins the sequence's next load. With none left, it goes to `finished`."""
        kv_cache = self._kv_cache
        if sequence.status is SequenceStatus.LOADING:
            self._count_hits(sequence, "device", kv_cache.add_hits(sequence))
            first, depth = next(kv_cache.missing_hashes(sequence), None), sequence.published
            if first in self._waiting:
                self._waiting[first].append(sequence)
                return
            for tier in filter(None, (kv_cache.host, sequence.peer)):
                if hashes := tier.match(kv_cache.missing_hashes(sequence), depth):
                    self._waiting[hashes[0]] = [sequence]
                    blocks = sequence.blocks[depth : depth + len(hashes)]
                    tier.load(hashes, blocks, partial(self._on_loaded, tier, hashes[0]))
                    return
        self.finished.append(sequence)

    def _on_loaded(self, tier: KVTier, first: bytes, count: int) -> None:
        """The blocks are cached even if the sequence has ended, for its client's next try."""
        sequences, size = self._waiting.pop(first), self._kv_cache.limits.block_size
        loaded = sequences[0]
        loaded.computed += count * size
        self._kv_cache.publish(loaded, loaded.computed)
        self._count_hits(loaded, tier.name, count * size)
        for sequence in sequences:
            self.advance(sequence)

    def _count_hits(self, sequence: Sequence, tier: TierName, tokens: int) -> None:
        if not sequence.resumed:
            sequence.cached_tokens += tokens
            self._counters.add_hits(tier, tokens)
