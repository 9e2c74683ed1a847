"""Times one layer of latent attention on prompt chunks, in the absorbed and the expanded form.

python -m benchmarks.gpu.latent_prefill [deepseek-v3] [--ranks 8] [--steps 4096 8x512 256+16384]

A step is [chunks x] new tokens [+ cached tokens]. The rate is that of the expanded form's attention
kernel alone, counted as its causal arithmetic.
"""

import argparse
import json
import re
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.common.models import shape_file
from benchmarks.gpu.expert_parallel import few_layers
from benchmarks.gpu.profile_kernels import charge
from tandem.core.request import RequestLimits
from tandem.core.sampling_params import SamplingParams
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.runner.input_batch import BatchWriter, allocate_batch
from tandem.engine.scheduler.output import RowStart, SchedulerOutput
from tandem.models.layers.latent_attention import LatentAttentionBuffers
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.specs.latent_attention import MLASpec
from tandem.ops.batch import PromptChunk, StepShape
from tandem.ops.layer_cache import AttentionCache
from tandem.ops.tensor import Tensor

Chunks = tuple[PromptChunk, ...]

STEPS = ["4096", "2x2048", "32x128", "256", "2048+30720", "512+16384", "256+16384", "128+16384"]
_SECONDS = 0.15  # long enough for a GPU to settle at its power limit


def parse_step(text: str) -> Chunks:
    if not (parts := re.fullmatch(r"(?:([1-9]\d*)x)?([1-9]\d*)(?:\+(\d+))?", text)):
        raise argparse.ArgumentTypeError(f"{text} is not like 4096, 8x512 or 256+16384")
    tokens = int(parts[2])
    return (PromptChunk(tokens, tokens + int(parts[3] or 0)),) * int(parts[1] or 1)


class Layer:
    """The first layer's attention, in both forms, and a cache with random latents."""

    def __init__(self, spec: EngineSpec, pool_tokens: int) -> None:
        latent, limits = spec.architecture.mixer_in(0), spec.limits
        if not isinstance(latent, MLASpec):
            raise SystemExit("the shape has no latent attention")
        self.device = device = spec.backend.open(8)
        self.latent, self._limits = latent, limits
        buffers = LatentAttentionBuffers.allocate(device, latent, limits.max_tokens)
        self.choose = buffers.count_expanded
        with LoadQueue(device) as queue:
            loader = LayerLoader(device, spec.weights, queue, max_tokens=limits.max_tokens)
            loader = loader.scoped("model.layers.0")
            self._norm = loader.norm("input_layernorm", latent.eps)
            self._forms = [
                replace(buffers, count_expanded=count).build_layer(loader.scoped("self_attn"), 0)
                for count in (None, len)
            ]
        blocks = limits.blocks_for(pool_tokens) + 2 * limits.max_rows
        self._pool = KVPool(device, spec.kv_layout(device.activations), blocks, limits.max_depth)
        self._bound = allocate_batch(device, limits)
        self._writer = BatchWriter(device, self._bound)
        shape = (limits.max_tokens, spec.architecture.config.hidden_size)
        self._residual = device.zeros(shape, "float32")
        device.write(self._residual, np.random.default_rng(0).standard_normal(shape, np.float32))
        self._out: Tensor = device.zeros(shape, device.activations)

    def prepare(self, chunks: Chunks) -> list[Callable[[], None]]:
        """The step in each form, from the norm to the output projection."""
        tokens, context = chunks[0]
        for computed in range(0, context - tokens, tokens):
            self._run(0, self._pack(chunks, computed))
        shape = self._pack(chunks, context - tokens)
        return [partial(self._run, form, shape) for form in range(len(self._forms))]

    def time(self, work: Callable[[], None]) -> float:
        work()
        replay, seconds = self.device.record(work), _SECONDS
        for _ in range(3):
            repeats, start = int(_SECONDS / seconds / 2) + 1, time.perf_counter()
            for _ in range(repeats):
                replay()
            self.device.synchronize()
            seconds = (time.perf_counter() - start) / repeats
        return seconds

    def time_kernels(self, work: Callable[[], None], repeats: int = 20) -> dict[str, float]:
        from torch.profiler import DeviceType, ProfilerActivity, profile

        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(repeats):
                work()
            self.device.synchronize()
        events = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
        times = charge((each.time_range.start, each.time_range.end, each.name) for each in events)
        return {name: 1e-9 * taken / repeats for name, taken in times.items()}

    def _run(self, form: int, shape: StepShape) -> None:
        layer, cache = self._forms[form], self._pool.caches[0]
        assert isinstance(cache, AttentionCache)
        norm = self._norm.defer(self._residual, None, self._out)
        layer.fill_cache(norm, self._bound, cache, shape.tokens)
        layer.attend(self._bound, cache, shape, self._out)

    def _pack(self, chunks: Chunks, computed: int) -> StepShape:
        (tokens, context), rows = chunks[0], range(len(chunks))
        each, limits = self._limits.blocks_for(context + 1), self._limits
        requests = RequestLimits(1, frozenset(), limits.max_length, limits.max_length)
        request = requests.make_request((0,) * context, SamplingParams(max_tokens=1))
        starts = tuple(
            RowStart(
                row, request, request.tokens, computed, tuple(range(row * each, (row + 1) * each))
            )
            for row in rows
        )
        entries = tuple((row, tokens) for row in rows)
        self._writer.apply(SchedulerOutput(starts, False, (), entries, 0, 0), len(rows))
        shape = StepShape(len(rows), 0, 0, len(rows) * tokens, chunks=chunks)
        self.device.kernels.pack(self._bound, shape.entries, shape.tokens)
        return shape


def report(layer: Layer, steps: list[Chunks]) -> None:
    if not layer.choose:
        raise SystemExit("the expanded form needs Hopper, and heads of 128")
    print("| chunks | tokens | context | absorbed, µs | expanded, µs | chosen | TFLOP/s |")
    print("| --- " * 7 + "|")
    for chunks in steps:
        (tokens, context), forms = chunks[0], layer.prepare(chunks)
        times = [f"{1e6 * layer.time(form):,.0f}" for form in forms]
        kernels = layer.time_kernels(forms[1])
        seconds = sum(taken for name, taken in kernels.items() if "expanded_attention" in name)
        pairs = layer.latent.heads * len(chunks) * tokens * (context - tokens / 2)
        rate = pairs * layer.latent.expanded_pair_flops / seconds / 1e12
        chosen = "expanded" if layer.choose(chunks) else "absorbed"
        cells = [str(len(chunks)), f"{tokens:,}", f"{context:,}", *times, chosen, f"{rate:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=shape_file, nargs="?", default="deepseek-v3")
    parser.add_argument("--ranks", type=int, default=1, help="that the heads are divided among")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "int8", "fp8"], default="auto")
    parser.add_argument("--steps", type=parse_step, nargs="+", default=[*map(parse_step, STEPS)])
    options = parser.parse_args()
    shape, steps = json.loads(options.shape.read_text()), options.steps
    shape["num_attention_heads"] //= options.ranks
    with few_layers(
        shape,
        device="cuda",
        tensor_library="torch",
        kv_cache_dtype=options.kv_cache_dtype,
        max_num_seqs=max(map(len, steps)),
        max_model_len=max(step[0].context for step in steps) + 1,
        max_num_batched_tokens=max(len(step) * step[0].tokens for step in steps),
    ) as spec:
        report(Layer(spec, max(len(step) * step[0].context for step in steps)), steps)


if __name__ == "__main__":
    main()
