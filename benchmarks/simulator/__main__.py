"""Simulates the controller against a colocated pool and the best fixed split.

python -m benchmarks.simulator [--gpus 8 64 1024]

Each size seeds the searches of the next, so give them in rising order.
"""

import argparse
import gc
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

from benchmarks.simulator.engine import GpuProfile
from benchmarks.simulator.experiment import PHASE_SECONDS, PHASES, Setup, sustains
from benchmarks.simulator.measurements import Measurements
from benchmarks.simulator.rate_search import RATE_STEP, Candidate, RateSearch
from benchmarks.simulator.replay import latency_metrics, replay
from benchmarks.simulator.traffic import MAX_TPOT_SECONDS, MAX_TTFT_SECONDS, SLO_ATTAINMENT

BUDGETS = (512, 2048, 8192)  # tokens in a colocated step
FIRST_LEVEL = 105  # 8 requests a second for each GPU
LARGE = 256  # GPUs, from which phases are abridged and the searches are coarser
SHORT_PHASE_SECONDS = 40.0


@dataclass(frozen=True)
class Comparison:
    colocated: Candidate
    fixed: Candidate
    controller: Candidate


def compare(profile: GpuProfile, gpus: int, seed: Comparison | None, seconds: float) -> Comparison:
    def run(setup: Setup, rate: float) -> bool:
        began, passed = time.process_time(), sustains(profile, setup, rate, seconds)
        gc.collect()
        verdict, spent = "holds" if passed else "fails", time.process_time() - began
        print(f"{setup} {verdict} at {rate:,.1f} a second ({spent:.0f} s)", file=sys.stderr)
        return passed

    def guess(candidate: Candidate) -> Candidate:
        prefill = round(candidate.setup.prefill * gpus / candidate.setup.gpus)
        return Candidate(replace(candidate.setup, gpus=gpus, prefill=prefill), candidate.level)

    is_coarse = gpus >= LARGE and seed is not None
    search = RateSearch(run, stride=2 if is_coarse else 1)
    seed = seed or Comparison(
        Candidate(Setup(2, 0, token_budget=BUDGETS[0]), FIRST_LEVEL),
        Candidate(Setup(2, 1), FIRST_LEVEL),
        Candidate(Setup(2, 1, may_switch=True), FIRST_LEVEL),
    )
    colocated = search.highest(guess(seed.colocated))
    if not is_coarse:  # else the seed's chunk is kept
        others = [budget for budget in BUDGETS if budget != colocated.setup.token_budget]
        colocated = search.best(colocated, (Setup(gpus, 0, token_budget=b) for b in others))
    fixed = search.best_split(guess(seed.fixed), step=max(gpus // 64, 1))
    return Comparison(colocated, fixed, search.highest(guess(seed.controller)))


def print_error(profile: GpuProfile, measured: Measurements) -> None:
    errors = [abs(profile.costs.error(step)) for step in measured.steps]
    print(
        f"Step costs: {len(errors)} kinds of step of {measured.shape} on {measured.card}, fitted "
        f"within {mean(errors):.1%} on average and {max(errors):.1%} at worst.\n\n"
        "The simulator against real runs of one colocated actor:\n\n"
        "| requests a second | figure | real | simulated | error |\n" + "| --- " * 5 + "|"
    )
    for run in measured.runs:
        simulated = latency_metrics(replay(profile, measured.token_budget, run))
        for name, real in latency_metrics(run.requests).items():
            ours = simulated[name]
            error = f"{ours / real - 1:+.1%}" if real else ""
            print(f"| {run.rate:g} | {name} | {real:,.1f} | {ours:,.1f} | {error} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="*", default=[8, 64, 1024])
    parser.add_argument("--measured", type=Path, default=Path(__file__).with_name("h100.json"))
    parser.add_argument("--abridge", action="store_true", help="at every size, to see its effect")
    options = parser.parse_args()
    if any(gpus < 2 for gpus in options.gpus):
        parser.error(f"--gpus has {min(options.gpus)}, but a split needs 2 at least")
    measured = Measurements.load(options.measured)
    profile = GpuProfile.of(measured)
    print_error(profile, measured)

    phases = ", ".join(f"{mix.name} {mix.prompt:,}:{mix.output:,}" for mix in PHASES)
    print(
        f"\nSIMULATED requests a second at which {SLO_ATTAINMENT:.0%} get a first token within "
        f"{MAX_TTFT_SECONDS:g} s and then a token every {1e3 * MAX_TPOT_SECONDS:g} ms.\n"
        f"Phases of {PHASE_SECONDS:g} s, with mean prompt:output tokens: {phases}.\n"
        f"Rates are {RATE_STEP - 1:.0%} apart, and twice that from {LARGE} GPUs on.\n\n"
        "| GPUs | seconds run of a phase | colocated (chunk) | best fixed split (prefill:decode) "
        "| controller | over colocated | over fixed |\n" + "| --- " * 7 + "|"
    )
    gc.disable()  # it would walk the requests in flight again and again; each run ends with one
    row = None
    for gpus in options.gpus:
        seconds = SHORT_PHASE_SECONDS if options.abridge or gpus >= LARGE else PHASE_SECONDS
        row = compare(profile, gpus, row, seconds)
        colocated, fixed, ours = row.colocated, row.fixed, row.controller.rate
        print(
            f"| {gpus:,} | {seconds:g} | {colocated.rate:,.0f} ({colocated.setup.token_budget}) "
            f"| {fixed.rate:,.0f} ({fixed.setup.prefill}:{gpus - fixed.setup.prefill}) "
            f"| {ours:,.0f} | {ours / colocated.rate:.2f} | {ours / fixed.rate:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
