"""What the controller's rebalancing costs and saves.

python -m benchmarks.cluster.rebalance preemptions    # small pools and skewed load, on the CPU
python -m benchmarks.cluster.rebalance pause          # a long request's migration, on a GPU
"""

import argparse
import asyncio
import json
import random
import time
from functools import partial
from statistics import median

from benchmarks.cluster.load_generator import (
    SMALL,
    Case,
    Crowd,
    make_cases,
    model_folder,
    serve_command,
    total,
)
from benchmarks.common.http_client import Client, with_client
from benchmarks.common.server import serving
from benchmarks.gpu.serving import LONG, SHAPE, fresh

CLIENTS, SECONDS = 48, 120
SMALL_POOLS = "--device cpu --prefill 1 --decode 2 --num-blocks 256 --num-threads 1"
MIGRATIONS = 3


async def skewed_load(url: str, cases: list[Case]) -> str:
    async with Crowd.at(url) as crowd:
        began = time.monotonic()
        async with crowd.asking(cases, CLIENTS):
            await asyncio.sleep(SECONDS)
            rate = crowd.tokens / (time.monotonic() - began)
        counters = await crowd.counters()
        if set(crowd.outcomes) != {"right"} or await crowd.blocks_left():
            raise RuntimeError(f"streams or blocks went missing: {crowd.outcomes}")
    figures = [total(counters, name) for name in ("num_preemptions", "migrations")]
    cells = [crowd.outcomes["right"], *figures, round(rate)]
    return " | ".join(f"{cell:,}" for cell in cells) + f" | {crowd.longest_wait:.1f}"


def preemptions() -> None:
    """A fifth of the requests make nine tenths of the tokens."""
    rng = random.Random(0)
    lengths = [
        (rng.randint(64, 200), rng.randint(600, 1400) if i % 5 == 0 else rng.randint(10, 50))
        for i in range(300)
    ]
    print("| controller | requests | preemptions | migrations | tokens/s | longest pause, s |")
    print("| --- " * 6 + "|")
    with model_folder(SMALL) as folder:
        cases = make_cases(folder, "cpu", lengths)
        for flag in ("--no-rebalance", "--rebalance"):
            with serving(serve_command(folder, f"{SMALL_POOLS} {flag}")) as server:
                print(f"| {flag} | {asyncio.run(skewed_load(server.url, cases))} |", flush=True)


async def drain_under_a_stream(url: str, client: Client) -> None:
    async with Crowd.at(url) as crowd:
        while [actor["state"] for actor in await crowd.actors()] != ["serving"] * 2:
            await asyncio.sleep(0.2)
        stream, before = (
            asyncio.create_task(client.stream(fresh(LONG), 256)),
            await crowd.counters(),
        )
        await asyncio.sleep(0.6)
        [busy] = [actor for actor in await crowd.actors() if actor["running"]]
        await crowd.drain(busy["id"])
        gaps, new = (await stream).gaps, await crowd.counters() - before
    if (total(new, "migrations"), total(new, "replays")) != (1, 0):
        raise RuntimeError(f"the request did not migrate: {new}")
    moved = total(new, "kv_transfer_bytes") / 1e6
    print(f"| {1e3 * max(gaps):.1f} | {1e3 * median(gaps):.1f} | {moved:,.0f} |", flush=True)


def pause() -> None:
    print("| longest gap, ms (target 50) | usual gap, ms | MB moved |\n| --- | --- | --- |")
    with (
        model_folder(json.loads(SHAPE.read_text())) as folder,
        serving(serve_command(folder, "--device cuda --prefill 0 --decode 2")) as server,
    ):
        for _ in range(MIGRATIONS):
            with_client(server.url, partial(drain_under_a_stream, server.url))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["preemptions", "pause"])
    preemptions() if parser.parse_args().what == "preemptions" else pause()
