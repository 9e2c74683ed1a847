"""Progress on standard error: a bar in a terminal, and now and then a line in a log."""

import asyncio
import sys
import time
from collections.abc import Awaitable

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from tandem.commands.bench.stage import Stage

_BAR_SECONDS, _LOG_SECONDS = 0.25, 10


async def with_progress(stage: Stage, work: Awaitable[None]) -> None:
    watcher = asyncio.create_task(_draw_bar(stage) if sys.stderr.isatty() else _log_progress(stage))
    try:
        await work
    finally:
        watcher.cancel()
        await asyncio.wait([watcher])  # the bar is gone before the results come


def _describe_progress(stage: Stage) -> str:
    return (
        f"rate {stage.label}: {stage.ended:,} of {stage.planned:,} ended, "
        f"{stage.failed:,} failed, {len(stage.outcomes) - stage.ended:,} in flight"
    )


async def _draw_bar(stage: Stage) -> None:
    columns = (BarColumn(20), TimeElapsedColumn(), "{task.description}")
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task("", total=stage.planned)
        while True:
            bar.update(
                task, completed=stage.ended, description=_describe_progress(stage), refresh=True
            )
            await asyncio.sleep(_BAR_SECONDS)


async def _log_progress(stage: Stage) -> None:
    while True:
        await asyncio.sleep(_LOG_SECONDS)
        print(
            f"{time.perf_counter() - stage.began:.0f} s, {_describe_progress(stage)}",
            file=sys.stderr,
        )
