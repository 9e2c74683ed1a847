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

from benchmarks.cluster.load_generator import Case, LoadGenerator, make_cases, sum_counter
from benchmarks.common.http_client import Client, with_client
from benchmarks.common.models import LLAMA_8B, SMALL_LLAMA, model_folder
from benchmarks.common.server import serve_command, start_server
from benchmarks.common.workloads import random_prompt

CLIENTS, SECONDS = 48, 120
SMALL_POOLS = "--device cpu --prefill 1 --decode 2 --num-blocks 256 --num-threads 1"
MIGRATIONS, PROMPT_TOKENS = 3, 4096


async def skewed_load(url: str, cases: list[Case]) -> str:
    async with LoadGenerator.connect(url) as generator:
        began = time.monotonic()
        async with generator.running(cases, CLIENTS):
            await asyncio.sleep(SECONDS)
            rate = generator.tokens / (time.monotonic() - began)
        counters = await generator.counters()
        if set(generator.outcomes) != {"right"} or await generator.leaked_blocks():
            raise RuntimeError(f"streams or blocks went missing: {generator.outcomes}")
    counts = [sum_counter(counters, name) for name in ("num_preemptions", "migrations")]
    cells = [generator.outcomes["right"], *counts, round(rate)]
    return " | ".join(f"{cell:,}" for cell in cells) + f" | {generator.longest_pause:.1f}"


def measure_preemptions() -> None:
    """A fifth of the requests make nine tenths of the tokens."""
    rng = random.Random(0)
    lengths = [
        (rng.randint(64, 200), rng.randint(600, 1400) if i % 5 == 0 else rng.randint(10, 50))
        for i in range(300)
    ]
    print("| controller | requests | preemptions | migrations | tokens/s | longest pause, s |")
    print("| --- " * 6 + "|")
    with model_folder(SMALL_LLAMA) as folder:
        cases = make_cases(folder, "cpu", lengths)
        for flag in ("--no-rebalance", "--rebalance"):
            with start_server(serve_command(folder, f"{SMALL_POOLS} {flag}")) as server:
                print(f"| {flag} | {asyncio.run(skewed_load(server.url, cases))} |", flush=True)


async def drain_during_stream(url: str, vocab: int, client: Client) -> None:
    async with LoadGenerator.connect(url) as generator:
        while [actor["state"] for actor in await generator.actors()] != ["serving"] * 2:
            await asyncio.sleep(0.2)
        stream = asyncio.create_task(client.stream(random_prompt(PROMPT_TOKENS, vocab), 256))
        before = await generator.counters()
        await asyncio.sleep(0.6)
        [busy] = [actor for actor in await generator.actors() if actor["running"]]
        await generator.drain(busy["id"])
        gaps, new = (await stream).gaps, await generator.counters() - before
    if (sum_counter(new, "migrations"), sum_counter(new, "replays")) != (1, 0):
        raise RuntimeError(f"the request did not migrate: {new}")
    moved = sum_counter(new, "kv_transfer_bytes") / 1e6
    print(f"| {1e3 * max(gaps):.1f} | {1e3 * median(gaps):.1f} | {moved:,.0f} |", flush=True)


def measure_pause() -> None:
    print("| longest gap, ms | usual gap, ms | MB moved |\n| --- | --- | --- |")
    config = json.loads(LLAMA_8B.read_text())
    with (
        model_folder(config) as folder,
        start_server(serve_command(folder, "--device cuda --prefill 0 --decode 2")) as server,
    ):
        for _ in range(MIGRATIONS):
            with_client(server.url, partial(drain_during_stream, server.url, config["vocab_size"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["preemptions", "pause"])
    measure_preemptions() if parser.parse_args().what == "preemptions" else measure_pause()


if __name__ == "__main__":
    main()
