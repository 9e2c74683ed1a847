"""Keeps offered blocks unchanged for a receiver, but not for ever."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tandem.engine.kv_cache.block_pool import BlockPool

LEASE_SECONDS = 30.0


@dataclass(frozen=True)
class Lease:
    request_id: str
    receiver: str
    blocks: tuple[int, ...]
    deadline: float
    on_end: Callable[[], object]


class Leases:
    """Only this side's clock counts. A receiver learns whether it was in time from `settle`."""

    def __init__(self, pool: BlockPool, clock: Callable[[], float]) -> None:
        self._pool = pool
        self._clock = clock
        self._ids = itertools.count()
        self.open: dict[int, Lease] = {}

    def grant(
        self, request_id: str, receiver: str, blocks: Sequence[int], on_end: Callable[[], object]
    ) -> int:
        """`on_end` is called once, however the lease ends."""
        self._pool.hold(blocks)
        lease, deadline = next(self._ids), self._clock() + LEASE_SECONDS
        self.open[lease] = Lease(request_id, receiver, tuple(blocks), deadline, on_end)
        return lease

    def settle(self, lease: int) -> bool:
        """Ends a lease, and says whether it held until now."""
        if lease not in self.open:
            return False
        ended = self.open.pop(lease)
        self._pool.release(ended.blocks)
        ended.on_end()
        return True

    def revoke(self, which: Callable[[Lease], bool]) -> None:
        for lease in [number for number, lease in self.open.items() if which(lease)]:
            self.settle(lease)

    def expire(self) -> None:
        now = self._clock()
        self.revoke(lambda lease: lease.deadline <= now)
