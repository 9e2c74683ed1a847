"""The pinned memory behind one rank's host tier, and the threads that copy to and from it."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from tandem.engine.kv_cache.host_tier import Direction
from tandem.engine.kv_cache.kv_pool import KVPool

_RESTORE_THREADS = 4  # so that a short prefix need not wait for a long one
_WAIT_SECONDS = 0.002
_TIMED_BYTES = 64 << 20


class HostPool:
    """A slot is laid out as a pool of one block. On a GPU each thread has its own streams, and the
    copies run on its copy engines, so they take no multiprocessor from a step."""

    def __init__(self, pool: KVPool, num_slots: int) -> None:
        device = pool.device
        self.num_slots, self.block_bytes = num_slots, pool.layout.block_bytes
        self._pool = pool
        self._memory = device.allocate_pinned(num_slots * self.block_bytes)
        self._threads: dict[Direction, ThreadPoolExecutor] = {
            "save": ThreadPoolExecutor(1, "saves", device.bind_thread),
            "restore": ThreadPoolExecutor(_RESTORE_THREADS, "restores", device.bind_thread),
        }

    def copy(
        self,
        direction: Direction,
        blocks: list[int],
        slots: list[int],
        after: Callable[[], object] = bool,
    ) -> Future[float]:
        """The copy's thread first calls `after`, which may wait."""

        def run() -> float:
            after()
            return self._copy_now(direction, blocks, slots)

        return self._threads[direction].submit(run)

    def wait_briefly(self, copies: list[Future[float]]) -> None:
        wait(copies, _WAIT_SECONDS, FIRST_COMPLETED)

    def time_save(self) -> float:
        """Seconds a block. No slot may be in use."""
        count = min(max(_TIMED_BYTES // self.block_bytes, 1), self.num_slots, self._pool.num_blocks)
        ids = list(range(count))
        return min(self._copy_now("save", ids, ids) for _ in range(3)) / count

    def _copy_now(self, direction: Direction, blocks: list[int], slots: list[int]) -> float:
        began, pool = time.perf_counter(), self._pool
        host = pool.device.kernels.view_bytes(
            self._memory.address, (self.num_slots, self.block_bytes)
        )
        offset = 0
        for region in pool.regions:
            to_host = direction == "save"
            pool.device.kernels.copy_host_blocks(region, blocks, host, slots, offset, to_host)
            offset += pool.bytes_per_block(region)
        return time.perf_counter() - began
