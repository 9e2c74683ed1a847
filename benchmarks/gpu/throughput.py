"""Times the four standard workloads through tandem.LLM, against this GPU's roofline.

python -m benchmarks.gpu.throughput [--shapes llama-8b] [--workloads single mixed] [--deterministic]
    [--tensor-library paddle] [--runs 1] [--vllm VENV/bin/python]
"""

import argparse
import gc
import json
import random
import shlex
from collections.abc import Callable
from typing import Any

from benchmarks.common.models import SHAPES, STANDARD_SHAPES, model_folder
from benchmarks.common.workloads import RUNS, WARM_UP, Workload, time_workload, workloads
from benchmarks.gpu.roofline import measure_ceilings, roofline_seconds
from benchmarks.gpu.vllm_peer import start_vllm
from tandem import LLM


def best_seconds(
    seconds: Callable[[Workload], float], options: argparse.Namespace
) -> dict[str, float]:
    seconds(WARM_UP)
    return {
        name: min(seconds(workloads()[name]) for _ in range(options.runs))
        for name in options.workloads
    }


def time_tandem(config: dict[str, Any], options: argparse.Namespace) -> dict[str, float]:
    with model_folder(config) as folder:
        llm = LLM(
            folder,
            load_format="dummy",
            device="cuda",
            tensor_library=options.tensor_library,
            deterministic=options.deterministic,
        )
    vocab, rng = config["vocab_size"], random.Random(0)
    return best_seconds(lambda workload: time_workload(llm, workload, vocab, rng), options)


def measure(shape: str, options: argparse.Namespace, bandwidth: float, flops: float) -> None:
    config, peer = json.loads((SHAPES / f"{shape}.json").read_text()), {}
    if options.vllm:
        with start_vllm(options.vllm, config) as time_vllm:
            peer = best_seconds(time_vllm, options)
    for name, seconds in time_tandem(config, options).items():
        workload = workloads()[name]
        side, unit = (0, "in") if name == "prefill" else (1, "out")
        tokens = sum(lengths[side] for lengths in workload.lengths)
        share = roofline_seconds(config, workload, bandwidth, flops) / seconds
        row = f"| {shape} | {name} | {tokens / seconds:,.0f} {unit} | {share:.2f} |"
        if peer:
            row += f" {tokens / peer[name]:,.0f} | {peer[name] / seconds:.3f} |"
        print(row, flush=True)


def main() -> None:
    import torch

    shapes, names = sorted(path.stem for path in SHAPES.glob("*.json")), list(workloads())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=STANDARD_SHAPES)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--tensor-library", choices=["paddle", "torch"])
    parser.add_argument("--runs", type=int, default=RUNS)
    parser.add_argument(
        "--vllm", type=shlex.split, metavar="PYTHON", help="one that has vLLM, which is timed first"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU and a CUDA build of PyTorch")

    bandwidth, flops = measure_ceilings()
    torch.cuda.empty_cache()
    gpu = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    print(f"{gpu}: {bandwidth / 1e12:.2f} TB/s, {flops / 1e12:.0f} TFLOP/s")
    print(f"Best of {options.runs} runs.\n")
    columns = ["shape", "workload", "tokens/s", "share"]
    columns += ["vLLM's tokens/s", "ratio"] if options.vllm else []
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    for shape in options.shapes:
        measure(shape, options, bandwidth, flops)
        gc.collect()  # the next model needs this one's memory
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
