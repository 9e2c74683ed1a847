"""Fills an admitted sequence's blocks from the other tiers, before it runs."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tandem.core.block_hashes import BlockKey
from tandem.core.stats import Counters, TierName
from tandem.engine.kv_cache.kv_cache_manager import KVCacheManager
from tandem.engine.sequence import Sequence, SequenceStatus


@dataclass(eq=False)
class _Load:
    tier: TierName
    middle: BlockKey
    end: int  # in tokens
    sequences: list[Sequence]  # it fills the first one's blocks


class PrefixLoader:
    """It takes a sequence's prefix as far as the tiers have it, from the nearest one first.

    A sequence that lacks at least half of a load that is under way waits for that, and then finds
    its blocks on the device.
    """

    def __init__(self, kv_cache: KVCacheManager, counters: Counters) -> None:
        self._kv_cache = kv_cache
        self._counters = counters
        self._loads: list[_Load] = []
        self._finished: deque[Sequence] = deque()
        # For each that waits for a load: its priority, and the tokens that it will have to compute.
        self.backlog: dict[Sequence, tuple[int, int]] = {}

    def begin(self, sequence: Sequence) -> None:
        """The caller pins a reserved sequence until `take_finished` gives it back."""
        sequence.status = SequenceStatus.LOADING
        self._advance(sequence)

    def take_finished(self) -> Iterator[Sequence]:
        """No load writes to their blocks any more. Each is reserved again, unless it has ended."""
        while self._finished:
            sequence = self._finished.popleft()
            self.backlog.pop(sequence, None)
            if sequence.status is SequenceStatus.LOADING:
                sequence.status, sequence.peer = SequenceStatus.RESERVED, None
            yield sequence

    def _advance(self, sequence: Sequence) -> None:
        """Begins the sequence's next load, if there is one to make."""
        kv_cache = self._kv_cache
        if sequence.status is SequenceStatus.LOADING:
            self._count_hits(sequence, "device", kv_cache.add_hits(sequence))
            for load in self._loads:
                if kv_cache.is_missing(sequence, load.middle):
                    self._join(sequence, load)
                    return
            depth = sequence.published
            for tier in filter(None, (kv_cache.host, sequence.peer)):
                if hashes := tier.match(kv_cache.missing_hashes(sequence), depth):
                    half, end = (len(hashes) - 1) // 2, depth + len(hashes)
                    middle, size = (hashes[half], depth + half + 1), kv_cache.limits.block_size
                    self._loads.append(load := _Load(tier.name, middle, end * size, []))
                    self._join(sequence, load)
                    tier.load(hashes, sequence.blocks[depth:end], partial(self._on_loaded, load))
                    return
        self._finished.append(sequence)

    def _join(self, sequence: Sequence, load: _Load) -> None:
        load.sequences.append(sequence)
        self.backlog[sequence] = sequence.priority, max(len(sequence.tokens) - load.end, 0)

    def _on_loaded(self, load: _Load, count: int) -> None:
        """The blocks are cached even if the sequence has ended, for its client's next try."""
        self._loads.remove(load)
        loaded, tokens = load.sequences[0], count * self._kv_cache.limits.block_size
        loaded.computed += tokens
        self._kv_cache.publish(loaded, loaded.computed)
        self._count_hits(loaded, load.tier, tokens)
        for sequence in load.sequences:
            self._advance(sequence)

    def _count_hits(self, sequence: Sequence, tier: TierName, tokens: int) -> None:
        if not sequence.resumed:
            sequence.cached_tokens += tokens
            self._counters.add_hits(tier, tokens)
