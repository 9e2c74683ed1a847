"""Allocates each rank's host pool, and makes rank 0's `HostTier` of them."""

import logging
import socket

from tandem.engine.distributed.leader import Leader
from tandem.engine.distributed.leading_host_pool import LeadingHostPool
from tandem.engine.distributed.rank_group import RankGroup
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.host_tier_size import asked_bytes, default_bytes
from tandem.engine.kv_cache.host_pool import HostPool
from tandem.engine.kv_cache.host_tier import HostTier
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.ops.build import host_lock
from tandem.ops.device import NotEnoughMemory

logger = logging.getLogger(__name__)

# Of an idle link, that saves may need while prompts run. At about 0.8, prompts took 18% longer.
_MAX_LINK_SHARE = 0.5


def allocate_host_pool(spec: EngineSpec, pool: KVPool, ranks: RankGroup) -> HostPool | None:
    """Every rank calls it, and all get the same number of slots."""
    gib, block_bytes = spec.config.kv_offloading_size, pool.layout.block_bytes
    if not (gib or (gib is None and spec.host_ranks)):
        return None
    with host_lock(f"host-tier-{socket.gethostname()}"):  # or two would count the same free memory
        if gib:
            slots = asked_bytes(gib, ranks.shard.size, block_bytes) // block_bytes
            host_pool: HostPool | None = HostPool(pool, slots)
        else:
            host_pool = _allocate_default(pool, spec.host_ranks)
    slots = ranks.all_reduce_min(host_pool.num_slots if host_pool else 0)
    if not (host_pool and slots):
        return None
    host_pool.num_slots = slots
    return host_pool


def make_host_tier(
    spec: EngineSpec, scheduler: Scheduler, own: HostPool, leader: Leader | None
) -> HostTier | None:
    """Prompts wait for saves, so by default there is no tier behind a link that is too slow."""
    if spec.config.kv_offloading_size is None and (budget := scheduler.step_budget):
        saving, computing = own.time_save(), budget.prefill_seconds(0, spec.limits.block_size)
        if saving > _MAX_LINK_SHARE * computing:
            logger.warning(
                "no host tier by default: a block takes %.0f µs to save, and %.0f µs to compute",
                1e6 * saving,
                1e6 * computing,
            )
            return None
    return HostTier(scheduler.pool, LeadingHostPool(leader, own) if leader else own)


def _allocate_default(pool: KVPool, host_ranks: int) -> HostPool | None:
    """A tier that nobody asked for must not keep an actor from starting."""
    try:
        if slots := default_bytes(host_ranks) // pool.layout.block_bytes:
            return HostPool(pool, slots)
        logger.warning("no host tier by default: too little of the host's memory is free")
    except NotEnoughMemory as error:
        logger.warning("no host tier by default: %s", error)
    return None
