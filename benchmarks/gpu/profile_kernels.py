"""Shows where a GPU's time goes in one of the standard workloads, kernel by kernel.

python -m benchmarks.gpu.profile_kernels [--shape llama-8b] [--workload single] [--trace FILE]

A kernel that is launched early counts its wait for those before it, so each kernel is charged only
from the end of the one before.
"""

import argparse
import json
import random
import re
from collections import Counter
from collections.abc import Iterable

from benchmarks.common.models import SHAPES, model_folder
from benchmarks.common.workloads import time_workload, workloads
from tandem import LLM

_KERNELS_SHOWN = 20


def charge(spans: Iterable[tuple[float, float, str]]) -> Counter[str]:
    """The time by name, from spans of (start, end, name) that may overlap."""
    times: Counter[str] = Counter()
    last_end = 0.0
    for start, end, name in sorted(spans, key=lambda span: span[1]):
        times[name] += round(1000 * (end - max(start, last_end)))  # from microseconds to ns
        last_end = end
    return times


def main() -> None:
    from torch.profiler import DeviceType, ProfilerActivity, profile

    parser = argparse.ArgumentParser(description=__doc__)
    shapes = sorted(path.stem for path in SHAPES.glob("*.json"))
    parser.add_argument("--shape", choices=shapes, default="llama-8b")
    parser.add_argument("--workload", choices=list(workloads()), default="single")
    parser.add_argument("--trace", help="a file for the timeline, in Chrome's trace format")
    options = parser.parse_args()

    config = json.loads((SHAPES / f"{options.shape}.json").read_text())
    with model_folder(config) as folder:
        llm = LLM(folder, load_format="dummy", device="cuda", tensor_library="torch")
    run = (llm, workloads()[options.workload], config["vocab_size"], random.Random(0))
    time_workload(*run)  # cuBLASLt's algorithms are chosen at first use
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        seconds = time_workload(*run)
    if options.trace:
        profiler.export_chrome_trace(options.trace)

    spans = [
        (event.time_range.start, event.time_range.end, _short_name(event.name))
        for event in profiler.events()
        if event.device_type == DeviceType.CUDA
    ]
    times, launches = charge(spans), Counter(name for _, _, name in spans)
    print(f"{seconds * 1e3:,.0f} ms in all, with the GPU busy for {times.total() / 1e6:,.0f} ms\n")
    print("| kernel | launches | ms | of the busy time |\n| --- | --- | --- | --- |")
    for name, time in times.most_common(_KERNELS_SHOWN):
        print(f"| {name} | {launches[name]:,} | {time / 1e6:,.1f} | {time / times.total():.1%} |")


def _short_name(signature: str) -> str:
    name = re.sub(r"^void |tandem::|\(anonymous namespace\)::", "", signature)
    return name.partition("(")[0][:70]


if __name__ == "__main__":
    main()
