"""The simulator's error: a real run's requests, at their real times, on one simulated GPU."""

from collections.abc import Sequence

import numpy as np

from benchmarks.simulator.cluster import Cluster
from benchmarks.simulator.engine import Card
from benchmarks.simulator.experiment import Setup
from benchmarks.simulator.measurements import Run, Served
from benchmarks.simulator.traffic import Arrival, is_within_limits


def replay(card: Card, token_budget: int, run: Run) -> list[Served]:
    cluster = Cluster(card, Setup(1, 0, token_budget=token_budget).config())
    jobs = cluster.serve(sorted(Arrival(r.at, r.prompt, r.output) for r in run.requests))
    return sorted(Served(job.at, job.prompt, job.output, job.first, job.end) for job in jobs)


def figures(requests: Sequence[Served]) -> dict[str, float]:
    at, _, output, first, end = np.array(requests).T
    times = {
        "first token": first - at,
        "time per token": (end - first) / (output - 1),
        "whole request": end - at,
    }
    within = sum(is_within_limits(r.first - r.at, r.end - r.first, r.output) for r in requests)
    return {
        f"{name}, p{rank}, ms": 1e3 * float(np.percentile(seconds, rank))
        for name, seconds in times.items()
        for rank in (50, 90)
    } | {"within both limits, %": 100 * within / len(requests)}
