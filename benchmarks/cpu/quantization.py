"""Times the CPU workloads through tandem.LLM with each quantization, on dummy weights.

python -m benchmarks.cpu.quantization [--shape FILE] [--workloads single prefill] [--kinds wint4]
"""

import argparse
import json
import os
import random
from pathlib import Path

from benchmarks.common.models import SHAPES, model_folder
from benchmarks.common.workloads import Workload, time_workload
from benchmarks.cpu.throughput import WORKLOADS
from tandem import LLM
from tandem.models.quantization.rounding import ROUNDED_FORMATS


def measure_rates(llms: list[LLM], name: str, vocab: int, runs: int) -> list[float]:
    """The models take turns, so that a drift in the machine's speed falls on all alike."""
    clients, prompt, output = WORKLOADS[name]
    workload, rng = Workload(0.0, [(prompt, output)] * clients), random.Random(name)
    seconds = [[time_workload(llm, workload, vocab, rng) for llm in llms] for _ in range(runs)]
    tokens = clients * (prompt if name == "prefill" else output)
    return [tokens / min(own) for own in zip(*seconds, strict=True)]


def main() -> None:
    parser, kinds = argparse.ArgumentParser(description=__doc__), list(ROUNDED_FORMATS)
    default_shape = SHAPES / "qwen3-0.6b.json"
    parser.add_argument("--shape", type=Path, default=default_shape, help="a config.json")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    config = json.loads(options.shape.read_text())
    with model_folder(config) as folder:
        llms = [
            LLM(
                folder,
                load_format="dummy",
                device="cpu",
                quantization=kind,
                max_model_len=2048,
                num_blocks=256,
            )
            for kind in (None, *options.kinds)
        ]
    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores. Tokens a second, and over bfloat16's. Best of {options.runs} runs.\n")
    print(f"| workload | bfloat16 | {' | '.join(options.kinds)} |")
    print("| --- " * (len(llms) + 1) + "|")
    for name in options.workloads:
        base, *rates = measure_rates(llms, name, config["vocab_size"], options.runs)
        cells = " | ".join(f"{rate:.1f} ({rate / base:.2f})" for rate in rates)
        print(f"| {name} | {base:.1f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
