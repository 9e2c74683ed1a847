"""Times the standard workloads at the llama-8b shape with each quantization.

python -m benchmarks.gpu.quantization [--workloads single mixed] [--kinds bfloat16 wint4] [--runs 1]
"""

import argparse
import gc
import json
import random
from typing import Any

from benchmarks.common.models import LLAMA_8B, QUANTIZATIONS, model_folder
from benchmarks.common.workloads import RUNS, WARM_UP, time_workload, workloads
from tandem import LLM

# As a checkpoint's config.json has them, under quantization_config.
CHECKPOINTS: dict[str, dict[str, Any]] = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    "fp8-blocks": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
}
KINDS = [*QUANTIZATIONS, *CHECKPOINTS]


def measure_rates(kind: str, names: list[str], runs: int) -> list[float]:
    config, flags = json.loads(LLAMA_8B.read_text()), QUANTIZATIONS.get(kind, {})
    if kind in CHECKPOINTS:
        config["quantization_config"] = CHECKPOINTS[kind]
    with model_folder(config) as folder:
        llm = LLM(folder, load_format="dummy", device="cuda", tensor_library="torch", **flags)
    rng, vocab, rates = random.Random(0), config["vocab_size"], []
    time_workload(llm, WARM_UP, vocab, rng)
    for name in names:
        workload = workloads()[name]
        tokens = sum(lengths[name != "prefill"] for lengths in workload.lengths)
        rates.append(tokens / min(time_workload(llm, workload, vocab, rng) for _ in range(runs)))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads(), default=list(workloads()))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--runs", type=int, default=RUNS)
    options = parser.parse_args()
    print(f"Tokens a second, and over the first row's. Best of {options.runs} runs.\n")
    print(
        f"| | {' | '.join(options.workloads)} |\n" + "| --- " * (len(options.workloads) + 1) + "|"
    )
    baseline: list[float] = []
    for kind in options.kinds:
        rates = measure_rates(kind, options.workloads, options.runs)
        baseline = baseline or rates
        cells = (
            f"{rate:,.0f} ({rate / base:.2f})" for rate, base in zip(rates, baseline, strict=True)
        )
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)
        gc.collect()  # the next model needs this one's memory


if __name__ == "__main__":
    main()
