"""Builds an engine from its spec: loads the model on each rank, and sizes the KV pool."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace

from tandem.core.errors import TandemError
from tandem.core.fingerprint import NUMERICS_VERSION, Fingerprint
from tandem.core.progress import Progress, ProgressBar
from tandem.core.step_budget import StepBudget
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.distributed.leader import Leader
from tandem.engine.distributed.leading_runner import LeadingRunner
from tandem.engine.distributed.local_followers import start_followers
from tandem.engine.distributed.rank_group import RankGroup, SingleRank
from tandem.engine.engine import Engine
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.grammar_manager import GrammarManager
from tandem.engine.host_tier_setup import allocate_host_pool, make_host_tier, wants_host_tier
from tandem.engine.kv_cache.cache_groups import CacheGroups
from tandem.engine.kv_cache.host_pool import HostPool
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.kv_cache.layer_placement import can_reshard
from tandem.engine.memory import Footprint, choose_num_blocks, weight_bytes
from tandem.engine.runner.batch_invariance import check_invariance
from tandem.engine.runner.encoder import Encoder
from tandem.engine.runner.input_batch import allocate_batch
from tandem.engine.runner.model_runner import ModelRunner
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.engine.spec_decode.assistant_proposer import AssistantProposer
from tandem.engine.spec_decode.draft_length import DraftLength
from tandem.engine.spec_decode.mtp_proposer import MtpProposer
from tandem.engine.spec_decode.proposer import NgramProposer, Proposer
from tandem.engine.step_profiler import profile_budget
from tandem.models.assistant import Assistant
from tandem.models.decoder import Decoder
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.loader.assistant_weights import AssistantWeights
from tandem.models.loader.config_compare import architecture_digest
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.mtp_weights import head_shapes
from tandem.models.loader.sharding import Shard, ShardedWeights, shard_architecture
from tandem.models.mtp import MtpHead
from tandem.models.vision.registry import load_tower
from tandem.ops.batch import BoundBatch
from tandem.ops.device import Device

logger = logging.getLogger(__name__)

ProgressCallback = Callable[[Progress], object]
LoadedRank = tuple[ModelRunner, KVPool, HostPool | None]


def load_engine(
    spec: EngineSpec,
    sharers: int = 1,
    leader: Leader | None = None,
    report: ProgressCallback | None = None,
) -> Engine:
    """`sharers` is the number of ranks, this one included, on the same GPU or cores. Without a
    `leader`, any other ranks of this engine become child processes. Without a `report`, the
    progress shows on stderr."""
    _ = spec.head  # so that a bad MTP head is refused before any rank starts
    with ProgressBar() as bar:
        leader, (runner, pool, host_pool) = _load_all_ranks(
            spec, sharers, leader, report or bar.show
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
        scheduler.step_budget = _step_budget(spec, runner, pool)
    if host_pool:
        budget = scheduler.step_budget or _step_budget(spec, runner, pool)
        tier = make_host_tier(scheduler.pool, host_pool, leader, budget, spec.limits)
        scheduler.kv_cache.host = tier
    return Engine(
        scheduler=scheduler,
        runner=runner,
        pool=pool,
        fingerprint=_fingerprint(spec, device),
        overlap=device.asynchronous,
        grammar_manager=GrammarManager(lambda: spec.renderer().vocabulary),
        ranks=spec.config.tensor_parallel_size,
        warning=_start_warning(spec, scheduler),
    )


def _start_warning(spec: EngineSpec, scheduler: Scheduler) -> str | None:
    warnings = [scheduler.step_budget.warning] if scheduler.step_budget else []
    if wants_host_tier(spec) and not scheduler.kv_cache.host:
        warnings.append(
            "an actor has no host tier, since too little of its host's memory is free or can be "
            "pinned; free some, or set --kv-offloading-size"
        )
    return "; and ".join(filter(None, warnings)) or None


def _step_budget(spec: EngineSpec, runner: ModelRunner, pool: KVPool) -> StepBudget:
    config = spec.config
    heads = spec.architecture.config.num_attention_heads // config.tensor_parallel_size
    with pool.device.exclusive():  # or the actors of one GPU would time each other's steps
        return profile_budget(runner, pool, spec.limits, heads, config)


def _load_all_ranks(
    spec: EngineSpec, sharers: int, leader: Leader | None, report: ProgressCallback
) -> tuple[Leader | None, LoadedRank]:
    """Returns rank 0, once every rank has loaded."""
    size = spec.config.tensor_parallel_size
    if size == 1:
        return None, load_rank(spec, sharers, SingleRank(), report=report)
    if leader is None:
        leader = start_followers(size, spec.device)
        sharers *= size if spec.device == "cpu" else 1

    def report_unless_lost(progress: Progress) -> None:
        leader.raise_if_lost()  # or the reason would wait until this rank has loaded
        report(progress)

    try:
        leader.send_load(spec, sharers)
        return leader, load_rank(spec, sharers, leader, report=report_unless_lost)
    except BaseException:
        leader.close()
        raise


def load_rank(
    spec: EngineSpec,
    sharers: int,
    ranks: RankGroup,
    ordinal: int = 0,
    report: ProgressCallback = id,
) -> LoadedRank:
    """Every rank of an engine runs this at once. `ordinal` picks among the visible GPUs."""
    config, size = spec.config, ranks.shard.size
    spec.fetch_and_build()  # before the GPU is locked
    threads = config.num_threads or _default_threads(sharers, size)
    device = spec.backend.open(threads, config.deterministic, ordinal)
    ranks.join(device)
    layout = spec.kv_layout(device.activations, size)

    with device.exclusive():  # or another actor's allocations would count as ours
        free_before, _ = device.memory()
        if device.gpu:
            footprint = Footprint(spec.architecture, config, size)
            footprint.require_room(device.gpu, free_before, sharers)
        runner = _load_runner(spec, device, ranks, report)
        ranks.barrier()  # a rank that fails to load must not leave the others in a collective

        # The KV pool gets the memory that the weights and the largest step leave.
        if device.asynchronous:  # the CPU's kernels take no memory of their own
            runner.warm_up(KVPool(device, layout, 1))
            if config.sizes_steps_by_time:
                runner.load_kernels(KVPool(device, layout, 1))
        blocks = choose_num_blocks(config, spec.limits, device, layout, free_before, sharers)
        pool = KVPool(device, layout, ranks.all_reduce_min(blocks), spec.limits.max_depth)
        _require_one_request(spec.limits, pool)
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


def _load_runner(
    spec: EngineSpec, device: Device, ranks: RankGroup, report: ProgressCallback
) -> ModelRunner:
    limits, whole, shard = spec.limits, spec.architecture, ranks.shard
    own = shard_architecture(whole, shard.size)
    bound = allocate_batch(device, limits)
    weights = ShardedWeights(spec.weights, shard, whole.weight_shapes(), own.weight_shapes())
    precision = whole.precision(spec.config.quantization)

    total = weight_bytes(whole, None, shard.size)
    with LoadQueue(device, lambda done: report(Progress(min(done, total), total))) as queue:
        loader = LayerLoader(device, weights, queue, precision, limits.max_tokens)
        model, proposer, encoder = build_model(spec, loader, bound, shard)
    report(Progress(total, total))
    if loader.dequantized and not shard.rank:
        logger.warning(
            "%d fused matrices are held in bfloat16, since their parts are stored in different "
            "formats or orders; the first is %s",
            len(loader.dequantized),
            loader.dequantized[0],
        )

    if device.asynchronous and spec.config.deterministic:
        check_invariance(loader, model.lm_head, limits)
    if isinstance(ranks, Leader):
        return LeadingRunner(ranks, device, model, bound, proposer, encoder)
    return ModelRunner(device, model, bound, proposer, encoder)


def build_model(
    spec: EngineSpec, loader: LayerLoader, bound: BoundBatch, shard: Shard
) -> tuple[Decoder, Proposer | None, Encoder | None]:
    """All of one rank's layers and buffers. `tandem plan` counts their memory."""
    limits, own = spec.limits, shard_architecture(spec.architecture, shard.size)
    model = Decoder(loader, own, limits.max_tokens, limits.max_rows * limits.width)
    return model, _load_proposer(spec, loader, model, bound, shard), _load_encoder(spec, loader)


def _load_proposer(
    spec: EngineSpec, loader: LayerLoader, model: Decoder, bound: BoundBatch, shard: Shard
) -> Proposer | None:
    if isinstance(head := spec.head, AssistantWeights):
        narrower = replace(head.spec, decoder=shard_architecture(head.spec.decoder, shard.size))
        shapes = head.spec.weight_shapes(), narrower.weight_shapes()
        weights = replace(head, spec=narrower, source=ShardedWeights(head.source, shard, *shapes))
        assistant = Assistant(loader, model, weights, spec.limits.max_rows)
        return AssistantProposer(loader.device, assistant, bound)
    if head:
        whole, own = spec.architecture, shard_architecture(spec.architecture, shard.size)
        source = ShardedWeights(head.source, shard, head_shapes(whole), head_shapes(own))
        layer = MtpHead(loader, model, replace(head, source=source))
        return MtpProposer(loader.device, layer, bound)
    if spec.config.speculative == "ngram":
        return NgramProposer(loader.device.kernels)
    return None


def _load_encoder(spec: EngineSpec, loader: LayerLoader) -> Encoder | None:
    """The vision tower is not sharded: each rank runs all of it."""
    architecture, limits = spec.architecture, spec.limits
    if not architecture.tower:
        return None
    tower = load_tower(loader, architecture.tower, limits.encoder.patches)
    return Encoder(loader.device, tower, limits, architecture.config.hidden_size)


def _draft_length(spec: EngineSpec, device: Device) -> DraftLength | None:
    if not (spec.config.speculative and spec.config.adaptive_speculation):
        return None
    cost = spec.head.draft_cost(spec.architecture) if spec.head else 0
    return DraftLength(spec.config.max_drafts, cost, device.ridge_tokens)


def _fingerprint(spec: EngineSpec, device: Device) -> Fingerprint:
    ranks = spec.config.tensor_parallel_size
    own_ranks = 1 if can_reshard(spec.architecture, ranks) else ranks
    layout = spec.kv_layout(device.activations, own_ranks)  # the whole model's, if it can be
    shape = f"{layout.layers}x{layout.heads}x{layout.head_dim}"
    if layout.state_blocks:  # it has room for a step's tokens
        shape += f", and states for {spec.limits.width - 1} drafts"
    stored = spec.architecture.quantization
    return Fingerprint(
        block_size=layout.block_size,
        mtp_head=spec.head.source.digest() if spec.head else "none",
        kv_dtype=layout.cache_dtype,
        kv_shape=shape if own_ranks == 1 else f"{shape}, on each of {ranks} ranks",
        model_config=architecture_digest(spec.architecture),
        weights=spec.weights.digest(),
        kernels=f"v{NUMERICS_VERSION}-{device.variant}",
        quantization=stored.name if stored else spec.config.quantization or "none",
    )
