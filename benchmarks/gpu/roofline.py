"""The four standard GPU workloads, and the time each would take at this card's measured ceilings.

    python -m benchmarks.gpu.roofline benchmarks/shapes/llama-8b.json

A benchmark reports `roofline seconds / measured seconds` from one run on one card, so figures
from an H100 and an H200 can be compared. The roofline is for a dense bf16 model without
speculation: prefill at the matmul rate, then decode steps that each read the weights once (or
multiply, where that takes longer) and read every running request's keys and values.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Workload:
    temperature: float
    lengths: list[tuple[int, int]]  # (prompt tokens, output tokens); all submitted at once


def workloads() -> dict[str, Workload]:
    """Prompts are random token ids with no shared prefix; end-of-sequence is ignored."""
    rng = random.Random(0)
    mixed = [(rng.randint(100, 1024), rng.randint(100, 1024)) for _ in range(256)]
    return {
        "single": Workload(0.0, [(128, 512)]),
        "mixed": Workload(0.6, mixed),
        "prefill": Workload(0.0, [(4096, 1)] * 32),
        "long": Workload(0.0, [(4096, 512)] * 32),
    }


def ceilings() -> tuple[float, float]:
    """Bytes per second of a large copy, and FLOP/s of a sustained bf16 matmul on random data."""
    import torch

    def seconds(work: Callable[[], object], repeats: int) -> float:
        work()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    source = torch.randn(2**30, device="cuda", dtype=torch.bfloat16)
    target = torch.empty_like(source)
    a, b = source[: 2**27].view(2, 8192, 8192)
    return (
        2 * source.nbytes / seconds(lambda: target.copy_(source), 50),
        2 * 8192**3 / seconds(lambda: a @ b.T, 1000),
    )


def roofline_seconds(
    config: dict[str, Any], load: Workload, bandwidth: float, flops: float
) -> float:
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    q_width = config["num_attention_heads"] * config["head_dim"]
    kv_width = config["num_key_value_heads"] * config["head_dim"]
    body = layers * hidden * (2 * q_width + 2 * kv_width + 3 * config["intermediate_size"])
    weights = body + hidden * config["vocab_size"]
    kv_bytes_per_token = layers * 2 * kv_width * 2

    total = sum(2 * body * n + 2 * layers * q_width * n * n for n, _ in load.lengths) / flops
    for step in range(1, max(out for _, out in load.lengths)):
        contexts = [n + step for n, out in load.lengths if out > step]
        total += max(2 * weights / bandwidth, 2 * weights * len(contexts) / flops)
        total += sum(contexts) * kv_bytes_per_token / bandwidth
    return total


if __name__ == "__main__":
    model_config = json.loads(Path(sys.argv[1]).read_text())
    measured = ceilings()
    print(f"{measured[0] / 1e12:.2f} TB/s, {measured[1] / 1e12:.0f} TFLOP/s")
    for name, workload in workloads().items():
        print(f"{name:8} {roofline_seconds(model_config, workload, *measured):8.3f} s")
