"""From a config to an engine.

`resolve_spec` needs only the model's small files. `prepare_spec` also finds every other fault that it can
without a tensor library, so that a command line fails before any cluster starts. `load_engine` then
runs wherever the model is to live.
"""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace

from tandem.core.fingerprint import Fingerprint
from tandem.core.progress import Progress, ProgressBar
from tandem.engine.distributed.leader import Alone, Leader, LeadingRunner, Ranks
from tandem.engine.distributed.local_followers import start_followers
from tandem.engine.engine import Engine
from tandem.engine.grammar_manager import GrammarManager
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.memory import Footprint, pool_blocks, weight_bytes
from tandem.engine.runner.batch_invariance import check_invariance
from tandem.engine.runner.encoder import Encoder
from tandem.engine.runner.input_batch import allocate_batch
from tandem.engine.runner.model_runner import ModelRunner
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.engine.spec import EngineSpec
from tandem.engine.spec_decode.draft_length import DraftLength
from tandem.engine.spec_decode.mtp_proposer import MtpProposer
from tandem.engine.spec_decode.proposer import NgramProposer, Proposer
from tandem.models.decoder import Decoder
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import Precision
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.mtp_weights import head_shapes
from tandem.models.loader.sharding import ShardedWeights, shard_architecture
from tandem.models.mtp import MtpHead
from tandem.ops.device import Device

Report = Callable[[Progress], object]


def load_engine(
    spec: EngineSpec,
    sharers: int = 1,
    leader: Leader | None = None,
    report: Report | None = None,
) -> Engine:
    """`sharers` is the number of ranks, this one included, on the same card or cores. Without a
    `leader`, any other ranks of this engine become child processes. Without a `report`, the
    progress shows on stderr."""
    config, limits, head = spec.config, spec.limits, spec.head
    with ProgressBar() as bar:
        if config.tensor_parallel_size == 1:
            runner, pool = load_rank(spec, sharers, Alone(), report=report or bar.show)
        else:
            runner, pool = _load_with_followers(spec, sharers, leader, report or bar.show)
    device = pool.device
    layout = spec.kv_layout(device.activations)  # the whole model's, whatever the ranks
    fingerprint = Fingerprint(
        block_size=layout.block_size,
        mtp_head=head.source.digest() if head else "none",
        kv_dtype=layout.cache_dtype,
        kv_shape=f"{layout.layers}x{layout.heads}x{layout.head_dim}",
        model_config=hashlib.sha256(repr(spec.architecture).encode()).hexdigest()[:16],
        weights=spec.weights.digest(),
        kernels=device.build_key,
        quantization=config.quantization or "none",
    )
    draft_length = None
    if config.speculative and config.adaptive_speculation:
        cost = head.draft_cost(spec.architecture) if head else 0
        draft_length = DraftLength(config.max_drafts, cost, device.ridge_tokens)
    scheduler = Scheduler(limits, pool.num_blocks, config.kv_cache_ratio, draft_length)
    grammar_manager = GrammarManager(lambda: spec.renderer().vocabulary)
    ranks = config.tensor_parallel_size
    return Engine(scheduler, runner, pool, fingerprint, device.asynchronous, grammar_manager, ranks)


def load_rank(
    spec: EngineSpec, sharers: int, ranks: Ranks, ordinal: int = 0, report: Report = id
) -> tuple[ModelRunner, KVPool]:
    """On a GPU, `ordinal` picks among the visible cards."""
    config, limits, size = spec.config, spec.limits, ranks.shard.size
    spec.fetch_and_build()  # before the card is locked
    threads = config.num_threads or _default_threads(sharers, size)
    device = spec.backend.open(threads, config.deterministic, ordinal)
    ranks.join(device)
    layout = spec.kv_layout(device.activations, size)
    with device.exclusive():
        free_before, _ = device.memory()
        if device.gpu:
            footprint = Footprint(spec.architecture, config, size)
            footprint.require_room(device.gpu, free_before, sharers)
        runner = _load_runner(spec, device, ranks, report)
        ranks.least(0)  # a rank that fails to load must not leave the others in a collective
        if device.asynchronous:  # the CPU's kernels take no memory of their own
            runner.warm_up(KVPool(device, layout, 1))
        blocks = ranks.least(pool_blocks(config, limits, device, layout, free_before, sharers))
        runner.record_graphs(pool := KVPool(device, layout, blocks))
    ranks.least(0)  # all are ready
    return runner, pool


def _load_with_followers(
    spec: EngineSpec, sharers: int, leader: Leader | None, report: Report
) -> tuple[ModelRunner, KVPool]:
    if leader is None:
        size = spec.config.tensor_parallel_size
        leader = start_followers(size, spec.device)
        sharers *= size if spec.device == "cpu" else 1
    try:
        leader.invite(spec, sharers)
        return load_rank(spec, sharers, leader, report=report)
    except BaseException:
        leader.close()
        raise


def _load_runner(spec: EngineSpec, device: Device, ranks: Ranks, report: Report) -> ModelRunner:
    limits, whole, shard = spec.limits, spec.architecture, ranks.shard
    own, bound = shard_architecture(whole, shard.size), allocate_batch(device, limits)
    weights = ShardedWeights(spec.weights, shard, whole.weight_shapes(), own.weight_shapes())
    precision = Precision.of(spec.config.quantization, bool(whole.experts))
    total = weight_bytes(whole, None, shard.size)
    with LoadQueue(device, lambda done: report(Progress(min(done, total), total))) as queue:
        load = LayerLoader(device, weights, queue, precision)
        model = Decoder(load, own, limits.max_tokens, limits.max_rows * limits.width)
        proposer: Proposer | None = None
        if head := spec.head:
            source = ShardedWeights(head.source, shard, head_shapes(whole), head_shapes(own))
            layer = MtpHead(load, model, replace(head, source=source))
            proposer = MtpProposer(device, layer, bound)
        elif spec.config.speculative == "ngram":
            proposer = NgramProposer(device.kernels)
        encoder = None
        if whole.tower:  # each rank runs all of it
            tower = whole.tower.load(load, limits.encoder.patches)
            encoder = Encoder(device, tower, limits, whole.config.hidden_size)
    report(Progress(total, total))
    if device.asynchronous and spec.config.deterministic:
        check_invariance(load, model.lm_head, limits)
    parts = (device, model, bound, proposer, encoder)
    return LeadingRunner(ranks, *parts) if isinstance(ranks, Leader) else ModelRunner(*parts)


def _default_threads(sharers: int, ranks: int) -> int:
    """A fair share, but two at least: one actor is often idle while the other works. An actor's
    ranks all work at once."""
    cores = len(os.sched_getaffinity(0))
    return min(max(cores // sharers, 2), max(cores // ranks, 1), 32)
