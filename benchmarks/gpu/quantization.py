"""Times the standard workloads at the llama-8b shape with each quantization.

python -m benchmarks.gpu.quantization [--workloads single mixed] [--kinds bfloat16 wint4]
"""

import argparse
import gc
import random
import shutil
import tempfile
from pathlib import Path

from benchmarks.common.models import LLAMA_8B, QUANTIZATIONS
from benchmarks.common.workloads import RUNS, time_workload, workloads
from tandem import LLM


def measure_rates(kind: str, names: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(LLAMA_8B, Path(folder) / "config.json")
        llm = LLM(
            folder,
            load_format="dummy",
            device="cuda",
            tensor_library="torch",
            **QUANTIZATIONS[kind],
        )
    rng, rates = random.Random(0), []
    for name in names:
        workload = workloads()[name]
        tokens = sum(lengths[name != "prefill"] for lengths in workload.lengths)
        rates.append(tokens / min(time_workload(llm, workload, 128256, rng) for _ in range(RUNS)))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads(), default=list(workloads()))
    parser.add_argument("--kinds", nargs="+", choices=QUANTIZATIONS, default=list(QUANTIZATIONS))
    options = parser.parse_args()
    print(f"Tokens a second, and over the first row's. Best of {RUNS} runs.\n")
    print(
        f"| | {' | '.join(options.workloads)} |\n" + "| --- " * (len(options.workloads) + 1) + "|"
    )
    baseline: list[float] = []
    for kind in options.kinds:
        rates = measure_rates(kind, options.workloads)
        baseline = baseline or rates
        cells = (
            f"{rate:,.0f} ({rate / base:.2f})" for rate, base in zip(rates, baseline, strict=True)
        )
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)
        gc.collect()  # the next model needs this one's memory


if __name__ == "__main__":
    main()
