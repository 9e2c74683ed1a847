"""The two kinds of run, and their reports. Each returns what went wrong."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median

from benchmarks.cluster.chaos.cluster import Cluster
from benchmarks.cluster.chaos.faults import injectors
from benchmarks.cluster.chaos.schedule import Schedule, Stuck, plan
from benchmarks.cluster.load_generator import Case, LoadGenerator, sum_counter

HANG_UP_SHARE = 0.1
MAX_GROWTH = 0.01  # of memory from a soak's second third to its last; more is a leak
ROUND = 28  # faults between checks for leaked blocks, which would vanish with their actor


@dataclass(frozen=True)
class Load:
    cases: Sequence[Case]
    clients: int
    seed: int


async def inject_faults(
    cluster: Cluster, load: Load, count: int, kinds: Sequence[str], overlap: int
) -> list[str]:
    failures, leaked, began = [], 0, time.monotonic()
    async with LoadGenerator.connect(cluster.url, cluster.admin_key, load.seed) as generator:
        rng = random.Random(load.seed)
        known = injectors(cluster, generator, rng)
        order = plan(kinds, count, rng)
        schedule = Schedule(cluster, generator, known, overlap, rng)
        try:
            for first in range(0, count, ROUND):
                async with generator.running(load.cases, load.clients, HANG_UP_SHARE):
                    await schedule.run_round(order[first : first + ROUND])
                leaked = max(leaked, await generator.leaked_blocks())
                print(f"so far: {dict(generator.outcomes)}, {leaked} blocks leaked", flush=True)
        except* Stuck as stuck:
            failures.append(_first_message(stuck))
    _print_faults(schedule, time.monotonic() - began)
    _print_counters(schedule.counters)
    return failures + verdict(generator, leaked)


async def soak(cluster: Cluster, load: Load, minutes: float) -> list[str]:
    def memory() -> int:
        processes = [cluster.root, *cluster.root.children(recursive=True)]
        return sum(process.memory_full_info().pss for process in processes)

    samples = []
    async with LoadGenerator.connect(cluster.url, cluster.admin_key, load.seed) as generator:
        async with generator.running(load.cases, load.clients, HANG_UP_SHARE):
            for _ in range(30):
                await asyncio.sleep(2 * minutes)
                samples.append(await asyncio.to_thread(memory) / 1e6)
                print(f"{samples[-1]:,.0f} MB", flush=True)
        _print_counters(await generator.counters())
        leaked = await generator.leaked_blocks()
    middle, last = mean(samples[10:20]), mean(samples[20:])
    print(f"PSS of all processes: {middle:,.0f} MB in the second third, {last:,.0f} MB in the last")
    return ["memory grew"] * (last > (1 + MAX_GROWTH) * middle) + verdict(generator, leaked)


def verdict(generator: LoadGenerator, leaked: int) -> list[str]:
    outcomes = generator.outcomes
    print(f"streams: {outcomes.total():,} {dict(outcomes)}, {generator.tokens:,} tokens")
    print(
        f"connections that died with their ingress replica, and were resumed: {generator.resumed}"
    )
    print(f"longest pause: {generator.longest_pause:.1f} s", end="; ")
    print(f"longest wait for a first token: {generator.longest_wait:.1f} s")
    print(f"blocks left in use: {leaked}")
    failures = [f"{outcomes[bad]} {bad} streams" for bad in ("lost", "wrong") if outcomes[bad]]
    return failures + [f"{leaked} blocks leaked"] * (leaked > 0)


def _first_message(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error)


def _print_faults(schedule: Schedule, seconds: float) -> None:
    print("| fault | count | median time until over, s | longest, s |\n" + "| --- " * 4 + "|")
    for kind, times in sorted(schedule.seconds.items()):
        print(f"| {kind} | {len(times)} | {median(times):.1f} | {max(times):.1f} |")
    streams = schedule.streams
    print(f"{len(streams)} faults in {seconds:,.0f} s; {schedule.overlapped} overlapped another")
    print(f"streams under way at a fault: at least {min(streams, default=0)}")
    print(f"nodes that Ray gave up unplanned: {schedule.unplanned_node_losses}")


def _print_counters(counters: Counter[tuple[str, str]]) -> None:
    names = ["handoffs", "handoff_failures", "migrations", "replays", "num_preemptions"]
    names += ["prefix_pulls", "prefix_pull_failures", "kv_host_restored_bytes"]
    print(", ".join(f"{sum_counter(counters, name):,} {name}" for name in names))
