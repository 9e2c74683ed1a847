"""The highest rate of Azure's conversations that a server on one GPU keeps within latency limits.

python -m benchmarks.gpu.real_traffic TRACES [--chunks 768 1024] [--rate 26]
    [--peer 'vllm serve MODEL --load-format dummy'] [--peer-rate 8]
"""

import argparse
import asyncio
import json
import math
import shlex
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.common.http_client import Client, Stream, with_client
from benchmarks.common.models import LLAMA_8B, model_folder, save_word_tokenizer
from benchmarks.common.server import fixed_chunk_flags, serve_command, start_server
from benchmarks.common.workloads import random_prompt
from benchmarks.simulator.traffic import load_workload
from tandem.commands.plan.simulator.workload import Arrival, Workload

CONFIG = json.loads(LLAMA_8B.read_text())
TTFT_SECONDS, GAP_SECONDS = 1.0, 0.050  # the second is for a request's p99 gap
REQUIRED_SHARE = 0.9
SECONDS, WARM_UP_REQUESTS = 20, 24


def is_within_limits(stream: Stream) -> bool:
    gap = np.quantile(stream.gaps or [0], 0.99, method="higher")
    return stream.first_token <= TTFT_SECONDS and bool(gap <= GAP_SECONDS)


def play(url: str, arrivals: Iterable[Arrival]) -> list[Stream]:
    vocab = CONFIG["vocab_size"]
    requests = [(at, random_prompt(turn.prompt, vocab), turn.output) for at, [turn] in arrivals]

    async def send_all(client: Client) -> list[Stream]:
        start, streams = time.monotonic(), []
        for at, prompt, output in requests:
            await asyncio.sleep(start + at - time.monotonic())
            streams.append(asyncio.create_task(client.stream(prompt, output)))
        return await asyncio.gather(*streams)

    return with_client(url, send_all)


def share_within_limits(url: str, workload: Workload, rate: int) -> float:
    streams = play(url, islice(workload.arrivals(rate, math.inf), rate * SECONDS))
    return sum(map(is_within_limits, streams)) / len(streams)


def search_rates(share_at: Callable[[int], float], first: int) -> dict[int, float]:
    """Steps from `first` to the nearest rate that passes while the next one fails, or down to 1."""
    shares, rate = {}, first
    while rate and rate not in shares:
        shares[rate] = share_at(rate)
        rate += 1 if shares[rate] >= REQUIRED_SHARE else -1
    return shares


def print_row(name: str, shares: dict[int, float]) -> None:
    highest = max((rate for rate, share in shares.items() if share >= REQUIRED_SHARE), default=0)
    tried = "; ".join(f"{rate}: {share:.0%}" for rate, share in sorted(shares.items()))
    print(f"| {name} | {highest} | {tried} |", flush=True)


def measure(command: list[str], workload: Workload, first: int) -> dict[int, float]:
    with start_server(command) as server:
        play(server.url, islice(workload.arrivals(first, math.inf), WARM_UP_REQUESTS))
        return search_rates(lambda rate: share_within_limits(server.url, workload, rate), first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder of the traces")
    parser.add_argument("--chunks", nargs="*", type=int, default=[768, 1024, 1280])
    parser.add_argument("--rate", type=int, default=26, help="requests a second to try first")
    parser.add_argument("--peer", help="another server's command; MODEL stands for the folder")
    parser.add_argument("--peer-rate", type=int, default=8)
    options = parser.parse_args()
    workload = load_workload("azure-conversations", options.traces)
    setups = {"the default flags": ""} | {
        f"fixed chunks of {n:,}": f"--prefill 0 {fixed_chunk_flags(n)}" for n in options.chunks
    }
    print("| server | highest rate | rates tried |\n| --- | --- | --- |")
    with model_folder(CONFIG) as folder:
        save_word_tokenizer(folder, CONFIG["vocab_size"])
        for name, flags in setups.items():
            print_row(name, measure(serve_command(folder, flags), workload, options.rate))
        if options.peer:
            command = [folder if word == "MODEL" else word for word in shlex.split(options.peer)]
            print_row("the peer", measure(command, workload, options.peer_rate))


if __name__ == "__main__":
    main()
