"""Simulates the default roles against the best-tuned colocated pool.

python -m benchmarks.simulator TRACES [--workloads mooncake] [--shapes 70b] [--gpus 8 64]

Each size seeds the searches of the next, so give them in rising order.
"""

import argparse
import gc
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import mean

from benchmarks.simulator.measurements import Measurements, shapes_of
from benchmarks.simulator.replay import compare
from benchmarks.simulator.traffic import load_workload
from tandem.commands.plan.simulator.experiment import ATTAINMENT, Experiment, Limits, Outcome, Setup
from tandem.commands.plan.simulator.hardware import Hardware
from tandem.commands.plan.simulator.rate_search import RATE_STEP, Candidate, RateSearch
from tandem.core.step_costs import StepWork

DEFAULT_ROLES = Setup(prefill_share=0.5)
COLOCATED = Setup()  # with steps sized by time
CHUNKS = (64, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048)
GAP_LIMITS = {"8b": (50, 20), "70b": (100, 30)}  # ms
WORKLOADS = {  # the limit on a first token for each shape, and the shortest run, in seconds
    "azure-conversations": ({"8b": 1, "70b": 2}, 40),
    "azure-code": ({"8b": 1, "70b": 2}, 30),
    "shifting": ({"8b": 1, "70b": 2}, 120),
    "mooncake": ({"8b": 10, "70b": 10}, 120),
    "agents": ({"8b": 10, "70b": 10}, 240),
}
_CHUNKS_KEPT = 3  # the most promising, for the next size


def compare_sizes(experiment: Experiment, sizes: list[int]) -> Iterator[str]:
    """The last cells of a row, for each size."""
    costs, limit = experiment.hardware.profile.costs, experiment.limits.gap
    chunks = [n for n in CHUNKS if costs.seconds(StepWork(n)) < limit]
    ours, jump, lead = Candidate(DEFAULT_ROLES, _first_level(experiment)), 16, 0
    for gpus in sizes:
        runs = _Runs(replace(experiment, gpus=gpus))
        search = RateSearch(runs.sustains)
        ours = search.highest(ours, jump)
        by_time = search.highest(Candidate(COLOCATED, ours.level - lead))
        best = search.best(by_time, (Setup(chunk=chunk) for chunk in chunks))
        theirs, rate = (gpus * candidate.rate_per_gpu for candidate in (best, ours))
        ratio = f"{rate / theirs:.2f}" if theirs else "-"
        share = runs.outcomes[ours].prefill_share if rate else 0
        tuned = best.setup.chunk or "by time"
        yield f"{gpus} | {theirs:,.4g} ({tuned}) | {rate:,.4g} | {ratio} | {share:.0%}"
        jump, lead = 4, ours.level - by_time.level
        chunks = sorted(chunks, key=runs.promise_of, reverse=True)[:_CHUNKS_KEPT]


class _Runs:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self.outcomes: dict[Candidate, Outcome] = {}

    def sustains(self, candidate: Candidate) -> bool:
        began, rate = time.process_time(), self._experiment.gpus * candidate.rate_per_gpu
        outcome = self.outcomes[candidate] = self._experiment.run(candidate.setup, rate)
        gc.collect()
        spent = time.process_time() - began
        print(f"{candidate.setup} at {rate:,.2f}: {outcome} ({spent:.0f} s)", file=sys.stderr)
        return outcome.within >= ATTAINMENT

    def promise_of(self, chunk: int) -> tuple[int, float]:
        """The chunk's highest level, which only a better chunk gets to, and how it did there."""
        tried = [(c.level, o.within) for c, o in self.outcomes.items() if c.setup.chunk == chunk]
        return max(tried)


def _first_level(experiment: Experiment) -> int:
    """The rate at which prompts would take half of the time."""
    hardware, step = experiment.hardware, StepWork(4096)
    prompts = [arrival.turns[0].prompt for arrival in experiment.workload.arrivals(1000, 1)]
    rate = step.tokens / hardware.profile.costs.seconds(step) / mean(prompts) / hardware.gpus
    return round(math.log(rate / 2, RATE_STEP))


def print_error(hardware: Hardware, measured: Measurements) -> None:
    print(f"The simulator against real runs on one {measured.card}:\n")
    print("| actors | requests a second | figure | real | simulated |\n" + "| --- " * 5 + "|")
    for run in measured.runs:
        actors, rate = "split" if run.prefill else "colocated", run.rate or "one at a time"
        for name, real, ours in compare(hardware, run):
            print(f"| {actors} | {rate} | {name} | {real:,.1f} | {ours:,.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder of the traces")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--shapes", nargs="+", choices=GAP_LIMITS, default=list(GAP_LIMITS))
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--gap-ms", type=float, nargs="+", help="default: two for each shape")
    parser.add_argument("--measured", type=Path, default=Path(__file__).with_name("h100.json"))
    parser.add_argument(
        "--split-attention",
        action="store_true",
        help="as if a short chunk's attention kept the whole GPU busy, which today's does not",
    )
    options = parser.parse_args()
    shapes = shapes_of(measured := Measurements.load(options.measured))
    if min(options.gpus) < (least := 2 * max(shapes[shape].gpus for shape in options.shapes)):
        parser.error(f"--gpus has {min(options.gpus)}, but a split needs {least} at least")
    print_error(shapes["8b"], measured)
    print(
        f"\nSIMULATED requests a second at which {ATTAINMENT:.0%} meet both limits. "
        f"Rates are {RATE_STEP - 1:.0%} apart.\n\n"
        "| workload | shape | first token, s | p99 gap, ms | GPUs | colocated (chunk) "
        "| default roles | ratio | prefill actors |\n" + "| --- " * 9 + "|"
    )
    gc.disable()  # it would walk the requests in flight again and again; each run ends with one
    for name, shape in product(options.workloads, options.shapes):
        workload, (first_token, seconds) = load_workload(name, options.traces), WORKLOADS[name]
        hardware = (
            shapes[shape].with_split_attention() if options.split_attention else shapes[shape]
        )
        for gap_ms in options.gap_ms or GAP_LIMITS[shape]:
            limits = Limits(first_token[shape], gap_ms / 1e3)
            experiment = Experiment(hardware, 0, workload, limits, seconds)
            for cells in compare_sizes(experiment, options.gpus):
                print(f"| {name} | {shape} | {limits[0]} | {gap_ms:g} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
