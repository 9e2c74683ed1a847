"""Measures the simulator's step costs on one GPU, and records real runs to check it against.

python -m benchmarks.simulator.measure TRACES --out benchmarks/simulator/h100.json
"""

import argparse
import asyncio
import json
import random
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.common.http_client import Client, with_client
from benchmarks.common.models import LLAMA_8B, model_folder, save_word_tokenizer
from benchmarks.common.server import serve_command, start_server
from benchmarks.gpu.step_costs import SHAPES, TRACES, load_shape, print_errors, time_trace
from benchmarks.simulator.measurements import Measurements, Run, ServedRequest
from benchmarks.simulator.traffic import CHAT, DOCUMENTS, WRITING, Shifting
from tandem.commands.plan.simulator.hardware import GpuProfile
from tandem.commands.plan.simulator.workload import Arrival, Turn
from tandem.core.step_costs import StepCostModel
from tandem.engine.step_profiler import StepProfiler

PHASES = (WRITING, CHAT, DOCUMENTS)  # the longest answers first, so that the run ends soon
RATE, SECONDS = 16, 18
LONE_TURNS = [Turn(prompt, 16) for prompt in (512, 2048, 4096, 8000) for _ in range(7)]
_STALLED = 1.5  # times its prediction; such a step is noise, and is left out of the fit


def measure_profile(shape: str, traces: Path) -> tuple[str, GpuProfile]:
    """The costs are fitted to the steps of real traffic, and to those that only a prefill actor
    or a full pool has. Also returns the GPU's name."""
    engine, timed = load_shape(shape, "cuda"), []
    for trace in TRACES:
        print_errors(shape, trace, steps := time_trace(engine, trace, traces))
        timed += steps
    limits, pool, budget = engine.scheduler.limits, engine.pool, engine.scheduler.step_budget
    assert budget and pool.device.gpu
    profiler, sizes = StepProfiler(engine.runner, pool, limits), budget.costs.sizes
    probes = [
        *(profiler.prompt(0, size) for size in sizes[1:]),
        *(profiler.prompt(32768, size) for size in (128, 512, 2048, 8192)),
        *(profiler.decode(rows, context) for rows in (8, 64, 256) for context in (128, 32768)),
    ]
    usual = [(s.work, s.measured) for s in timed if s.measured < _STALLED * s.predicted]
    costs = StepCostModel.fit([*usual, *probes * 10], sizes, budget.costs.min_chunk)
    return pool.device.gpu.name, GpuProfile(
        costs,
        pool_tokens=pool.num_blocks * limits.block_size,
        block_size=limits.block_size,
        token_bytes=pool.layout.block_bytes // limits.block_size,
        max_rows=limits.max_rows,
    )


async def serve(arrivals: Sequence[Arrival], vocab: int, client: Client) -> list[ServedRequest]:
    def prompt_of(length: int) -> list[int]:
        return random.choices(range(vocab), k=length)

    await asyncio.gather(*(client.stream(prompt_of(512), 4) for _ in range(16)))
    prompts = [[prompt_of(turn.prompt) for turn in arrival.turns] for arrival in arrivals]
    start, served = time.perf_counter(), []

    async def send(arrival: Arrival, own_prompts: list[list[int]]) -> None:
        await asyncio.sleep(start + arrival.at - time.perf_counter())
        for turn, prompt in zip(arrival.turns, own_prompts, strict=True):
            stream = await client.stream(prompt, turn.output)
            chunks, gap = stream.arrivals, np.quantile(stream.gaps or [0], 0.99, method="higher")
            times = stream.sent, chunks[0], chunks[:2][-1], chunks[-1], start + float(gap)
            at, first, second, end, p99 = (round(when - start, 4) for when in times)
            served.append(ServedRequest(at, first, second, end, p99, turn.prompt, turn.output))

    await asyncio.gather(*map(send, arrivals, prompts))
    return sorted(served)


def record_runs(prefill: int) -> list[Run]:
    """Two actors on one GPU slow each other down, so they get only one request at a time."""
    shape = json.loads(LLAMA_8B.read_text())
    loads = {0: [Arrival(0, LONE_TURNS)]}
    if not prefill:
        loads[RATE] = list(Shifting(PHASES).arrivals(RATE, SECONDS))
    with model_folder(shape) as folder:
        save_word_tokenizer(folder, vocab := shape["vocab_size"])
        with start_server(serve_command(folder, f"--prefill={prefill}")) as server:
            return [
                Run(prefill, rate, with_client(server.url, partial(serve, arrivals, vocab)))
                for rate, arrivals in loads.items()
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder of the traces")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    profiles = {}
    for shape in SHAPES:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # its exit frees the GPU
            card, profiles[shape] = process.submit(measure_profile, shape, options.traces).result()
    measured = Measurements(card, profiles)
    for prefill in 0, 1:
        measured.save(options.out)
        measured.runs.extend(record_runs(prefill))
    measured.save(options.out)


if __name__ == "__main__":
    main()
