"""The time that each standard workload would take at this GPU's measured ceilings.

    python -m benchmarks.gpu.roofline benchmarks/shapes/llama-8b.json

A benchmark reports `roofline seconds / measured seconds` from one run on one GPU, so figures
from an H100 and an H200 can be compared. The roofline is for a dense bf16 model without
speculation: prefill at the matmul rate, then decode steps that each read the weights once (or
multiply, where that takes longer) and read every running request's keys and values.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.common.workloads import Workload, workloads


def measure_ceilings() -> tuple[float, float]:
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
    config: dict[str, Any], workload: Workload, bandwidth: float, flops: float
) -> float:
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    q_width = config["num_attention_heads"] * config["head_dim"]
    kv_width = config["num_key_value_heads"] * config["head_dim"]
    body = layers * hidden * (2 * q_width + 2 * kv_width + 3 * config["intermediate_size"])
    weights = body + hidden * config["vocab_size"]
    kv_bytes_per_token = layers * 2 * kv_width * 2

    total = sum(2 * body * n + 2 * layers * q_width * n * n for n, _ in workload.lengths) / flops
    for step in range(1, max(out for _, out in workload.lengths)):
        contexts = [n + step for n, out in workload.lengths if out > step]
        total += max(2 * weights / bandwidth, 2 * weights * len(contexts) / flops)
        total += sum(contexts) * kv_bytes_per_token / bandwidth
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a model's config.json")
    model_config = json.loads(parser.parse_args().config.read_text())
    measured = measure_ceilings()
    print(f"{measured[0] / 1e12:.2f} TB/s, {measured[1] / 1e12:.0f} TFLOP/s")
    for name, workload in workloads().items():
        print(f"{name:8} {roofline_seconds(model_config, workload, *measured):8.3f} s")


if __name__ == "__main__":
    main()
