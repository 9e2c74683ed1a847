"""Holds `tandem plan` against real starts on this GPU, with dummy weights.

python -m benchmarks.gpu.plan_error llama-8b gpt-oss-20b qwen3.5-9b [--rate-seconds 25]

The exit status is 1 if its memory is off by more than 5%, or its speed by more than 20%. Rows with
no bound show which part of a step the estimate has wrong.
"""

import argparse
import gc
import json
import random
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.common.models import model_folder, shape_file
from benchmarks.common.workloads import WARM_UP, Workload, random_prompt, time_workload
from tandem import LLM, SamplingParams
from tandem.commands.plan.flags import DEFAULT_TARGETS, PlanFlags
from tandem.commands.plan.gpus import GPUS, find_gpu
from tandem.commands.plan.layouts import Estimate
from tandem.commands.plan.machines import Machines
from tandem.commands.plan.model_source import open_model
from tandem.commands.plan.planner import make_plan
from tandem.commands.plan.rank_memory import RankMemory
from tandem.commands.plan.simulator.experiment import ATTAINMENT
from tandem.commands.plan.simulator.workload import poisson_times
from tandem.commands.plan.speed import GroupSpeed
from tandem.core.messages import Submit
from tandem.engine import setup
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.memory import choose_num_blocks

MEMORY_BOUND, SPEED_BOUND = 0.05, 0.2
TTFT_MS, ITL_MS = DEFAULT_TARGETS.values()
# Requests at once, and the tokens of each one's prompt and output.
DETAILS = [
    *((1, prompt, 1) for prompt in (128, 512, 2048, 8000)),
    *((rows, 4, 64) for rows in (4, 16, 64, 256)),
    *((16, 4096, output) for output in (1, 64)),
]


class Figure(NamedTuple):
    name: str
    planned: float
    real: float
    bound: float | None = None

    @property
    def holds(self) -> bool:
        return self.bound is None or abs(self.planned / self.real - 1) <= self.bound


def start(flags: PlanFlags, options: argparse.Namespace) -> tuple[LLM, int, int]:
    """Also returns what the driver said as the pool was sized: the bytes used, and the total."""
    seen: list[int] = []

    def choosing(*arguments: Any) -> int:
        _, _, device, _, free_before, _ = arguments
        free, total = device.memory()
        seen.extend((free_before - free, total))
        return choose_num_blocks(*arguments)

    settings = flags.serve_settings()
    if options.rate_seconds:  # a batch has no limits
        settings["target_itl_ms"] = ITL_MS
    with patch.object(setup, "choose_num_blocks", choosing):
        llm = LLM(str(flags.model), load_format="dummy", device=options.device, **settings)
    used, total = seen
    return llm, used, total


def time_requests(llm: LLM, spec: EngineSpec, count: int, prompt: int, output: int) -> float:
    """In ms. What is over quickly is timed twice."""
    load, vocab = Workload(0.6, [(prompt, output)] * count), spec.architecture.config.vocab_size
    if (seconds := time_workload(llm, load, vocab, random.Random())) < 0.3:
        seconds = min(seconds, time_workload(llm, load, vocab, random.Random()))
    return 1e3 * seconds


def speed_figures(
    llm: LLM, spec: EngineSpec, flags: PlanFlags, estimate: Estimate
) -> Iterator[Figure]:
    prompt, output, rows = flags.input_tokens, flags.output_tokens, spec.limits.max_rows
    first = time_requests(llm, spec, 1, prompt, 1)
    yield Figure("TTFT alone, ms", estimate.ttft_ms, first, SPEED_BOUND)
    gap = (time_requests(llm, spec, 1, prompt, output) - first) / (output - 1)
    yield Figure("ITL alone, ms", estimate.itl_ms or 0, gap, SPEED_BOUND)
    rate = 1e3 * rows * output / time_requests(llm, spec, rows, prompt, output)
    planned = estimate.batch_output_tokens_per_second or 0
    yield Figure("output tokens/s in a batch", planned, rate, SPEED_BOUND)


def share_within(llm: LLM, flags: PlanFlags, vocab: int, rate: float, seconds: float) -> float:
    """Of requests that come at random times, those that meet both limits."""
    params = SamplingParams(max_tokens=flags.output_tokens, ignore_eos=True)
    waiting = [
        (at, llm._completion_request(random_prompt(flags.input_tokens, vocab), params))
        for at in poisson_times(rate, seconds)
    ][::-1]
    times, began = {request.id: [at] for at, request in waiting}, time.perf_counter()
    while waiting or llm._engine.scheduler.admitted:
        while waiting and waiting[-1][0] <= time.perf_counter() - began:
            llm._local.role.handle(Submit(waiting.pop()[1]))
        llm._local.role.step()
        now = time.perf_counter() - began
        while llm._local.inbox.tokens:
            tokens = llm._local.inbox.tokens.popleft()
            times[tokens.request_id] += [now] * len(tokens.ids)
        if not waiting and not llm._engine.scheduler.admitted:
            llm._local.role.step()  # it admits any that still wait
    gaps = [1e3 * np.diff(each) for each in times.values()]
    return sum(each[0] <= TTFT_MS and np.quantile(each[1:], 0.99) <= ITL_MS for each in gaps) / max(
        len(gaps), 1
    )


def compare(shape: Path, flags: PlanFlags, options: argparse.Namespace) -> bool:
    if not (best := (plan := make_plan(flags)).best):
        print(f"| {shape.stem} | {plan.reason} |")
        return False
    with open_model(flags.checked_config()) as source:
        spec, gpu = source.resolve(), find_gpu(flags.gpu)
    memory, holds = RankMemory.of(spec, gpu), []

    def show(figure: Figure) -> None:
        name, planned, real, bound = figure
        verdict = "" if bound is None else f"{'within' if figure.holds else 'OVER'} {bound:.0%}"
        cells = f"{planned:,.2f} | {real:,.2f} | {planned / (real or 1) - 1:+.1%} | {verdict}"
        print(f"| {shape.stem} | {name} | {cells} |", flush=True)
        holds.append(figure.holds)

    llm, used, total = start(flags, options)
    pool, vocab = llm._engine.pool, spec.architecture.config.vocab_size
    real = replace(memory, num_blocks=pool.num_blocks, layout=pool.layout)
    show(Figure("the GPU's memory, MiB", gpu.total_bytes / 2**20, total / 2**20))
    name = f"weights ({memory.weights >> 20:,}) and buffers, MiB"
    show(
        Figure(name, (memory.weights + memory.buffers) / 2**20, max(used, 1) / 2**20, MEMORY_BOUND)
    )
    show(Figure("KV tokens", best.kv_tokens, real.tokens_held(flags.request_tokens), MEMORY_BOUND))
    time_workload(llm, WARM_UP, vocab, random.Random())
    for figure in speed_figures(llm, spec, flags, best.estimate):
        show(figure)
    for count, *pair in () if options.no_details else DETAILS:
        if sum(pair) <= spec.limits.max_length:
            lengths = [(pair[0], pair[1])] * count
            planned = (
                1e3 * GroupSpeed.of(spec, Machines(gpu), memory, lengths).run_at_once(lengths)[1]
            )
            name = f"{count} x ({pair[0]:,} + {pair[1]}) tokens, ms"
            show(Figure(name, planned, time_requests(llm, spec, count, *pair)))
    if options.rate_seconds and (rate := best.estimate.requests_per_second):
        # The real rate lies between these two if the plan's is within its bound.
        for tried, must_meet in (rate / (1 + SPEED_BOUND), True), (rate / (1 - SPEED_BOUND), False):
            share = share_within(llm, flags, vocab, tried, options.rate_seconds)
            holds.append((share >= ATTAINMENT) == must_meet)
            cells = f"{rate:,.2f} | {share:.0%} meet the limits at {tried:,.2f} | "
            print(
                f"| {shape.stem} | requests/s | {cells}| {'within' if holds[-1] else 'OVER'} 20% |"
            )
    return all(holds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", type=shape_file)
    parser.add_argument("--gpu", choices=GPUS, default="h100", help="the one that is here")
    parser.add_argument("--input-tokens", type=int, default=1024)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--max-num-seqs", type=int)
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--no-details", action="store_true")
    parser.add_argument(
        "--rate-seconds",
        type=float,
        help="also send random arrivals for so long; 25 shows an overload",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="cpu tries it")
    options = parser.parse_args()
    if options.output_tokens < 2:
        parser.error("--output-tokens must be 2 or more")
    given = {k: v for k, v in vars(options).items() if k in PlanFlags.__dataclass_fields__}
    print("| shape | figure | plan | real | error | |\n" + "| --- " * 6 + "|")
    results = []
    for shape in options.shapes:
        with model_folder(json.loads(shape.read_text())) as folder:
            results.append(compare(shape, PlanFlags(model=folder, **given), options))
        gc.collect()  # the next model needs this one's memory
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
