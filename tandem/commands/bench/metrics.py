"""From timed answers to figures. docs/bench.md defines each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tandem.commands.bench.client import Outcome
from tandem.commands.bench.stage import Stage

LATENCIES = {
    "ttft": "first token",
    "tpot": "time per token",
    "gap": "gap between chunks",
    "e2e": "end to end",
    "wait": "wait to be sent",
}


@dataclass(frozen=True)
class Row:
    """One request. Only one that succeeded has latencies and counts."""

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
    def of(cls, outcome: Outcome, began: float) -> Self:
        sent, times, tokens = outcome.sent, outcome.arrivals, outcome.output_tokens
        wait = 1000 * max(sent - outcome.due, 0)
        if outcome.ended is None or outcome.error:
            return cls(sent - began, wait, outcome.error or "cut off by Ctrl-C")
        has_pace = len(times) > 1 and tokens > 1
        return cls(
            sent_seconds=sent - began,
            wait_ms=wait,
            error=None,
            ttft_ms=1000 * (times[0] - sent) if times else None,
            tpot_ms=1000 * (times[-1] - times[0]) / (tokens - 1) if has_pace else None,
            e2e_ms=1000 * (outcome.ended - sent),
            input_tokens=outcome.prompt_tokens,
            cached_tokens=outcome.cached_tokens,
            output_tokens=tokens,
        )


@dataclass(frozen=True)
class Limits:
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None

    @property
    def stated(self) -> dict[str, float]:
        limits = {"ttft": self.ttft_ms, "tpot": self.tpot_ms, "e2e": self.e2e_ms}
        return {name: limit for name, limit in limits.items() if limit is not None}

    def are_met(self, row: Row) -> bool:
        if row.e2e_ms is None:
            return False
        first = row.e2e_ms if row.ttft_ms is None else row.ttft_ms
        took = {"ttft": first, "tpot": row.tpot_ms or 0, "e2e": row.e2e_ms}
        return all(took[name] <= limit for name, limit in self.stated.items())


@dataclass(frozen=True)
class Spread:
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
class Summary:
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
    latency_ms: dict[str, Spread | None]
    tokens: dict[str, Spread | None]


@dataclass(frozen=True)
class Result:
    summary: Summary
    rows: list[Row]
    samples: dict[str, NDArray[np.float64]]  # milliseconds, by the keys of LATENCIES


def measure(stage: Stage, limits: Limits) -> Result:
    rows = [Row.of(outcome, stage.began) for outcome in stage.outcomes]
    whole = [outcome for outcome in stage.outcomes if outcome.succeeded]
    errors = Counter(outcome.error for outcome in stage.outcomes if outcome.error)
    samples = {name: _column(rows, f"{name}_ms") for name in LATENCIES if name != "gap"}
    samples["gap"] = 1000 * np.concatenate([np.empty(0), *(np.diff(o.arrivals) for o in whole)])
    inputs, cached, outputs = (_column(rows, f"{k}_tokens") for k in ("input", "cached", "output"))
    good = sum(map(limits.are_met, rows)) if limits.stated else None
    summary = Summary(
        rate=stage.label,
        seconds=stage.seconds,
        planned=stage.planned,
        sent=len(rows),
        succeeded=len(whole),
        failed=errors.total(),
        cut_off=len(rows) - len(whole) - errors.total(),
        errors=dict(errors.most_common()),
        requests_per_second=len(whole) / stage.seconds,
        output_tokens_per_second=float(outputs.sum()) / stage.seconds,
        input_tokens_per_second=float(inputs.sum()) / stage.seconds if len(inputs) else None,
        good=good,
        goodput=None if good is None else good / stage.seconds,
        cached_tokens=int(cached.sum()) if len(cached) else None,
        without_usage=sum(outcome.completion_tokens is None for outcome in whole),
        without_text=sum(not outcome.arrivals for outcome in whole),
        ended_early=sum(outcome.output_tokens < outcome.asked_tokens for outcome in whole),
        latency_ms={name: Spread.of(samples[name]) for name in LATENCIES},
        tokens={"input": Spread.of(inputs), "output": Spread.of(outputs)},
    )
    return Result(summary, rows, samples)


def _column(rows: Sequence[Row], name: str) -> NDArray[np.float64]:
    return np.array([value for row in rows if (value := getattr(row, name)) is not None], float)
