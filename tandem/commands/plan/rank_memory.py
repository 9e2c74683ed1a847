"""What one rank allocates on a GPU. The engine's own code builds it, on a `CountingDevice`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tandem.commands.plan.counting_device import CountingDevice
from tandem.commands.plan.first_expert import with_first_expert
from tandem.commands.plan.gpus import Gpu
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.kv_cache.cache_groups import CacheGroups
from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.engine.memory import gpu_pool_bytes
from tandem.engine.model_setup import build_model, rank_architecture
from tandem.engine.runner.input_batch import allocate_batch
from tandem.engine.runner.model_runner import ModelRunner
from tandem.models.expert_placement import ExpertPlacement
from tandem.models.layers.expert_parallel import DispatchBuffers
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import ExpertLinear
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.model_weights import ModelWeights
from tandem.models.loader.sharding import Shard, ShardedWeights

_LIBRARY_BYTES = 75 << 20  # that CUDA and cuBLASLt take as the kernels first run
_NCCL_BYTES = 512 << 20  # assumed, for each communicator


@dataclass(frozen=True)
class RankMemory:
    weights: int  # bytes, with their scales and padding, and any MTP head and vision tower
    buffers: int  # activations, logits and the batch, and what libraries take
    num_blocks: int  # of the KV pool; 0 if nothing is left
    layout: KVLayout
    limits: BatchLimits
    round_tokens: int  # of an attention group, that the experts' buffers hold at once

    @classmethod
    def of(cls, spec: EngineSpec, gpu: Gpu) -> "RankMemory":
        ranks, groups = spec.config.tensor_parallel_size, spec.config.data_parallel_size
        device = CountingDevice(gpu, ranks, spec.config.deterministic)
        runner = _build_runner(spec, device, Shard(0, ranks))
        weights, buffers = device.weight_bytes, device.buffer_bytes
        del runner  # only now, since its tensors count while they are held
        buffers += _LIBRARY_BYTES + _NCCL_BYTES * ((ranks > 1) + (groups > 1))
        layout = spec.kv_layout(device.activations, ranks)
        room = gpu_pool_bytes(spec.config, gpu.total_bytes, weights + buffers)
        blocks = max(room, 0) // layout.block_bytes
        return cls(weights, buffers, blocks, layout, spec.limits, _round_tokens(spec, device))

    @property
    def pool_bytes(self) -> int:
        return self.num_blocks * self.layout.block_bytes

    @property
    def longest_request(self) -> int:
        longest = CacheGroups(self.limits).longest_request(self.num_blocks)
        return min(longest, self.limits.max_length)

    def request_bytes(self, tokens: int) -> int:
        """What a decoding request of that length holds of the pool."""
        return CacheGroups(self.limits).blocks_held(tokens) * self.layout.block_bytes

    def tokens_held(self, length: int) -> int:
        """By requests of that length, which matters where layers have windows or states."""
        length = self.limits.blocks_for(length) * self.limits.block_size
        return self.pool_bytes * length // self.request_bytes(length)


class _DroppingQueue(LoadQueue):
    def submit(self, size: int, job: Callable[[], None]) -> None:
        """A job only fills what is allocated already."""


@dataclass(frozen=True)
class _FirstExpertLoader(LayerLoader):
    expert_count: int = 0  # that the rank holds in a layer

    def experts(self, expert_ids: Sequence[int], *arguments: Any, **options: Any) -> ExpertLinear:
        device: Any = self.device
        options["held"] = None
        with device.repeating_weights(self.expert_count):
            return super().experts(expert_ids[:1], *arguments, **options)


class _AnyPlacement(ExpertPlacement):
    def experts_by_rank(self, layer: int, set_index: int, experts: int) -> list[list[int]]:
        """Which ones a rank holds changes no size, and rank 0 must begin with the first."""
        held = self.per_rank(experts)
        slots = np.arange(self.parallel.ranks * held).reshape(-1, held)
        return [sorted(each) for each in (slots % experts).tolist()]


def _round_tokens(spec: EngineSpec, device: Any) -> int:
    limits, architecture, parallel = spec.limits, spec.architecture, spec.config.parallel
    if not (architecture.experts and parallel.expert):
        return limits.max_tokens
    shape, rows = (limits.max_tokens, architecture.config.hidden_size), limits.max_rows
    sizes = ExpertPlacement(parallel, 0), shape, rows * limits.width
    return DispatchBuffers(device, architecture.experts, *sizes).round_tokens


def _build_runner(spec: EngineSpec, device: Any, shard: Shard) -> ModelRunner:
    limits, whole, parallel = (
        spec.limits,
        with_first_expert(spec.architecture),
        spec.config.parallel,
    )
    spec = replace(spec, architecture=whole)
    bound, shapes = allocate_batch(device, limits), rank_architecture(spec).weight_shapes()
    weights = ShardedWeights(spec.weights, shard, whole.weight_shapes(), shapes)
    precision = whole.precision(spec.config.quantization)
    count = whole.experts.count if whole.experts else 0
    loader = _FirstExpertLoader(
        device, weights, _DroppingQueue(device), precision, limits.max_tokens, expert_count=count
    )
    if parallel.expert:
        placement = _AnyPlacement(parallel, 0)
        loader = replace(loader, placement=placement, expert_count=placement.per_rank(count))
    model, proposer, encoder = build_model(spec, loader, bound, shard, spec.weight_sources[1:])
    return ModelRunner(device, model, bound, proposer, encoder, ModelWeights(loader.queue, (), ()))
