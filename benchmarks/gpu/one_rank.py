"""One rank of an expert-parallel layout by itself, with a few layers of a model's real widths."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandem.core.parallel import ParallelConfig
from tandem.core.request import RequestLimits
from tandem.core.sampling_params import SamplingParams
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.runner.input_batch import BatchWriter, allocate_batch
from tandem.engine.scheduler.output import RowStart, SchedulerOutput
from tandem.models.decoder import Decoder
from tandem.models.expert_placement import ExpertPlacement
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.norm import Branch
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.specs.feed_forward import MoESpec
from tandem.ops.batch import PromptChunk, StepShape
from tandem.ops.collectives import ProcessGroup
from tandem.ops.device import Device
from tandem.ops.tensor import ITEM_BYTES, Tensor, size_in_bytes

DENSE_LAYERS, EXPERT_LAYERS = 1, 2
_LAYERS_IN_A_GRAPH = 8
_SAMPLES, _SAMPLE_SECONDS = 5, 0.1  # long enough for a GPU to settle at its power limit


def draw_choices(moe: MoESpec, tokens: int, rng: np.random.Generator) -> NDArray[np.int32]:
    """[tokens, top_k]: at random, within as many groups of experts as a token may use."""
    is_kept = rng.random((tokens, moe.groups)).argsort() < moe.topk_groups
    keys = rng.random((tokens, moe.count)) + is_kept.repeat(moe.count // moe.groups, axis=1)
    return keys.argsort()[:, -moe.top_k :].astype(np.int32)


class OtherGroups:
    """In place of the collectives. The gathered tokens are copies of the rank's own, with random
    experts. If it `copies`, a collective is a copy within the device, of all the gathered rows."""

    def __init__(self, device: Device, moe: MoESpec, groups: int) -> None:
        self.copies = True
        self.copied_bytes = 0  # by the collectives launched so far
        self._device, self._moe, self._groups = device, moe, groups
        self._rng = np.random.default_rng(0)
        self._filled_rows = 0
        self._prepare_copy = cache(self._prepare_copy_once)
        kernels: Any = device.kernels
        kernels.data_group = ProcessGroup(0, groups, comm=0)
        kernels.all_gather_rows = self._all_gather_rows
        kernels.reduce_scatter_rows = self._reduce_scatter_rows

    def _all_gather_rows(self, pairs: Sequence[tuple[Tensor, Tensor]], _: int, rows: int) -> None:
        if rows != self._filled_rows:
            self._prepare_copy.cache_clear()
            for own, out in pairs:
                self._fill(own, out, rows)
            self._filled_rows = rows
        self._copy(pairs[0][1], rows, is_target=True)

    def _reduce_scatter_rows(self, x: Tensor, out: Tensor, first: int, rows: int) -> None:
        self._copy(x, rows, is_target=False)

    def _fill(self, own: Tensor, out: Tensor, rows: int) -> None:
        if str(own.dtype) == "int32":
            self._device.write(out, draw_choices(self._moe, self._groups * rows, self._rng))
        else:
            values = self._device.fetch(own).reshape(own.shape[0], -1)[:rows]
            self._device.write(out, np.tile(values, (self._groups, 1)))

    def _copy(self, tensor: Tensor, rows: int, is_target: bool) -> None:
        rows, row_bytes = self._groups * rows, size_in_bytes(tensor) // tensor.shape[0]
        indices, view, twin = self._prepare_copy(tensor.data_ptr(), rows, row_bytes)
        if self.copies:
            self._device.kernels.gather(indices, *(twin, view) if is_target else (view, twin), rows)
            self.copied_bytes += rows * row_bytes

    def _prepare_copy_once(self, address: int, rows: int, row_bytes: int) -> tuple[Tensor, ...]:
        device = self._device
        shape = [rows, row_bytes // ITEM_BYTES[device.activations]]
        indices = device.put(np.arange(rows, dtype=np.int32))
        view, twin = device.kernels.view(address, shape), device.zeros(shape, device.activations)
        device.kernels.gather(indices, view, twin, rows)
        return indices, view, twin


class OneRank:
    """The first of `groups` attention groups of one rank each. The `spec` is of a single rank."""

    def __init__(self, spec: EngineSpec, groups: int, pool_tokens: int) -> None:
        architecture, self._limits = spec.architecture, spec.limits
        assert architecture.experts
        self.device = device = spec.backend.open(8, spec.config.deterministic)
        self.others = OtherGroups(device, architecture.experts, groups)
        precision, limits = architecture.precision(spec.config.quantization), spec.limits
        with LoadQueue(device) as queue:
            loader = LayerLoader(device, spec.weights, queue, precision, limits.max_tokens)
            loader = replace(loader, placement=ExpertPlacement(ParallelConfig.of(data=groups), 0))
            self.model = Decoder(loader, architecture, limits.max_tokens, limits.max_rows)
        blocks = limits.blocks_for(pool_tokens) + 2 * limits.max_rows
        self._pool = KVPool(device, spec.kv_layout(device.activations), blocks, limits.max_depth)
        self._bound = allocate_batch(device, limits)
        self._writer = BatchWriter(device, self._bound)
        self._logits = device.zeros([limits.max_rows, self.model.vocab_size], "float32")
        self._shape = StepShape(0, 0, 0, 0)

    def prepare_prompts(self, rows: int, length: int) -> None:
        """The step to time is then one of so many whole prompts."""
        self._start([self._row(row, length) for row in range(rows)], length, decodes=0)

    def prepare_decode(self, rows: int, context: int) -> None:
        """The step to time then has a token of each row, which attends to `context` keys."""
        starts = [self._row(row, context) for row in range(rows)]
        for start in starts:
            self._start([start], context, decodes=0)
            for layer, cache_of_layer in zip(self.model.layers, self._pool.caches, strict=True):
                layer.fill_cache(None, self._bound, cache_of_layer, context)
        self._start([replace(start, computed=context - 1) for start in starts], 1, decodes=rows)

    def time_expert_layer(self, copies: bool) -> float:
        self.others.copies = copies
        return self._time(self.expert_layers) / _LAYERS_IN_A_GRAPH

    def time_dense_layer(self) -> float:
        return self._time(lambda: self._run_layers([0] * _LAYERS_IN_A_GRAPH)) / _LAYERS_IN_A_GRAPH

    def time_head(self) -> float:
        """The LM head and sampling."""

        def run() -> None:
            self.model.lm_head(self.model.buffers.normed, self._logits, self._shape.entries)
            self.device.kernels.sample(self._bound, self._logits, self._logits, self._shape.entries)

        return self._time(run)

    def count_copied_bytes(self) -> int:
        """Of one expert layer."""
        self.others.copies, self.others.copied_bytes = True, 0
        self._run_layers([DENSE_LAYERS])
        return self.others.copied_bytes

    def expert_layers(self) -> None:
        """They take turns. Each one's weights are many times the size of a GPU's L2 cache."""
        self._run_layers([DENSE_LAYERS + i % EXPERT_LAYERS for i in range(_LAYERS_IN_A_GRAPH)])

    def _run_layers(self, indices: Sequence[int]) -> None:
        self.model.embed(self._bound.buffers.token_ids, self._shape.tokens)
        delta: Branch | None = None
        for index in indices:
            layer = self.model.layers[index]
            delta = layer(delta, self._bound, self._pool.caches[index], self._shape)
        assert delta
        self.device.kernels.finish_matmul(delta.matmul, delta.values, self._shape.tokens)

    def _row(self, row: int, length: int) -> RowStart:
        vocab, each = self.model.vocab_size, self._limits.blocks_for(length + 1)
        tokens = tuple(np.random.default_rng(row).integers(vocab, size=length).tolist())
        limits = RequestLimits(vocab, frozenset(), length + 1, length + 1)
        request = limits.make_request(tokens, SamplingParams(max_tokens=1, seed=row))
        return RowStart(row, request, tokens, 0, tuple(range(row * each, (row + 1) * each)))

    def _start(self, starts: Sequence[RowStart], tokens_each: int, decodes: int) -> None:
        entries, count = tuple((start.row, tokens_each) for start in starts), len(starts)
        chunks = tuple(PromptChunk(tokens_each, s.computed + tokens_each) for s in starts[decodes:])
        self._shape = StepShape(count, decodes, count, count * tokens_each, chunks=chunks)
        self._writer.apply(
            SchedulerOutput(tuple(starts), False, (), entries, decodes, count), count
        )
        self.device.kernels.pack(self._bound, count, self._shape.tokens)
        self.model.embed(self._bound.buffers.token_ids, self._shape.tokens)

    def _time(self, work: Callable[[], None]) -> float:
        """The median seconds of a graph's replay."""
        work()
        replay = self.device.record(work)

        def sample(repeats: int) -> float:
            self.device.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                replay()
            self.device.synchronize()
            return (time.perf_counter() - start) / repeats

        repeats = int(_SAMPLE_SECONDS / sample(1)) + 1
        return statistics.median(sample(repeats) for _ in range(_SAMPLES))
