"""Builds an engine from its spec: loads the model on each rank, and sizes the KV pool."""

import os
from contextlib import nullcontext
from functools import partial

from tandem.core.errors import TandemError
from tandem.core.fingerprint import NUMERICS_VERSION, Fingerprint
from tandem.core.progress import Progress, ProgressBar
from tandem.core.step_budget import StepBudget
from tandem.engine.adapter_manager import AdapterManager
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.distributed.leader import Leader
from tandem.engine.distributed.local_followers import start_followers
from tandem.engine.distributed.messages import Failed
from tandem.engine.distributed.rank_group import RankGroup, SingleRank
from tandem.engine.distributed.rank_weights import RankWeights
from tandem.engine.distributed.weight_hashes import gather_weight_hashes
from tandem.engine.engine import Engine
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.expert_counter import ExpertCounter
from tandem.engine.grammar_manager import GrammarManager
from tandem.engine.host_tier_setup import allocate_host_pool, make_host_tier, wants_host_tier
from tandem.engine.kv_cache.cache_groups import CacheGroups
from tandem.engine.kv_cache.host_pool import HostPool
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.memory import Footprint, choose_num_blocks
from tandem.engine.model_setup import ProgressCallback, load_runner
from tandem.engine.runner.model_runner import ModelRunner
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.engine.spec_decode.draft_length import DraftLength
from tandem.engine.step_profiler import profile_budget
from tandem.engine.weight_updater import WeightUpdater
from tandem.models.loader.config_compare import architecture_digest
from tandem.ops.device import Device

_FIRST_STEPS_SECONDS = 600  # NCCL connects at its first collectives, and may hang there

LoadedRank = tuple[ModelRunner, KVPool, HostPool | None]


def load_engine(
    spec: EngineSpec,
    sharers: int = 1,
    leader: Leader | None = None,
    report: ProgressCallback | None = None,
    ordinal: int = 0,
) -> Engine:
    """`sharers` is the number of ranks, this one included, on the same GPU or cores. Without a
    `leader`, any other ranks of this engine become child processes. Without a `report`, the
    progress shows on stderr. `ordinal` picks among the visible GPUs."""
    _ = spec.head  # so that a bad MTP head is refused before any rank starts
    with ProgressBar() as bar:
        leader, (runner, pool, host_pool) = _load_all_ranks(
            spec, sharers, leader, report or bar.show, ordinal
        )
    device = pool.device
    draft_length = _draft_length(spec, device)
    scheduler = Scheduler(
        spec.limits,
        pool.num_blocks,
        spec.config.kv_cache_ratio,
        draft_length,
        enable_prefix_caching=spec.config.enable_prefix_caching,
    )
    if spec.config.sizes_steps_by_time:
        scheduler.step_budget = _step_budget(spec, runner, pool, leader)
    if host_pool:
        budget = scheduler.step_budget or _step_budget(spec, runner, pool, leader)
        tier = make_host_tier(scheduler.pool, host_pool, leader, budget, spec.limits)
        scheduler.kv_cache.host = tier
    if leader:
        leader.has_loaded = True
    weights = RankWeights(spec, leader or SingleRank(), runner.weights, pool)
    return Engine(
        scheduler=scheduler,
        runner=runner,
        pool=pool,
        fingerprint=_fingerprint(spec, device),
        overlap=device.asynchronous,
        grammar_manager=GrammarManager(lambda: spec.renderer().vocabulary),
        ranks=spec.config.tensor_parallel_size,
        warning=_start_warning(spec, scheduler),
        expert_counter=ExpertCounter(device, runner.model),
        peers=leader if spec.config.data_parallel_size > 1 else None,
        adapters=AdapterManager(device, runner, scheduler.waiting, leader),
        weights=WeightUpdater(device, weights, scheduler, leader),
    )


def _start_warning(spec: EngineSpec, scheduler: Scheduler) -> str | None:
    warnings = [scheduler.step_budget.warning] if scheduler.step_budget else []
    if wants_host_tier(spec) and not scheduler.kv_cache.host:
        warnings.append(
            "an actor has no host tier, since too little of its host's memory is free or can be "
            "pinned; free some, or set --kv-offloading-size"
        )
    return "; and ".join(filter(None, warnings)) or None


def _step_budget(
    spec: EngineSpec, runner: ModelRunner, pool: KVPool, leader: Leader | None
) -> StepBudget:
    config = spec.config
    heads = spec.architecture.config.num_attention_heads // config.tensor_parallel_size
    profile = partial(profile_budget, runner, pool, spec.limits, heads, config)
    if leader:
        with leader.deadline(_FIRST_STEPS_SECONDS, "timing the first steps"):
            return profile(lambda seconds: max(leader.exchange(seconds)))
    with pool.device.exclusive():  # or the actors of one GPU would time each other's steps
        return profile()


def _load_all_ranks(
    spec: EngineSpec, sharers: int, leader: Leader | None, report: ProgressCallback, ordinal: int
) -> tuple[Leader | None, LoadedRank]:
    """Returns this rank, once every rank of the actor has loaded."""
    parallel = spec.config.parallel
    if parallel.ranks == 1:
        return None, load_rank(spec, sharers, SingleRank(), ordinal, report)
    if leader is None:
        leader = start_followers(parallel, spec.device)
        sharers *= parallel.ranks if spec.device == "cpu" else 1

    def report_unless_lost(progress: Progress) -> None:
        leader.raise_if_lost()  # or the reason would wait until this rank has loaded
        report(progress)

    try:
        leader.send_load(spec, sharers)
        return leader, load_rank(spec, sharers, leader, ordinal, report_unless_lost)
    except BaseException as error:
        leader.close(Failed.of(error))
        raise


def load_rank(
    spec: EngineSpec,
    sharers: int,
    ranks: RankGroup,
    ordinal: int = 0,
    report: ProgressCallback = id,
) -> LoadedRank:
    """Every rank of an actor runs this at once."""
    config, size = spec.config, ranks.shard.size
    spec.fetch_and_build()  # before the GPU is locked
    threads = config.num_threads or _default_threads(sharers, min(ranks.parallel.ranks, sharers))
    device = spec.backend.open(threads, config.deterministic, ordinal)
    device.may_sleep = config.has_quick_sleep
    ranks.join(device)
    layout = spec.kv_layout(device.activations, size)

    # Or another actor's allocations would count as ours. One of several ranks has a GPU to itself.
    with device.exclusive() if ranks.parallel.ranks == 1 else nullcontext():
        free_before, _ = device.memory()
        if device.gpu:
            footprint = Footprint(spec.architecture, config, ranks.parallel)
            footprint.require_room(device.gpu, free_before, sharers)
        runner = load_runner(spec, device, ranks, report)
        ranks.barrier()  # a rank that fails to load must not leave the others in a collective
        gather_weight_hashes(spec, ranks)

        # The KV pool gets the memory that the weights and the largest step leave.
        if device.asynchronous:  # the CPU's kernels take no memory of their own
            with ranks.deadline(_FIRST_STEPS_SECONDS, "the first step"):
                runner.warm_up(KVPool(device, layout, 1))
                if config.sizes_steps_by_time:
                    runner.load_kernels(KVPool(device, layout, 1))
        blocks = choose_num_blocks(config, spec.limits, device, layout, free_before, sharers)
        pool = KVPool(device, layout, ranks.all_reduce_min(blocks), spec.limits.max_depth)
        _require_one_request(spec.limits, pool)
        with ranks.deadline(_FIRST_STEPS_SECONDS, "recording the graphs"):
            runner.record_graphs(pool)
    host_pool = allocate_host_pool(spec, pool, ranks)
    ranks.barrier()
    return runner, pool, host_pool


def _require_one_request(limits: BatchLimits, pool: KVPool) -> None:
    if pool.num_blocks < (least := CacheGroups(limits).most_taken(1)):
        raise TandemError(
            f"the KV pool has {pool.num_blocks:,} blocks, but this model's shortest request takes "
            f"{least:,}; raise --num-blocks or --gpu-memory-utilization"
        )


def _default_threads(sharers: int, ranks: int) -> int:
    """A fair share of the cores, but two at least, since one actor is often idle while another
    works. An actor's own ranks all work at once."""
    cores = len(os.sched_getaffinity(0))
    return min(max(cores // sharers, 2), max(cores // ranks, 1), 32)


def _draft_length(spec: EngineSpec, device: Device) -> DraftLength | None:
    if not (spec.config.speculative and spec.config.adaptive_speculation):
        return None
    cost = spec.head.draft_cost(spec.architecture) if spec.head else 0
    return DraftLength(spec.config.max_drafts, cost, device.ridge_tokens)


def _fingerprint(spec: EngineSpec, device: Device) -> Fingerprint:
    layout = spec.kv_layout(device.activations)  # the whole model's, so that sizes may differ
    shape = f"{layout.layers}x{layout.heads}x{layout.head_dim}"
    if layout.state_blocks:  # it has room for a step's tokens
        shape += f", and states for {spec.limits.width - 1} drafts"
    stored, digests = spec.architecture.quantization, spec.digests()
    return Fingerprint(
        block_size=layout.block_size,
        mtp_head=digests.mtp_head,
        kv_dtype=layout.cache_dtype,
        kv_shape=shape,
        model_config=architecture_digest(spec.architecture),
        weights=digests.weights,
        kernels=f"v{NUMERICS_VERSION}-{device.variant}",
        quantization=stored.name if stored else spec.config.quantization or "none",
    )
