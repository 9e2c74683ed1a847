"""Latency, throughput and goodput from timed responses. docs/bench.md defines each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tandem.commands.bench.client import RequestOutcome
from tandem.commands.bench.stage import Stage

LATENCIES = {
    "ttft": "first token",
    "tpot": "time per token",
    "gap": "gap between chunks",
    "e2e": "end to end",
    "wait": "wait to be sent",
}


@dataclass(frozen=True)
class RequestMetrics:
    """Latencies and token counts are None unless the request succeeded."""

    sent_seconds: float
    wait_ms: float
    error: str | None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None

    @classmethod
    def of(cls, outcome: RequestOutcome, began: float) -> Self:
        sent, times, tokens = outcome.sent, outcome.arrivals, outcome.output_tokens
        wait = 1000 * max(sent - outcome.due, 0)
        if outcome.ended is None or outcome.error:
            return cls(sent - began, wait, outcome.error or "cut off by Ctrl-C")
        has_tpot = len(times) > 1 and tokens > 1
        return cls(
            sent_seconds=sent - began,
            wait_ms=wait,
            error=None,
            ttft_ms=1000 * (times[0] - sent) if times else None,
            tpot_ms=1000 * (times[-1] - times[0]) / (tokens - 1) if has_tpot else None,
            e2e_ms=1000 * (outcome.ended - sent),
            input_tokens=outcome.prompt_tokens,
            cached_tokens=outcome.cached_tokens,
            output_tokens=tokens,
        )


@dataclass(frozen=True)
class GoodputLimits:
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None

    @property
    def configured(self) -> dict[str, float]:
        limits = {"ttft": self.ttft_ms, "tpot": self.tpot_ms, "e2e": self.e2e_ms}
        return {name: limit for name, limit in limits.items() if limit is not None}

    def are_met(self, row: RequestMetrics) -> bool:
        if row.e2e_ms is None:
            return False
        first = row.e2e_ms if row.ttft_ms is None else row.ttft_ms
        latencies = {"ttft": first, "tpot": row.tpot_ms or 0, "e2e": row.e2e_ms}
        return all(latencies[name] <= limit for name, limit in self.configured.items())


@dataclass(frozen=True)
class Distribution:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: NDArray[np.float64]) -> Self | None:
        if not len(values):
            return None
        return cls(float(values.mean()), *np.percentile(values, [50, 90, 99, 100]).tolist())


@dataclass(frozen=True)
class StageSummary:
    rate: str
    seconds: float
    planned: int
    sent: int
    succeeded: int
    failed: int
    cut_off: int
    errors: dict[str, int]  # the most frequent first
    requests_per_second: float
    output_tokens_per_second: float
    input_tokens_per_second: float | None
    good: int | None  # None without limits
    goodput: float | None
    cached_tokens: int | None
    without_usage: int
    without_text: int
    ended_early: int
    latency_ms: dict[str, Distribution | None]
    tokens: dict[str, Distribution | None]


@dataclass(frozen=True)
class StageResult:
    summary: StageSummary
    rows: list[RequestMetrics]
    samples: dict[str, NDArray[np.float64]]  # milliseconds, by the keys of LATENCIES


def compute_metrics(stage: Stage, limits: GoodputLimits) -> StageResult:
    rows = [RequestMetrics.of(outcome, stage.began) for outcome in stage.outcomes]
    successes = [outcome for outcome in stage.outcomes if outcome.succeeded]
    errors = Counter(outcome.error for outcome in stage.outcomes if outcome.error)
    samples = {name: _column(rows, f"{name}_ms") for name in LATENCIES if name != "gap"}
    samples["gap"] = 1000 * np.concatenate([np.empty(0), *(np.diff(o.arrivals) for o in successes)])
    inputs, cached, outputs = (_column(rows, f"{k}_tokens") for k in ("input", "cached", "output"))
    good = sum(map(limits.are_met, rows)) if limits.configured else None
    summary = StageSummary(
        rate=stage.label,
        seconds=stage.seconds,
        planned=stage.planned,
        sent=len(rows),
        succeeded=len(successes),
        failed=errors.total(),
        cut_off=len(rows) - len(successes) - errors.total(),
        errors=dict(errors.most_common()),
        requests_per_second=len(successes) / stage.seconds,
        output_tokens_per_second=float(outputs.sum()) / stage.seconds,
        input_tokens_per_second=float(inputs.sum()) / stage.seconds if len(inputs) else None,
        good=good,
        goodput=None if good is None else good / stage.seconds,
        cached_tokens=int(cached.sum()) if len(cached) else None,
        without_usage=sum(outcome.completion_tokens is None for outcome in successes),
        without_text=sum(not outcome.arrivals for outcome in successes),
        ended_early=sum(outcome.output_tokens < outcome.asked_tokens for outcome in successes),
        latency_ms={name: Distribution.of(samples[name]) for name in LATENCIES},
        tokens={"input": Distribution.of(inputs), "output": Distribution.of(outputs)},
    )
    return StageResult(summary, rows, samples)


def _column(rows: Sequence[RequestMetrics], name: str) -> NDArray[np.float64]:
    return np.array([value for row in rows if (value := getattr(row, name)) is not None], float)
