"""Times the load of a checkpoint in the page cache onto a GPU, at the llama-8b shape.

    python -m benchmarks.loading.gpu_load_time [--folder DIR]

It writes 16 GB of safetensors into the folder, unless they are there. Each load has a new process.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common.models import LLAMA_8B
from benchmarks.loading.random_checkpoint import checkpoint_folder
from tandem.core.config import EngineConfig
from tandem.core.progress import Progress
from tandem.engine.setup import load_engine
from tandem.engine.spec_resolution import prepare_spec

LOADS: dict[str, dict[str, object]] = {
    "paddle": {"tensor_library": "paddle"},
    "torch": {"tensor_library": "torch"},
    "paddle, wint4": {"tensor_library": "paddle", "quantization": "wint4"},
    "paddle, dummy": {"tensor_library": "paddle", "load_format": "dummy"},
}


def measure(folder: Path, load: str) -> None:
    times: list[float] = []
    start = time.perf_counter()
    spec = prepare_spec(EngineConfig.model_validate({"model": str(folder)} | LOADS[load]))
    spec.backend.open(1)  # imports the library, and makes the CUDA context
    opened = time.perf_counter()

    def record_time(progress: Progress) -> None:
        times.append(time.perf_counter())

    load_engine(spec, report=record_time)
    ready, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    parts = (opened - start, times[-1] - opened, ready - times[-1], ready - start, peak)
    print(f"| {load} | {' | '.join(f'{part:.1f}' for part in parts)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--only", choices=LOADS, help="One load, in this process.")
    options = parser.parse_args()
    with checkpoint_folder(LLAMA_8B, options.folder) as folder:
        if options.only:
            return measure(folder, options.only)
        print("| load | import and context, s | weights, s | pool and graphs, s | all, s | GiB |")
        print("| --- " * 6 + "|", flush=True)
        for load in LOADS:
            command = [sys.executable, "-m", "benchmarks.loading.gpu_load_time"]
            subprocess.run([*command, "--folder", str(folder), "--only", load], check=True)
    return None


if __name__ == "__main__":
    main()
