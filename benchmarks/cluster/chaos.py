"""Kills, freezes and drains actors under load, or soaks a cluster and watches its memory.

python -m benchmarks.cluster.chaos [--device cuda] [--faults 50 | --soak MINUTES]

It fails if a stream is lost, an answer changes by a bit, a block is left in use, or memory grows.
"""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from statistics import mean
from typing import Any

import psutil

from benchmarks.cluster.load_generator import Case, LoadGenerator, make_cases, sum_counter
from benchmarks.common.models import SMALL_LLAMA, model_folder
from benchmarks.common.server import Server, serve_command, start_server

CLIENTS, HANG_UP_SHARE = 24, 0.1
MAX_GROWTH = 0.01  # of memory from a soak's second third to its last; more is a leak
FLAGS = "--deterministic --min-remote-prefill 0 --max-num-seqs 32 --num-threads 1 --num-blocks 512"


class FaultInjector:
    def __init__(self, generator: LoadGenerator, min_serving: int) -> None:
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)  # until the actor was gone
        self.counters: Counter[tuple[str, str]] = Counter()  # the dead actors' too
        self._generator = generator
        self._min_serving = min_serving
        self._rng = random.Random(0)

    async def inject(self, kind: str) -> None:
        while len(actors := await self._serving()) < self._min_serving:
            await asyncio.sleep(0.1)
        actor = self._rng.choice([a for a in actors if a["running"]] or actors)
        process, began = psutil.Process(actor["pid"]), time.monotonic()
        self.counters |= await self._generator.counters()
        if kind == "drain":
            await self._generator.drain(actor["id"])
        else:
            process.kill() if kind == "kill" else process.suspend()
        while actor["id"] in [a["id"] for a in await self._generator.actors()]:
            await asyncio.sleep(0.02)
        self.seconds[kind].append(time.monotonic() - began)
        await asyncio.sleep(1.5)
        if kind == "freeze" and self._rng.random() < 0.5:
            with suppress(psutil.NoSuchProcess):
                process.resume()

    async def _serving(self) -> list[dict[str, Any]]:
        return [actor for actor in await self._generator.actors() if actor["state"] == "serving"]


async def inject_faults(generator: LoadGenerator, count: int, min_serving: int) -> None:
    faults = FaultInjector(generator, min_serving)
    for number in range(count):
        await faults.inject(kind := ("kill", "drain", "freeze")[number % 3])
        print(f"{number + 1}: {kind}, gone in {faults.seconds[kind][-1]:.1f} s", flush=True)
    for kind, seconds in faults.seconds.items():
        print(f"{len(seconds)} x {kind}: gone within {max(seconds):.2f} s")
    print_counters(faults.counters | await generator.counters())


async def soak(generator: LoadGenerator, server: Server, minutes: float) -> list[str]:
    def memory() -> int:
        processes = [server.process, *server.process.children(recursive=True)]
        return sum(process.memory_full_info().pss for process in processes)

    samples = []
    for _ in range(30):
        await asyncio.sleep(2 * minutes)
        samples.append(await asyncio.to_thread(memory) / 1e6)
        print(f"{samples[-1]:,.0f} MB", flush=True)
    middle, last = mean(samples[10:20]), mean(samples[20:])
    print(f"PSS of all processes: {middle:,.0f} MB in the second third, {last:,.0f} MB in the last")
    print_counters(await generator.counters())
    return ["memory grew"] * (last > (1 + MAX_GROWTH) * middle)


def print_counters(counters: Counter[tuple[str, str]]) -> None:
    names = ("handoffs", "handoff_failures", "migrations", "replays", "num_preemptions")
    print(", ".join(f"{sum_counter(counters, name):,} {name}" for name in names))


async def run(server: Server, cases: list[Case], options: argparse.Namespace) -> list[str]:
    failures: list[str] = []
    async with LoadGenerator.connect(server.url) as generator:
        async with generator.running(cases, CLIENTS, HANG_UP_SHARE):
            if options.soak:
                failures += await soak(generator, server, options.soak)
            else:
                await inject_faults(generator, options.faults, options.actors // 2 + 1)
        leaked = await generator.leaked_blocks()
    print(f"streams: {dict(generator.outcomes)}, {generator.tokens:,} tokens")
    print(f"longest pause: {generator.longest_pause:.1f} s; blocks left in use: {leaked}")
    failures += [f"streams were {bad}" for bad in ("lost", "wrong") if generator.outcomes[bad]]
    return failures + ["blocks leaked"] * (leaked > 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--actors", type=int, default=4)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--soak", type=float, metavar="MINUTES")
    options, rng = parser.parse_args(), random.Random(0)
    lengths = [(rng.randint(1, 600), rng.choice([1, 20, 100, 300, 900])) for _ in range(200)]
    prefill = max(options.actors // 3, 1)
    flags = (
        f"{FLAGS} --device {options.device} --prefill {prefill} --decode {options.actors - prefill}"
    )
    with model_folder(SMALL_LLAMA) as folder:
        cases = make_cases(folder, options.device, lengths)
        with start_server(serve_command(folder, flags)) as server:
            failures = asyncio.run(run(server, cases, options))
    sys.exit("; ".join(failures) or None)


if __name__ == "__main__":
    main()
