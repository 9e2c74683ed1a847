"""The simulator's error: a real run's requests, at their real times, on one simulated GPU."""

from collections.abc import Sequence

import numpy as np

from benchmarks.simulator.cluster import Cluster
from benchmarks.simulator.engine import GpuProfile
from benchmarks.simulator.experiment import Setup
from benchmarks.simulator.measurements import Run, ServedRequest
from benchmarks.simulator.traffic import Arrival, is_within_limits


def replay(profile: GpuProfile, token_budget: int, run: Run) -> list[ServedRequest]:
    cluster = Cluster(profile, Setup(1, 0, token_budget=token_budget).config())
    requests = cluster.serve(sorted(Arrival(r.at, r.prompt, r.output) for r in run.requests))
    return sorted(
        ServedRequest(request.at, request.prompt, request.output, request.first, request.end)
        for request in requests
    )


def latency_metrics(requests: Sequence[ServedRequest]) -> dict[str, float]:
    at, _, output, first, end = np.array(requests).T
    times = {
        "first token": first - at,
        "time per token": (end - first) / (output - 1),
        "whole request": end - at,
    }
    within = sum(is_within_limits(r.first - r.at, r.end - r.first, r.output) for r in requests)
    return {
        f"{name}, p{percentile}, ms": 1e3 * float(np.percentile(seconds, percentile))
        for name, seconds in times.items()
        for percentile in (50, 90)
    } | {"within both limits, %": 100 * within / len(requests)}
