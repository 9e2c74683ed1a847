"""The host's copy of the device's free list."""

from collections import deque

from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.block_pool import BlockPool


def blocks_per_row(limits: BatchLimits) -> int:
    """The most blocks that a row takes in two steps: the one in flight and the next."""
    return limits.blocks_for(2 * limits.width) * sum(limits.table_parts)


class FreeList:
    """Blocks lent to the device, so that rows can grow without waiting for the host.

    The device takes them in order, so a count tells the host which ones are gone.
    """

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self.blocks: deque[int] = deque()
        self._reclaimed = False

    def top_up(self, target: int) -> tuple[int, ...]:
        count = min(max(target - len(self.blocks), 0), self._pool.available)
        added = self._pool.allocate(count)
        self.blocks.extend(added)
        return tuple(added)

    def take(self, count: int) -> list[int]:
        return [self.blocks.popleft() for _ in range(count)]

    def reclaim(self) -> None:
        """Returns all its blocks to the pool. No step may be in flight."""
        self._reclaimed |= bool(self.blocks)
        self._pool.release(self.take(len(self.blocks)))

    def pop_reclaimed(self) -> bool:
        """Whether the device's list must be cleared, after a `reclaim`. It says so only once."""
        reclaimed, self._reclaimed = self._reclaimed, False
        return reclaimed
