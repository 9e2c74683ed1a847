"""Times the standard workloads at the llama-8b shape with each quantization.

python -m benchmarks.gpu.quantization [--workloads single mixed] [--kinds bfloat16 wint4]
"""

import argparse
import gc
import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.gpu.roofline import workloads
from benchmarks.gpu.throughput import RUNS, SHAPES, run_seconds
from tandem import LLM

KINDS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "wint8": {"quantization": "wint8"},
    "wint4": {"quantization": "wint4"},
    "int8-kv": {"kv_cache_dtype": "int8"},
}


def rates(kind: str, names: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(SHAPES / "llama-8b.json", Path(folder) / "config.json")
        llm = LLM(folder, load_format="dummy", device="cuda", tensor_library="torch", **KINDS[kind])
    rng, found = random.Random(0), []
    for name in names:
        load = workloads()[name]
        tokens = sum(lengths[name != "prefill"] for lengths in load.lengths)
        found.append(tokens / min(run_seconds(llm, load, 128256, rng) for _ in range(RUNS)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads(), default=list(workloads()))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    options = parser.parse_args()
    print(f"Tokens a second, and over the first row's. Best of {RUNS} runs.\n")
    print(
        f"| | {' | '.join(options.workloads)} |\n" + "| --- " * (len(options.workloads) + 1) + "|"
    )
    first: list[float] = []
    for kind in options.kinds:
        found = rates(kind, options.workloads)
        first = first or found
        cells = (
            f"{rate:,.0f} ({rate / base:.2f})" for rate, base in zip(found, first, strict=True)
        )
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)
        gc.collect()  # the next model needs this one's memory


if __name__ == "__main__":
    main()
