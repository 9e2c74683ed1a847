"""Rank 0's host pool, which has the followers copy their shares of the same blocks."""

from concurrent.futures import Future

from tandem.engine.distributed.leader import Leader
from tandem.engine.kv_cache.host_pool import HostPool
from tandem.engine.kv_cache.host_tier import Direction


class LeadingHostPool:
    def __init__(self, leader: Leader, own: HostPool) -> None:
        self.num_slots, self.block_bytes = own.num_slots, own.block_bytes * leader.shard.size
        self._leader = leader
        self._own = own

    def copy(self, direction: Direction, blocks: list[int], slots: list[int]) -> Future[float]:
        """It ends when every rank's has."""
        theirs = self._leader.send_copy(direction, blocks, slots)
        own = self._own.copy(direction, blocks, slots)
        whole: Future[float] = Future()

        def finish(_: object) -> None:
            if error := own.exception():
                whole.set_exception(error)
            else:
                whole.set_result(max(own.result(), theirs.result()))

        theirs.add_done_callback(lambda _: own.add_done_callback(finish))
        return whole

    def wait_briefly(self, copies: list[Future[float]]) -> None:
        self._own.wait_briefly(copies)
        self._leader.raise_if_lost()
