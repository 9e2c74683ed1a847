"""Times the load of a checkpoint in the page cache onto a GPU, at the llama-8b shape.

    python -m benchmarks.loading.gpu_load_time [--folder DIR]

It writes 16 GB of safetensors into the folder, unless they are there. Each load has a new process.
"""

import argparse
import json
import math
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common.models import LLAMA_8B
from tandem.core.config import EngineConfig
from tandem.core.progress import Progress
from tandem.engine.engine_spec import prepare_spec
from tandem.engine.setup import load_engine
from tandem.models.registry import read_architecture

SHARDS = 4
LOADS: dict[str, dict[str, object]] = {
    "paddle": {"tensor_library": "paddle"},
    "torch": {"tensor_library": "torch"},
    "paddle, wint4": {"tensor_library": "paddle", "quantization": "wint4"},
    "paddle, dummy": {"tensor_library": "paddle", "load_format": "dummy"},
}


def write_checkpoint(folder: Path) -> None:
    """By hand, since safetensors' writer for NumPy has no bfloat16."""
    shutil.copy(LLAMA_8B, folder / "config.json")
    shapes = list(read_architecture(folder).weight_shapes().items())
    noise = np.random.default_rng(0).standard_normal(1 << 24, np.float32) / 64
    data = (noise.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    for shard in range(SHARDS):
        header, end = {}, 0
        for name, shape in shapes[shard::SHARDS]:
            offsets = [end, end := end + 2 * math.prod(shape)]
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        with (folder / f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for remaining in range(end, 0, -len(data)):
                file.write(data[:remaining])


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
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if not (folder / "config.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_checkpoint(folder)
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
