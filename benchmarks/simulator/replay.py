"""The simulator's error: a real run's requests, at their real times, on simulated actors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from benchmarks.simulator.measurements import Run, ServedRequest
from tandem.commands.plan.simulator.batch import SimulatedRequest
from tandem.commands.plan.simulator.experiment import Limits, Setup
from tandem.commands.plan.simulator.hardware import Hardware
from tandem.commands.plan.simulator.workload import Arrival, Turn

LIMITS = Limits(1, 0.05)  # the defaults of the real runs
_SAME_GPU_BYTES_PER_SECOND = 1.5e12  # a copy reads and writes

Requests = Sequence[ServedRequest | SimulatedRequest]


def compare(hardware: Hardware, run: Run) -> Iterator[tuple[str, float, float]]:
    """Each figure's name, its real value and its simulated one."""
    hardware = replace(hardware, link_bytes_per_second=_SAME_GPU_BYTES_PER_SECOND)
    setup = Setup(run.prefill / (run.prefill + 1), min_prefill=run.prefill)
    cluster = setup.cluster(hardware, run.prefill + 1, LIMITS)
    simulated = list(cluster.serve(Arrival(r.at, [Turn(r.prompt, r.output)]) for r in run.requests))
    figures = _under_load if run.rate else _by_length
    for (name, real), ours in zip(
        figures(run.requests).items(), figures(simulated).values(), strict=True
    ):
        yield name, real, ours
    if run.rate:
        real = sum(
            r.first - r.at <= LIMITS.first_token and r.p99_gap <= LIMITS.gap for r in run.requests
        )
        ours = sum(map(LIMITS.are_met_by, simulated))
        yield "within the limits, %", 100 * real / len(simulated), 100 * ours / len(simulated)


def _under_load(requests: Requests) -> dict[str, float]:
    times = {
        "first token": [r.first - r.at for r in requests],
        "time per token": [(r.end - r.first) / (r.output - 1) for r in requests],
    }
    return {
        f"{name}, p{percentile}, ms": 1e3 * float(np.percentile(seconds, percentile))
        for name, seconds in times.items()
        for percentile in (50, 90)
    }


def _by_length(requests: Requests) -> dict[str, float]:
    """After a split, the second token's wait includes the hand-off."""
    figures = {}
    for prompt in sorted({request.prompt for request in requests}):
        alike = [(r.first - r.at, r.second - r.first) for r in requests if r.prompt == prompt]
        for name, seconds in zip(("first", "second"), np.median(alike, axis=0), strict=True):
            figures[f"{name} token after {prompt:,}, ms"] = 1e3 * float(seconds)
    return figures
