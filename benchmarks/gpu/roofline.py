"""The time that each standard workload would take at this GPU's measured ceilings.

    python -m benchmarks.gpu.roofline benchmarks/shapes/llama-8b.json

A benchmark reports `roofline seconds / measured seconds` from one run on one GPU, so figures
from an H100 and an H200 can be compared. The roofline is that of `tandem plan`: prefill at the
matmul rate, then decode steps that each read the stored weights and the chosen experts once (or
multiply, where that takes longer), read every running request's keys and values within each
layer's window, and read and write its recurrent states. Prompts with latent attention take its
expanded form.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.common.models import model_folder
from benchmarks.common.workloads import Workload, workloads
from tandem.commands.plan.roofline import Roofline
from tandem.models.registry import read_architecture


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


def read_roofline(config: dict[str, Any]) -> Roofline:
    with model_folder(config) as folder:
        return Roofline.of(read_architecture(Path(folder)), expands_latents=True)


def roofline_seconds(
    config: dict[str, Any], workload: Workload, bandwidth: float, flops: float
) -> float:
    return read_roofline(config).seconds(workload.lengths, bandwidth, flops)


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
