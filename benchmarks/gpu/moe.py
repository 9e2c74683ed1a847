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

from benchmarks.gpu.roofline import ceilings, workloads
from benchmarks.gpu.throughput import RUNS, run_seconds
from tandem import LLM, SamplingParams
from tandem.models.architecture import Architecture
from tandem.models.layers.linear import Precision
from tandem.models.registry import read_architecture

# transformers' defaults for this family.
SHAPE = {
    "model_type": "ernie4_5_moe",
    "vocab_size": 103424,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 28,
    "num_attention_heads": 20,
    "num_key_value_heads": 4,
    "moe_num_experts": 64,
    "moe_k": 6,
    "moe_intermediate_size": 1536,
    "moe_num_shared_experts": 2,
    "moe_layer_start_index": 1,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
PROMPT, SKIPPED, STEPS = 128, 16, 256  # the first steps may share their batch with prompts


def generate(llm: LLM, batch: int, tokens: int) -> float:
    """Seconds, for the same prompts and draws each time. Later calls find them cached."""
    rng = random.Random(batch)
    prompts = [rng.choices(range(103424), k=PROMPT) for _ in range(batch)]
    params = [SamplingParams(seed=i, max_tokens=tokens, ignore_eos=True) for i in range(batch)]
    start = time.perf_counter()
    llm.generate(prompts, params)
    return time.perf_counter() - start


def count_experts(llm: LLM, batch: int, tokens: int) -> int:
    """How often a step gave an expert work. Graphs are off, so that the host can look."""
    engine, used = llm._role._engine, []
    device, mix = engine.pool.device, engine.pool.device.kernels.moe_combine

    def counting(bound: Any, results: Any, routing: Any, *rest: Any) -> None:
        used.append(np.count_nonzero(device.download([routing.counts])()[0].view(np.int32)))
        mix(bound, results, routing, *rest)

    with (
        patch.object(device.kernels, "moe_combine", counting),
        patch.object(engine.runner, "_graphs", {}),
    ):
        generate(llm, batch, tokens)
    return int(sum(used))


def step_bytes(model: Architecture, precision: Precision, batch: int, experts: float) -> float:
    """With so many experts at work in a layer."""
    c, e = model.config, model.experts
    assert e
    each = 3 * e.size * c.hidden_size
    dense = sum(map(model.active_parameters, range(c.num_hidden_layers)))
    dense -= len(e.layers) * e.top_k * each
    size = {16: 2, 8: 1 + 1 / 32, 4: 1 / 2 + 1 / 32}
    cached = batch * (PROMPT + SKIPPED + STEPS / 2) * c.num_hidden_layers * c.kv_heads * c.head_size
    return (
        len(e.layers) * experts * each * size[precision.experts]
        + dense * size[precision.dense]
        + 2 * (c.vocab_size * c.hidden_size + 2 * cached)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--quantization", choices=["wint8", "wint4"])
    options = parser.parse_args()
    bandwidth, _ = ceilings()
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
        short, long = (min(generate(llm, batch, n) for _ in range(RUNS)) for n in lengths)
        few, many = (count_experts(llm, batch, n) for n in lengths)
        step, experts = (long - short) / STEPS, (many - few) / STEPS / len(model.experts.layers)
        needed = step_bytes(model, Precision.of(options.quantization, True), batch, experts)
        print(
            f"| {batch} | {experts:.1f} | {1e3 * step:.2f} | {batch / step:,.0f} "
            f"| {needed / bandwidth / step:.2f} |",
            flush=True,
        )
    load, rng = workloads()["prefill"], random.Random(0)
    seconds = min(run_seconds(llm, load, model.config.vocab_size, rng) for _ in range(RUNS))
    print(f"\nprefill: {sum(prompt for prompt, _ in load.lengths) / seconds:,.0f} tokens/s")


if __name__ == "__main__":
    main()
