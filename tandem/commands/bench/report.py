"""The results as text and as JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple
from datetime import datetime

from rich.console import Console

from tandem.commands.bench.metrics import LATENCIES, GoodputLimits, StageResult, StageSummary
from tandem.commands.bench.plan import BenchPlan
from tandem.commands.terminal import make_table, printable
from tandem.core.version import VERSION

_ERRORS_SHOWN = 5
_LONG_WAIT_MS = 100


def print_plan(console: Console, plan: BenchPlan, model: str) -> None:
    console.print(f"{printable(model)} at {plan.remote.api} ({plan.flags.endpoint})")
    console.print(f"{len(plan.items):,} requests at each rate, seed {plan.seed}")
    if "trace" in plan.rates:
        span = (plan.items[-1].seconds or 0) / plan.flags.speed
        console.print(f"The trace's requests arrive over {span:,.1f} s.")
    if len(plan.rates) > 1 and not all(isinstance(item.prompt, int) for item in plan.items):
        console.print("note: each rate repeats the trace's prompts, which the server may cache")


def print_stage(console: Console, summary: StageSummary, limits: GoodputLimits) -> None:
    s = summary
    cut_off = f", {s.cut_off:,} cut off, {s.planned - s.sent:,} not sent"
    is_complete = s.succeeded + s.failed == s.planned
    counts = f"{s.succeeded:,} succeeded, {s.failed:,} failed{'' if is_complete else cut_off}"
    console.print(f"\nRate {s.rate}: {counts}, in {s.seconds:,.1f} s", style="bold")
    speeds = f"{s.requests_per_second:,.2f} requests/s, {s.output_tokens_per_second:,.1f} output"
    inputs = f" and {s.input_tokens_per_second:,.1f} input" if s.input_tokens_per_second else ""
    console.print(f"throughput: {speeds}{inputs} tokens/s")
    if s.goodput is not None:
        within = ", ".join(f"{LATENCIES[name]} {ms:g} ms" for name, ms in limits.configured.items())
        share = f"{s.good:,} of {s.succeeded + s.failed:,}"
        console.print(f"goodput: {s.goodput:,.2f} requests/s ({share} within {within})")
    table = make_table([""], ["mean", "p50", "p90", "p99", "max"])
    distributions = {
        f"{LATENCIES[name]} (ms)": distribution for name, distribution in s.latency_ms.items()
    }
    distributions |= {f"{name} tokens": distribution for name, distribution in s.tokens.items()}
    for name, distribution in distributions.items():
        table.add_row(
            name, *map(_format_number, astuple(distribution) if distribution else [None] * 5)
        )
    console.print(table)
    for note in _notes(s):
        console.print(f"note: {note}")
    for message, count in list(s.errors.items())[:_ERRORS_SHOWN]:
        console.print(f"{count:,} failed: {message}", style="red")
    if others := sum(list(s.errors.values())[_ERRORS_SHOWN:]):
        console.print(f"{others:,} failed with other messages; --output saves all", style="red")


def _notes(s: StageSummary) -> Iterator[str]:
    if s.without_usage:
        yield f"{s.without_usage:,} answers had no usage, so their output tokens are estimates"
    if s.without_text:
        yield f"{s.without_text:,} answers had no text, and so no time to the first token"
    if s.ended_early:
        yield f"{s.ended_early:,} answers were shorter than asked for"
    if s.cached_tokens:
        yield f"the server found {s.cached_tokens:,} input tokens in its prefix cache"
    if s.rate != "inf" and (wait := s.latency_ms["wait"]) and wait.p99 > _LONG_WAIT_MS:
        yield "requests left late (--concurrency, or a busy client); latencies omit that wait"


def print_comparison(console: Console, summaries: Sequence[StageSummary]) -> None:
    latencies = [
        f"{name}\n{percentile} ms" for name in ("TTFT", "TPOT") for percentile in ("p50", "p99")
    ]
    table = make_table(["rate"], ["failed", "req/s", "good\nreq/s", "output\ntok/s", *latencies])
    for s in summaries:
        cells = [_format_number(s.requests_per_second, 2), _format_number(s.goodput, 2)]
        cells.append(_format_number(s.output_tokens_per_second))
        for distribution in (s.latency_ms["ttft"], s.latency_ms["tpot"]):
            cells += (
                [_format_number(distribution.p50), _format_number(distribution.p99)]
                if distribution
                else ["-", "-"]
            )
        table.add_row(s.rate, f"{s.failed:,}", *cells)
    console.print()
    console.print(table)


def _format_number(value: float | None, decimals: int = 1) -> str:
    return "-" if value is None else f"{value:,.{decimals}f}"


def as_json(
    plan: BenchPlan, model: str, began: datetime, results: Sequence[StageResult], interrupted: bool
) -> str:
    settings = asdict(plan.flags) | {"url": plan.remote.api, "model": model, "seed": plan.seed}
    del settings["api_key"]
    content = {
        "version": VERSION,
        "began": began.isoformat(timespec="seconds"),
        "interrupted": interrupted,
        "settings": settings | {"extra_body": plan.extra_body},
        "rates": [asdict(r.summary) | {"requests": list(map(asdict, r.rows))} for r in results],
    }
    return json.dumps(content, indent=1, default=str) + "\n"
