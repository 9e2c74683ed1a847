"""Times three workloads over HTTP on the CPU, beside llama.cpp if it is given.

python -m benchmarks.cpu.throughput [--peer 'llama-server --model smollm2-f16.gguf']
"""

import argparse
import os
import random
import shlex
import statistics
import sys
import time
from contextlib import ExitStack

from benchmarks.common.http_client import time_streams
from benchmarks.common.models import SMOLLM2
from benchmarks.common.server import Server, start_server

RUNS = 7
WORKLOADS = {  # name: (clients, prompt tokens, output tokens)
    "single": (1, 32, 128),
    "batch": (16, 128, 64),
    "prefill": (1, 1024, 1),
}


def time_alone(
    server: Server, servers: list[Server], prompts: list[list[int]], output: int
) -> float:
    with ExitStack() as others:
        for other in servers:
            if other is not server:
                others.enter_context(other.frozen())
        time.sleep(0.5)  # it may just have been resumed, with timers to catch up on
        return time_streams(server.url, prompts, output)


def measure_rates(servers: list[Server], name: str, rng: random.Random) -> list[float]:
    """The servers take turns, on new prompts each run, so that no prefix cache can help."""
    clients, prompt, output = WORKLOADS[name]
    runs = []
    for _ in range(1 + RUNS):
        prompts = [rng.choices(range(1000, 40000), k=prompt) for _ in range(clients)]
        runs.append([time_alone(server, servers, prompts, output) for server in servers])
    tokens = clients * (prompt if name == "prefill" else output)
    return [tokens / statistics.median(seconds) for seconds in zip(*runs[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=shlex.split, help="llama-server, with the same weights")
    peer, cores = parser.parse_args().peer, len(os.sched_getaffinity(0))
    commands = [[sys.executable, "-m", "tandem", "serve", SMOLLM2, "--device=cpu", "--prefill=0"]]
    if peer:
        commands.append([*peer, "--threads", str(cores), "--parallel", "16", "--ctx-size", "20480"])
    print(f"{cores} cores. The median of {RUNS} runs, after one to warm up.\n")
    print("| workload | tokens/s | peer, tokens/s | ratio |\n" + "| --- " * 4 + "|")
    with ExitStack() as stack:
        servers, rng = [stack.enter_context(start_server(c)) for c in commands], random.Random(0)
        for name in WORKLOADS:
            ours, *theirs = measure_rates(servers, name, rng)
            against = f"{theirs[0]:.0f} | {ours / theirs[0]:.2f}" if theirs else " | "
            unit = "in" if name == "prefill" else "out"
            print(f"| {name} | {ours:.0f} {unit} | {against} |", flush=True)


if __name__ == "__main__":
    main()
