"""The rules for when a waiting request may take a row and blocks."""

from collections.abc import Iterable
from dataclasses import dataclass

from tandem.engine.kv_cache.kv_cache_manager import BlockDemand, KVCacheManager
from tandem.engine.sequence import Sequence


@dataclass
class Watermark:
    """How much of the pool is kept from new prompts, so that running requests can grow.

    It starts as a fixed share of the pool. Once the controller has set a headroom, it follows the
    requests: each keeps that many tokens free, or fewer if it may not generate so many.
    """

    ratio: float  # the share of the pool that is open to new prompts
    headroom: int | None = None  # tokens a request

    def kept_tokens(self, pool_tokens: int, sequences: Iterable[Sequence]) -> float:
        if self.headroom is None:
            return (1 - self.ratio) * pool_tokens
        return sum(map(self.growth, sequences))

    def growth(self, sequence: Sequence) -> int:
        """The tokens that are kept free for one sequence, if there is a headroom."""
        return min(sequence.request.max_length - len(sequence.tokens), self.headroom or 0)


def has_room(
    kv_cache: KVCacheManager,
    sequence: Sequence,
    demand: BlockDemand,
    kept_tokens: float,
    is_alone: bool,
) -> bool:
    """Whether the blocks are available, and leave `kept_tokens` free for requests to grow.

    The watermark does not hold back a request that will not grow. Nor does it hold back one that
    has the engine to itself, which would otherwise never run.
    """
    pool = kv_cache.pool
    if demand.taken > pool.available:
        return False
    if is_alone or sequence.prefill_only:
        return True
    kept_blocks = kept_tokens / kv_cache.limits.block_size
    return kv_cache.block_counts().used + demand.taken + kept_blocks <= pool.total
