"""Fills an admitted sequence's blocks from the other tiers, before it runs."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tandem.core.block_hashes import BlockKey
from tandem.core.kv_tier import KVTier
from tandem.core.stats import Counters, TierName
from tandem.engine.kv_cache.kv_cache_manager import KVCacheManager
from tandem.engine.sequence import Sequence, SequenceStatus


@dataclass(eq=False)
class _Load:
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

    def _advance(self, sequence: Sequence, tiers: list[KVTier] | None = None) -> None:
        """Asks the next of the `tiers` for more of its prefix. By default they are all."""
        kv_cache = self._kv_cache
        if tiers is None:
            tiers = [tier for tier in (kv_cache.host, sequence.peer) if tier]
        if self._joins_other_load(sequence):
            return
        if tiers and sequence.status is SequenceStatus.LOADING:
            search = kv_cache.search(sequence, sequence.published)
            tiers[0].find(search, partial(self._on_found, sequence, tiers))
        else:
            self._finished.append(sequence)

    def _joins_other_load(self, sequence: Sequence) -> bool:
        """After it has taken what the device has cached by now."""
        if sequence.status is not SequenceStatus.LOADING:
            return False
        self._count_hits(sequence, "device", self._kv_cache.add_hits(sequence))
        for load in self._loads:
            if self._kv_cache.is_missing(sequence, load.middle):
                self._join(sequence, load)
                return True
        return False

    def _on_found(self, sequence: Sequence, tiers: list[KVTier], end: int) -> None:
        if end > sequence.published and self._joins_other_load(sequence):  # a peer answers late
            return
        kv_cache, depth = self._kv_cache, sequence.published
        is_loading = sequence.status is SequenceStatus.LOADING
        if not (missing := kv_cache.missing_blocks(sequence, end) if is_loading else {}):
            self._advance(sequence, tiers[1:])
            return
        half, size = (depth + end - 1) // 2, kv_cache.limits.block_size
        load = _Load((sequence.block_hash(half, size), half + 1), end * size, [])
        self._loads.append(load)
        self._join(sequence, load)
        on_loaded = partial(self._on_loaded, load, tiers, list(missing))
        tiers[0].load(list(missing), list(missing.values()), on_loaded)

    def _join(self, sequence: Sequence, load: _Load) -> None:
        load.sequences.append(sequence)
        self.backlog[sequence] = sequence.priority, max(len(sequence.tokens) - load.end, 0)

    def _on_loaded(self, load: _Load, tiers: list[KVTier], hashes: list[bytes], count: int) -> None:
        """The blocks are cached even if the sequence has ended, for its client's next try."""
        self._loads.remove(load)
        loaded, *others = load.sequences
        tokens = self._kv_cache.add_hits(loaded, set(hashes[:count]))
        self._count_hits(loaded, tiers[0].name, tokens)
        if not tokens:
            self._advance(loaded, tiers[1:])
        elif self._kv_cache.groups.keep_all_tokens:
            self._advance(loaded)
        else:  # a further load would write over this window in its ring, and it might fail
            self._finished.append(loaded)
        for sequence in others:
            self._advance(sequence)

    def _count_hits(self, sequence: Sequence, tier: TierName, tokens: int) -> None:
        if not sequence.resumed:
            sequence.cached_tokens += tokens
            self._counters.add_hits(tier, tokens)
