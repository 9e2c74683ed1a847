"""The blocks of recurrent layers: a running state for each sequence, and snapshots to cache.

A prompt leaves a snapshot near its end, for a chat's next turn, and one where it parts from an
earlier prompt, such as after a system prompt.
"""

from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.block_pool import BlockPool
from tandem.engine.kv_cache.cache_group import CacheGroup, Start
from tandem.engine.sequence import Sequence, SequenceStatus, StateBlocks
from tandem.ops.batch import SNAPSHOT_INTERVAL, SNAPSHOTS


class StateGroup(CacheGroup):
    """The snapshot at a depth counts as the blocks of the index before it."""

    def __init__(self, number: int, limits: BatchLimits) -> None:
        super().__init__(number, limits.state_blocks, 1, limits.block_size)
        self.stride = limits.blocks_for(SNAPSHOT_INTERVAL)

    def count_new(self, start: Start) -> int:
        return self.width * (1 + len(self._snapshot_depths(start)))

    def most_taken(self, depth: int) -> int:
        return self.width * (1 + min(depth // self.stride, 1 + SNAPSHOTS))  # one is the hit

    def held(self, depth: int) -> int:
        return self.width

    def allocate(self, pool: BlockPool, sequence: Sequence, start: Start, hits: list[int]) -> None:
        snapshots = {depth: pool.allocate(self.width) for depth in self._snapshot_depths(start)}
        sequence.state = StateBlocks(pool.allocate(self.width), hits, snapshots)

    def advance(self, pool: BlockPool, sequence: Sequence, depth: int, may_publish: bool) -> None:
        state = sequence.state
        if sequence.status is SequenceStatus.RUNNING:  # so a step has copied it
            self._set_source(pool, state, [])
        for taken in [each for each in state.snapshots if each <= depth]:
            self._publish(pool, sequence, taken - 1, state.snapshots[taken])
            pool.release(state.snapshots.pop(taken))

    def blocks_at(self, sequence: Sequence, index: int) -> list[int]:
        """Those of its last snapshot, which nothing has been written to yet."""
        return sequence.state.snapshots[max(sequence.state.snapshots)]

    def skip_to(self, pool: BlockPool, sequence: Sequence, depth: int) -> None:
        """The device may have had some of the snapshot's blocks, and a tier the others."""
        state, hashes = sequence.state, self._hashes_at(sequence, depth)
        was_loaded = len(pool.find(hashes)) < self.width
        if was_loaded:
            self._publish(pool, sequence, depth - 1, self.blocks_at(sequence, depth - 1))
        self._set_source(pool, state, pool.find(hashes))
        if was_loaded:
            pool.release(state.snapshots.pop(last := max(state.snapshots)))
            if last > depth and pool.available >= self.width:
                state.snapshots[last] = pool.allocate(self.width)
        self._drop_snapshots(pool, state, depth)

    def expect(self, pool: BlockPool, sequence: Sequence) -> int:
        """The depth of the snapshot that it has room for, or 0."""
        depth = max(sequence.state.snapshots, default=0)
        self._set_source(pool, sequence.state, [])
        self._drop_snapshots(pool, sequence.state, depth - 1)
        return depth

    def send(
        self, pool: BlockPool, sequence: Sequence, wanted: int, new: range, is_last: bool
    ) -> tuple[range, list[int]]:
        """The span counts states: the running one, and then the snapshot, if it is cached."""
        if not is_last:
            return range(0), []
        snapshot = pool.match(self._hashes_at(sequence, wanted)) if wanted else []
        if len(snapshot) == self.width:
            return range(2), sequence.state.running + snapshot
        return range(1), list(sequence.state.running)

    def receive(self, pool: BlockPool, sequence: Sequence, span: range) -> list[int]:
        state = sequence.state
        if len(span) == 1:
            self._drop_snapshots(pool, state, max(state.snapshots, default=0))
        return [b for blocks in (state.running, *state.snapshots.values()) for b in blocks if span]

    def _hashes_at(self, sequence: Sequence, depth: int) -> list[bytes]:
        return list(self.hashes([sequence.block_hash(depth - 1, self.block_size)]))

    def _snapshot_depths(self, start: Start) -> list[int]:
        depths = {depth - depth % self.stride for depth in (start.shared, start.last)}
        return sorted(depth for depth in depths if depth > start.depth)

    def _set_source(self, pool: BlockPool, state: StateBlocks, blocks: list[int]) -> None:
        pool.hold(blocks)
        pool.release(state.source)
        state.source = blocks

    def _drop_snapshots(self, pool: BlockPool, state: StateBlocks, up_to: int) -> None:
        for depth in [each for each in state.snapshots if each <= up_to]:
            pool.release(state.snapshots.pop(depth))
