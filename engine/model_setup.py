"""Builds one rank's model runner: its share of the layers, a proposer and a vision encoder."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from tandem.core.progress import Progress
from tandem.engine.distributed.leader import Leader
from tandem.engine.distributed.leading_runner import LeadingRunner
from tandem.engine.distributed.rank_group import RankGroup
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.memory import weight_bytes
from tandem.engine.runner.batch_invariance import check_invariance
from tandem.engine.runner.encoder import Encoder
from tandem.engine.runner.input_batch import allocate_batch
from tandem.engine.runner.model_runner import ModelRunner
from tandem.engine.spec_decode.assistant_proposer import AssistantProposer
from tandem.engine.spec_decode.head_proposer import HeadProposer
from tandem.engine.spec_decode.proposer import NgramProposer, Proposer
from tandem.models.architecture import Architecture
from tandem.models.assistant import Assistant
from tandem.models.decoder import Decoder
from tandem.models.eagle3 import Eagle3Head
from tandem.models.expert_placement import ExpertPlacement
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.lora import LoraState
from tandem.models.loader.assistant_weights import AssistantWeights
from tandem.models.loader.eagle3_weights import Eagle3Weights
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.model_weights import ModelWeights
from tandem.models.loader.mtp_weights import head_shapes
from tandem.models.loader.sharding import Shard, ShardedWeights, shard_architecture, shard_eagle3
from tandem.models.loader.swappable_source import SwappableSource
from tandem.models.loader.weight_source import WeightSource
from tandem.models.mtp import MtpHead
from tandem.models.vision.registry import load_tower
from tandem.ops.batch import BoundBatch
from tandem.ops.device import Device

logger = logging.getLogger(__name__)

ProgressCallback = Callable[[Progress], object]


def load_runner(
    spec: EngineSpec, device: Device, ranks: RankGroup, report: ProgressCallback
) -> ModelRunner:
    limits, whole, shard = spec.limits, spec.architecture, ranks.shard
    own, parallel = rank_architecture(spec), ranks.parallel
    bound = allocate_batch(device, limits)
    sources = list(map(SwappableSource, spec.weight_sources))
    weights = ShardedWeights(sources[0], shard, whole.weight_shapes(), own.weight_shapes())
    precision = whole.precision(spec.config.quantization)

    total = weight_bytes(whole, None, parallel)
    with LoadQueue(device, lambda done: report(Progress(min(done, total), total))) as queue:
        loader = LayerLoader(device, weights, queue, precision, limits.max_tokens)
        if parallel.expert:
            placement = ExpertPlacement(parallel, ranks.rank, spec.expert_tokens)
            loader = replace(loader, placement=placement)
        model, proposer, encoder = build_model(spec, loader, bound, shard, sources[1:])
    report(Progress(total, total))
    if loader.dequantized and not ranks.rank:
        logger.warning(
            "%d fused matrices are held in bfloat16, since their parts are stored in different "
            "formats or orders; the first is %s",
            len(loader.dequantized),
            loader.dequantized[0],
        )

    if device.asynchronous and spec.config.deterministic:
        check_invariance(loader, model.lm_head, limits)
    loaded = ModelWeights(queue, sources, list(loader.value_squares.values()))
    if isinstance(ranks, Leader):
        return LeadingRunner(ranks, device, model, bound, proposer, encoder, loaded)
    return ModelRunner(device, model, bound, proposer, encoder, loaded)


def rank_architecture(spec: EngineSpec) -> Architecture:
    parallel = spec.config.parallel
    return shard_architecture(spec.architecture, parallel.tensor, parallel.expert)


def build_model(
    spec: EngineSpec,
    loader: LayerLoader,
    bound: BoundBatch,
    shard: Shard,
    head_sources: Sequence[WeightSource],  # one if it has a head
) -> tuple[Decoder, Proposer | None, Encoder | None]:
    """All of one rank's layers and buffers. `tandem plan` counts their memory."""
    limits, own, lora = spec.limits, rank_architecture(spec), None
    if limits.adapter_slots:
        sizes = (spec.max_lora_rank, limits.max_rows, limits.max_tokens)
        lora = LoraState(loader.device, limits.adapter_slots, *sizes)
    max_logits = limits.max_rows * limits.width
    model = Decoder(replace(loader, lora=lora), own, limits.max_tokens, max_logits)
    if lora:
        loader.queue.track(lora.allocate())
    proposer = _load_proposer(spec, loader, model, bound, shard, head_sources)
    return model, proposer, _load_encoder(spec, loader)


def _load_proposer(
    spec: EngineSpec,
    loader: LayerLoader,
    model: Decoder,
    bound: BoundBatch,
    shard: Shard,
    sources: Sequence[WeightSource],
) -> Proposer | None:
    if isinstance(head := spec.head, AssistantWeights):
        narrower = replace(head.spec, decoder=shard_architecture(head.spec.decoder, shard.size))
        shapes = head.spec.weight_shapes(), narrower.weight_shapes()
        weights = replace(head, spec=narrower, source=ShardedWeights(sources[0], shard, *shapes))
        assistant = Assistant(loader, model, weights, spec.limits.max_rows)
        return AssistantProposer(loader.device, assistant, bound)
    if isinstance(head, Eagle3Weights):
        local = shard_eagle3(head.spec, shard.size)
        source = ShardedWeights(sources[0], shard, head.spec.weight_shapes(), local.weight_shapes())
        sharded, rows = replace(head, spec=local, source=source), spec.limits.max_rows
        return HeadProposer(loader.device, Eagle3Head(loader, model, sharded, rows), bound)
    if head:
        whole, own = map(head.applied_to, (spec.architecture, rank_architecture(spec)))
        source = ShardedWeights(sources[0], shard, head_shapes(whole), head_shapes(own))
        layer = MtpHead(loader, model, replace(head, source=source))
        return HeadProposer(loader.device, layer, bound)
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
