"""Times decode at ERNIE-4.5-21B-A3B's shape, against the time to read what each step needs.

python -m benchmarks.gpu.moe [--batches 1 64] [--quantization wint4]
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.common.models import SHAPES
from benchmarks.common.workloads import RUNS, time_workload, workloads
from benchmarks.gpu.roofline import measure_ceilings
from tandem import LLM, SamplingParams
from tandem.models.architecture import Architecture
from tandem.models.quantization.method import bits_per_weight
from tandem.models.quantization.rounding import ROUNDED_FORMATS, Precision
from tandem.models.registry import read_architecture
from tandem.ops.quant_gemm import QuantFormat

SHAPE = json.loads((SHAPES / "ernie-21b.json").read_text())
PROMPT, SKIPPED, STEPS = 128, 16, 256  # the first steps may share their batch with prompts


def time_generate(llm: LLM, batch: int, tokens: int) -> float:
    """Returns seconds. Every call has the same prompts and seeds, so later ones hit the cache."""
    rng = random.Random(batch)
    prompts = [rng.choices(range(103424), k=PROMPT) for _ in range(batch)]
    params = [SamplingParams(seed=i, max_tokens=tokens, ignore_eos=True) for i in range(batch)]
    start = time.perf_counter()
    llm.generate(prompts, params)
    return time.perf_counter() - start


def count_experts(llm: LLM, batch: int, tokens: int) -> int:
    """Sums active experts over steps and layers, with CUDA graphs off so the host sees each."""
    engine, used = llm._engine, []
    device, combine = engine.pool.device, engine.pool.device.kernels.moe_combine

    def counting_combine(bound: Any, results: Any, routing: Any, *rest: Any) -> None:
        used.append(np.count_nonzero(device.download([routing.counts])()[0].view(np.int32)))
        combine(bound, results, routing, *rest)

    with (
        patch.object(device.kernels, "moe_combine", counting_combine),
        patch.object(engine.runner, "_graph_sizes", []),
    ):
        time_generate(llm, batch, tokens)
    return int(sum(used))


def bytes_per_weight(format: QuantFormat) -> float:
    """A group's scale and zero point take four bytes."""
    return bits_per_weight(format.element) / 8 + (4 / format.group_size if format.group_size else 0)


def step_bytes(model: Architecture, precision: Precision, batch: int, experts: float) -> float:
    """The bytes that a decode step must read, with `experts` active in each layer."""
    config, moe = model.config, model.experts
    assert moe
    expert_weights = 3 * moe.size * config.hidden_size
    dense = sum(map(model.active_parameters, range(config.num_hidden_layers)))
    dense -= len(moe.layers) * moe.top_k * expert_weights
    context = PROMPT + SKIPPED + STEPS / 2  # the mean over the timed steps
    cached = batch * context * config.num_hidden_layers * config.kv_heads * config.head_size
    return (
        len(moe.layers) * experts * expert_weights * bytes_per_weight(precision.experts)
        + dense * bytes_per_weight(precision.dense)
        + 2 * (config.vocab_size * config.hidden_size + 2 * cached)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--quantization", choices=ROUNDED_FORMATS)
    options = parser.parse_args()
    bandwidth, _ = measure_ceilings()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPE))
        model = read_architecture(Path(folder))
        settings = {"device": "cuda", "tensor_library": "torch"}
        llm = LLM(folder, load_format="dummy", quantization=options.quantization, **settings)
    assert model.experts
    print(f"{bandwidth / 1e12:.2f} TB/s\n")
    print(
        "| batch | experts at work in a layer | step, ms | tokens/s | share |\n"
        + "| --- " * 5
        + "|"
    )
    for batch in options.batches:
        lengths = (SKIPPED, SKIPPED + STEPS)
        short, long = (min(time_generate(llm, batch, n) for _ in range(RUNS)) for n in lengths)
        short_count, long_count = (count_experts(llm, batch, n) for n in lengths)
        step = (long - short) / STEPS
        experts = (long_count - short_count) / STEPS / len(model.experts.layers)
        needed = step_bytes(model, Precision.of(options.quantization, True), batch, experts)
        print(
            f"| {batch} | {experts:.1f} | {1e3 * step:.2f} | {batch / step:,.0f} "
            f"| {needed / bandwidth / step:.2f} |",
            flush=True,
        )
    workload, rng = workloads()["prefill"], random.Random(0)
    seconds = min(time_workload(llm, workload, model.config.vocab_size, rng) for _ in range(RUNS))
    print(f"\nprefill: {sum(prompt for prompt, _ in workload.lengths) / seconds:,.0f} tokens/s")


if __name__ == "__main__":
    main()
