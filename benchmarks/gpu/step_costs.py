"""The cost model's error, on the steps of an engine at which public traces arrive.

python -m benchmarks.gpu.step_costs TRACES [--shape llama-8b]
"""

import argparse
import json
import random
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.common.models import LLAMA_8B, model_folder
from benchmarks.simulator.traffic import load_workload
from tandem import SamplingParams
from tandem.commands.plan.simulator.workload import Arrival
from tandem.core.config import DeviceName, ServeConfig
from tandem.core.request import RequestLimits
from tandem.engine.engine import Engine
from tandem.engine.setup import load_engine
from tandem.engine.spec_resolution import prepare_spec
from tandem.engine.step_timer import TimedStep

_LLAMA_8B = json.loads(LLAMA_8B.read_text()) | {"max_position_embeddings": 131072}
SHAPES = {
    "llama-8b": _LLAMA_8B,
    # What one of four tensor-parallel ranks computes of Llama 3's 70B model.
    "llama-70b-rank": _LLAMA_8B
    | {
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "intermediate_size": 28672 // 4,
        "num_attention_heads": 64 // 4,
        "num_key_value_heads": 8 // 4,
        "head_dim": 128,
        "vocab_size": 128256 // 4,
    },
}
TRACES = ("azure-conversations", "mooncake")
SECONDS = 10  # of each
_PROMPT_SHARE = 0.5  # of the device's time, which sets the rate


def load_shape(shape: str, device: DeviceName) -> Engine:
    with model_folder(SHAPES[shape]) as folder:
        config = ServeConfig(model=folder, load_format="dummy", device=device, prefill=0)
        return load_engine(prepare_spec(config))


def time_trace(engine: Engine, name: str, folder: Path) -> list[TimedStep]:
    workload, budget = load_workload(name, folder), engine.scheduler.step_budget
    assert budget
    prompts = [arrival.turns[0].prompt for arrival in workload.arrivals(100, 1)]
    step = budget.fill_alone([(0, budget.max_tokens)])
    rate = _PROMPT_SHARE * step.tokens / budget.costs.seconds(step) / np.mean(prompts)
    return list(_serve(engine, workload.arrivals(float(rate), SECONDS)))


def _serve(engine: Engine, arrivals: Iterable[Arrival]) -> Iterator[TimedStep]:
    scheduler, vocab = engine.scheduler, engine.runner.model.vocab_size
    pool_tokens = engine.pool.num_blocks * scheduler.limits.block_size
    limits = RequestLimits(vocab, frozenset(), scheduler.limits.max_length, pool_tokens)
    due = deque(
        (at, limits.make_request(random.choices(range(vocab), k=turn.prompt), params))
        for at, [turn] in arrivals
        for params in [SamplingParams(temperature=0, max_tokens=turn.output)]
    )
    start, latest = time.monotonic(), engine.timer.latest
    while (now := time.monotonic() - start) < SECONDS:
        while due and due[0][0] <= now:
            scheduler.add(due.popleft()[1])
        for sequence in scheduler.admit():
            scheduler.start(sequence)
        engine.step()
        if engine.timer.latest and engine.timer.latest is not latest:
            yield (latest := engine.timer.latest)
    for sequence in [*scheduler.waiting, *scheduler.running]:
        scheduler.end(sequence)
    while engine.step() is not None:
        pass


def print_errors(shape: str, trace: str, steps: list[TimedStep]) -> None:
    for kind, has_prompts in ("decode", False), ("with prompts", True):
        errors = [
            abs(s.predicted / s.measured - 1) for s in steps if bool(s.work.span) == has_prompts
        ]
        figures = [f"{q:.1%}" for q in np.quantile(errors or [np.nan], [0.5, 0.9, 0.99])]
        print(f"| {shape} | {trace} | {len(errors):,} {kind} | {' | '.join(figures)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder of the traces")
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    options = parser.parse_args()
    engine = load_shape(options.shape, "cuda")
    print("| shape | trace | steps | median error | p90 | p99 |\n" + "| --- " * 6 + "|")
    for trace in TRACES:
        print_errors(options.shape, trace, time_trace(engine, trace, options.traces))


if __name__ == "__main__":
    main()
