"""The rules for when a waiting request may take a row and blocks."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from tandem.engine.kv_cache.kv_cache_manager import BlockDemand, KVCacheManager
from tandem.engine.sequence import Sequence


@dataclass
class Watermark:
    """How much of the pool is kept from new prompts, so that running requests can grow.

    It starts as a fixed share of the pool. Once the controller has set a headroom, it follows the
    requests: each keeps that many tokens free. Neither keeps more than they may still generate.
    """

    ratio: float  # the share of the pool that is open to new prompts
    headroom: int | None = None  # tokens a request

    def has_room(
        self,
        kv_cache: KVCacheManager,
        sequence: Sequence,
        demand: BlockDemand,
        admitted: Iterable[Sequence],
        rows: int,  # in use
    ) -> bool:
        """Whether the blocks are available, and leave enough free for requests to grow.

        It does not hold back a request that will not grow. Nor does it hold back one that has the
        engine to itself, which would otherwise never run.
        """
        pool, size = kv_cache.pool, kv_cache.limits.block_size
        if demand.taken > pool.available + kv_cache.saving:
            return False
        free = (pool.total - kv_cache.block_counts().used - demand.taken) * size
        groups, headroom = kv_cache.groups, self.headroom
        most = self.most_kept(pool.total * size, (rows + 1) * groups.columns)
        if not rows or sequence.prefill_only or most <= free:
            return True

        def kept(each: Sequence) -> int:
            left = each.request.max_length - len(each.tokens)
            more = left + size if headroom is None else min(left, headroom)
            return groups.growth(len(each.tokens), more)

        return sum(map(kept, chain(admitted, [sequence]))) <= free

    def most_kept(self, pool_tokens: int, rows: int) -> float:
        """In tokens. The exact figure takes a pass over the requests."""
        return (1 - self.ratio) * pool_tokens if self.headroom is None else self.headroom * rows
