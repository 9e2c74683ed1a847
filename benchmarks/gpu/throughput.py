"""Times the four standard workloads through tandem.LLM, against this GPU's roofline.

python -m benchmarks.gpu.throughput [--shapes llama-8b] [--workloads single mixed] [--deterministic]
    [--deterministic-cost] [--tensor-library paddle] [--runs 1] [--vllm PYTHON] [--together]
"""

import argparse
import gc
import json
import random
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from benchmarks.common.models import SHAPES, STANDARD_SHAPES, model_folder
from benchmarks.common.workloads import RUNS, WARM_UP, Workload, time_workload, workloads
from benchmarks.gpu.roofline import measure_ceilings, read_roofline, roofline_seconds
from benchmarks.gpu.vllm_peer import start_vllm
from tandem import LLM

Seconds = dict[str, float]  # by workload
_KV_MARGIN = 1.1  # for blocks that are partly filled


def read_shape(shape: str) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((SHAPES / f"{shape}.json").read_text())
    return config


def best_seconds(seconds: Callable[[Workload], float], options: argparse.Namespace) -> Seconds:
    """A workload of under a second is timed at least twice."""
    seconds(WARM_UP)
    best = {}
    for name in options.workloads:
        first = seconds(workload := workloads()[name])
        more = max(options.runs - 1, first < 1)
        best[name] = min([first, *(seconds(workload) for _ in range(more))])
    return best


def time_tandem(shape: str, options: argparse.Namespace, deterministic: bool) -> Seconds:
    import torch

    gc.collect()  # this model needs the last one's memory
    torch.cuda.empty_cache()
    with model_folder(config := read_shape(shape)) as folder:
        llm = LLM(
            folder,
            load_format="dummy",
            device="cuda",
            tensor_library=options.tensor_library,
            deterministic=deterministic,
        )
    vocab, rng = config["vocab_size"], random.Random(0)
    return best_seconds(lambda workload: time_workload(llm, workload, vocab, rng), options)


def needed_kv_bytes(config: dict[str, Any], names: Sequence[str]) -> int:
    """Enough that no request of these workloads waits."""
    roofline = read_roofline(config)
    held = (
        sum(roofline.cache_bytes(prompt + step) for prompt, output in lengths if output >= step)
        for lengths in (workloads()[name].lengths for name in names)
        for step in {output for _, output in lengths}
    )
    least = roofline.cache_bytes(config["max_position_embeddings"])
    return int(_KV_MARGIN * max(least, *held))


def time_vllm(options: argparse.Namespace) -> dict[str, Seconds]:
    """By shape."""
    times: dict[str, Seconds] = {}
    for shapes in [options.shapes] if options.together else ([each] for each in options.shapes):
        with ExitStack() as stack:
            peers = {}
            for shape in shapes:
                config = read_shape(shape)
                kv_bytes = needed_kv_bytes(config, options.workloads) if options.together else None
                peers[shape] = stack.enter_context(start_vllm(options.vllm, config, kv_bytes))
            for seconds in peers.values():  # so that none still starts while another is timed
                seconds(WARM_UP)
            times |= {shape: best_seconds(seconds, options) for shape, seconds in peers.items()}
    return times


def report(
    shape: str, options: argparse.Namespace, peer: Seconds | None, ceilings: tuple[float, float]
) -> None:
    own = time_tandem(shape, options, options.deterministic)
    exact = time_tandem(shape, options, deterministic=True) if options.deterministic_cost else None
    for name, seconds in own.items():
        workload = workloads()[name]
        side, unit = (0, "in") if name == "prefill" else (1, "out")
        tokens = sum(lengths[side] for lengths in workload.lengths)
        share = roofline_seconds(read_shape(shape), workload, *ceilings) / seconds
        row = f"| {shape} | {name} | {tokens / seconds:,.0f} {unit} | {share:.3f} |"
        if peer:
            row += f" {tokens / peer[name]:,.0f} | {peer[name] / seconds:.3f} |"
        if exact:
            row += f" {seconds / exact[name]:.1%} |"
        print(row, flush=True)


def main(description: str | None = __doc__, **defaults: Any) -> None:
    import torch

    shapes, names = sorted(path.stem for path in SHAPES.glob("*.json")), list(workloads())
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=STANDARD_SHAPES)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--tensor-library", choices=["paddle", "torch"])
    parser.add_argument("--runs", type=int, default=RUNS)
    parser.add_argument(
        "--vllm", type=shlex.split, metavar="PYTHON", help="one that has vLLM, which is timed first"
    )
    parser.add_argument(
        "--together",
        action="store_true",
        help="start vLLM for all shapes at once, each with only the KV cache that it needs",
    )
    parser.add_argument(
        "--deterministic-cost",
        action=argparse.BooleanOptionalAction,
        help="also time Tandem with --deterministic",
    )
    parser.set_defaults(**defaults)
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
    columns += ["kept with --deterministic"] if options.deterministic_cost else []
    peer = time_vllm(options) if options.vllm else {}
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    for shape in options.shapes:
        report(shape, options, peer.get(shape), (bandwidth, flops))


if __name__ == "__main__":
    main()
