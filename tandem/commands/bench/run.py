"""A whole run: check the flags, probe the server, load it at each rate, and save the results."""

import asyncio
import resource
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from rich.console import Console

from tandem.commands.bench.client import Client
from tandem.commands.bench.flags import BenchFlags
from tandem.commands.bench.metrics import StageResult, compute_metrics
from tandem.commands.bench.plan import BenchPlan, make_plan
from tandem.commands.bench.probe import find_only_model, measure_sizing
from tandem.commands.bench.progress import with_progress
from tandem.commands.bench.report import as_json, print_comparison, print_plan, print_stage
from tandem.commands.bench.stage import Arrival, Stage, run_stage
from tandem.commands.bench.workload import PromptSizing, arrival_times, make_prompt
from tandem.commands.terminal import plain_console, printable
from tandem.core.errors import TandemError

_INTERRUPTED = 130  # as a shell reports SIGINT


@dataclass
class _Run:
    plan: BenchPlan
    console: Console
    began: datetime
    model: str = ""
    results: list[StageResult] = field(default_factory=list)

    async def load(self) -> None:
        plan, remote = self.plan, self.plan.remote
        self.model = plan.flags.model or await find_only_model(remote)
        async with remote.session() as session:
            client = Client(session, remote.api, self.model, plan.flags, plan.extra_body)
            sizing = await measure_sizing(client, remote, plan.seed)
            print_plan(self.console, plan, self.model)
            for number, rate in enumerate(plan.rates):
                stage = Stage(rate, len(plan.items))
                arrivals = self._arrivals(number, sizing)
                try:
                    await with_progress(stage, run_stage(stage, client, arrivals))
                finally:  # Ctrl-C cancels this task
                    self.results.append(result := compute_metrics(stage, plan.limits))
                    print_stage(self.console, result.summary, plan.limits)

    def _arrivals(self, number: int, sizing: PromptSizing) -> Iterator[Arrival]:
        """Draws all times before the clock starts, but makes each prompt only when it is next."""
        plan, salt = self.plan, f"{self.plan.seed} stage {number}"
        times = arrival_times(plan.items, plan.rates[number], plan.flags.speed, plan.seed)
        return (
            Arrival(times[index], make_prompt(item, index, sizing, salt), item.output_tokens)
            for index, item in enumerate(plan.items)
        )

    def save(self, interrupted: bool) -> None:
        plan, results = self.plan, self.results
        try:
            if plan.output:
                plan.output.write_text(as_json(plan, self.model, self.began, results, interrupted))
                self.console.print(f"Saved {plan.output}")
            if plan.plot:
                from tandem.commands.bench.plot import save_plot  # matplotlib is slow to import

                title = f"{printable(self.model, 80)}, {len(plan.items):,} requests at each rate"
                save_plot(plan.plot, title + " (interrupted)" * interrupted, results)
                self.console.print(f"Saved {plan.plot}")
        except OSError as error:
            raise TandemError(f"cannot save the results ({error}); give another path") from None


def run_bench(flags: BenchFlags) -> int:
    """Returns the exit status."""
    run, interrupted = _Run(make_plan(flags), plain_console(), datetime.now(UTC)), False
    _allow_many_connections()
    try:
        asyncio.run(run.load())
    except KeyboardInterrupt:
        interrupted = True
    summaries = [result.summary for result in run.results]
    if len(summaries) > 1:
        print_comparison(run.console, summaries)
    if summaries:
        run.save(interrupted)
    if interrupted:
        return _INTERRUPTED
    if failed := sum(summary.failed for summary in summaries):
        sent = sum(summary.sent for summary in summaries)
        raise TandemError(f"{failed:,} of {sent:,} requests failed; see their errors above")
    return 0


def _allow_many_connections() -> None:
    """Each request in flight takes a file descriptor, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
