"""The plot: each latency's distribution and, with several rates, the metrics by rate."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tandem.commands.bench.metrics import LATENCIES, StageResult, StageSummary


def save_plot(path: Path, title: str, results: Sequence[StageResult]) -> None:
    summaries, rows = [result.summary for result in results], 1 + (len(results) > 1)
    figure = Figure(figsize=(13, 0.4 + 3.6 * rows), layout="constrained")
    figure.suptitle(title, parse_math=False)
    grid = figure.subplots(rows, 3, squeeze=False)
    if rows == 2:
        _plot_throughput(grid[0, 0], summaries)
        _plot_percentiles(grid[0, 1], summaries, "ttft")
        _plot_percentiles(grid[0, 2], summaries, "tpot")
    for axes, name in zip(grid[-1], ("e2e", "ttft", "tpot"), strict=True):
        _plot_cdf(axes, results, name)
    for axes in grid.flat:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.lines:
            axes.legend()
    figure.savefig(path, dpi=120)


def _plot_throughput(axes: Axes, summaries: Sequence[StageSummary]) -> None:
    axes.plot([s.requests_per_second for s in summaries], "o-", label="succeeded")
    if summaries[0].goodput is not None:
        axes.plot([s.goodput or 0 for s in summaries], "s--", label="within the limits")
    if any(s.failed for s in summaries):
        axes.plot([s.failed / s.seconds for s in summaries], "x:", color="red", label="failed")
    _label_rate_axis(axes, summaries, "throughput", "requests/s")


def _plot_percentiles(axes: Axes, summaries: Sequence[StageSummary], name: str) -> None:
    for percentile in ("p50", "p90", "p99"):
        axes.plot(
            [getattr(s.latency_ms[name], percentile, np.nan) for s in summaries],
            "o-",
            label=percentile,
        )
    _label_rate_axis(axes, summaries, LATENCIES[name], "ms")


def _label_rate_axis(axes: Axes, summaries: Sequence[StageSummary], title: str, unit: str) -> None:
    """Rates are evenly spaced, since inf and trace have no place on a scale."""
    axes.set_xticks(range(len(summaries)), [s.rate for s in summaries])
    axes.set(title=title, xlabel="rate offered (requests/s)", ylabel=unit)
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])


def _plot_cdf(axes: Axes, results: Sequence[StageResult], name: str) -> None:
    colors = colormaps["viridis"](np.linspace(0, 0.85, len(results)))
    for result, color in zip(results, colors, strict=True):
        if len(samples := result.samples[name]):
            s = result.summary
            failed = f" ({s.failed:,} failed)" if s.failed else ""
            axes.ecdf(samples, color=color, label=f"rate {s.rate}{failed}")
    axes.set(title=LATENCIES[name], xlabel="ms", ylabel="share of answers", ylim=(0, 1.02))
    axes.set_xlim(left=0)
