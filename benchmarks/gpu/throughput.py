"""Times the four standard workloads through tandem.LLM, against this GPU's roofline.

python -m benchmarks.gpu.throughput [--shapes llama-8b] [--workloads single mixed] [--deterministic]
    [--tensor-library paddle] [--runs 1]
"""

import argparse
import gc
import json
import random
import shutil
import tempfile
from pathlib import Path

from benchmarks.common.models import SHAPES, STANDARD_SHAPES
from benchmarks.common.workloads import RUNS, WARM_UP, time_workload, workloads
from benchmarks.gpu.roofline import measure_ceilings, roofline_seconds
from tandem import LLM


def measure(shape: str, options: argparse.Namespace, bandwidth: float, flops: float) -> None:
    config, rng = json.loads((SHAPES / f"{shape}.json").read_text()), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(SHAPES / f"{shape}.json", Path(folder) / "config.json")
        llm = LLM(
            folder,
            load_format="dummy",
            device="cuda",
            tensor_library=options.tensor_library,
            deterministic=options.deterministic,
        )
    time_workload(llm, WARM_UP, vocab := config["vocab_size"], rng)
    for name in options.workloads:
        workload = workloads()[name]
        seconds = min(time_workload(llm, workload, vocab, rng) for _ in range(options.runs))
        side, unit = (0, "in") if name == "prefill" else (1, "out")
        rate = sum(lengths[side] for lengths in workload.lengths) / seconds
        share = roofline_seconds(config, workload, bandwidth, flops) / seconds
        print(f"| {shape} | {name} | {rate:,.0f} {unit} | {share:.2f} |", flush=True)


def main() -> None:
    import torch

    shapes, names = sorted(path.stem for path in SHAPES.glob("*.json")), list(workloads())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=STANDARD_SHAPES)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--tensor-library", choices=["paddle", "torch"])
    parser.add_argument("--runs", type=int, default=RUNS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU and a CUDA build of PyTorch")

    bandwidth, flops = measure_ceilings()
    torch.cuda.empty_cache()
    gpu = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    print(f"{gpu}: {bandwidth / 1e12:.2f} TB/s, {flops / 1e12:.0f} TFLOP/s")
    print(f"Best of {options.runs} runs.\n")
    print("| shape | workload | tokens/s | share |")
    print("| --- " * 4 + "|")
    for shape in options.shapes:
        measure(shape, options, bandwidth, flops)
        gc.collect()  # the next model needs this one's memory


if __name__ == "__main__":
    main()
