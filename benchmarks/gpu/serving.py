"""Times `tandem serve` on one GPU with streaming clients, split and colocated, beside tandem.LLM.

python -m benchmarks.gpu.serving [--setups default split-4096] [--plot gaps.svg]
"""

import argparse
import asyncio
import json
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.common.http_client import Client, with_client
from benchmarks.common.models import LLAMA_8B, save_word_tokenizer
from benchmarks.common.server import fixed_chunk_flags, start_server
from benchmarks.common.workloads import Workload, random_prompt, time_workload, workloads
from tandem import LLM

VOCAB = json.loads(LLAMA_8B.read_text())["vocab_size"]
MIXED = workloads()["mixed"]
MIXED_TOKENS = sum(output for _, output in MIXED.lengths)
SHORT, LONG = 128, 4096  # prompt tokens
STREAMS, STREAM_TOKENS, LONG_PROMPTS_PER_SECOND = 32, 1024, 4
IDLE_RUNS, IDLE_SECONDS = 21, 0.05

SETUPS = {
    "default": "",
    "colocated-8192": f"--prefill 0 {fixed_chunk_flags(8192)}",
    "colocated-4096": f"--prefill 0 {fixed_chunk_flags(4096)} --api-server-count 4",
    "split-4096": f"--prefill 1 {fixed_chunk_flags(4096)} --api-server-count 4",
    "colocated-512": f"--prefill 0 {fixed_chunk_flags(512)} --api-server-count 4",
    "split-512": f"--prefill 1 {fixed_chunk_flags(512)} --api-server-count 4",
}


@dataclass(frozen=True)
class ServingResult:
    mixed_rate: float
    tokens_per_chunk: float  # in `mixed`; above 1, the ingress merged tokens to keep up
    first_token: float
    hand_off: float
    gaps: list[float]  # of the streams, while long prompts arrive
    stream_rate: float
    long_first_token: float


def measure_offline(folder: str) -> tuple[float, float]:
    """Tokens a second in `mixed`, and the seconds to an idle first token."""
    llm, rng = LLM(folder, load_format="dummy", device="cuda"), random.Random(0)
    ttfts = []
    for _ in range(IDLE_RUNS):
        time.sleep(IDLE_SECONDS)
        ttfts.append(time_workload(llm, Workload(0, [(SHORT, 1)]), VOCAB, rng))
    return MIXED_TOKENS / time_workload(llm, MIXED, VOCAB, rng), median(ttfts)


async def measure(client: Client) -> ServingResult:
    ttfts, hand_offs = [], []
    for _ in range(IDLE_RUNS):
        await asyncio.sleep(IDLE_SECONDS)
        ttfts.append((await client.stream(random_prompt(SHORT, VOCAB), 1)).first_token)
        # The second token waits for the hand-off and a step, and later ones for a step alone.
        second, *later = (await client.stream(random_prompt(LONG, VOCAB), 8)).gaps
        hand_offs.append(second - median(later))

    prompts, start = (
        [random_prompt(length, VOCAB) for length, _ in MIXED.lengths],
        time.perf_counter(),
    )
    mixed = await asyncio.gather(
        *(
            client.stream(prompt, output, MIXED.temperature)
            for prompt, (_, output) in zip(prompts, MIXED.lengths, strict=True)
        )
    )
    mixed_rate = MIXED_TOKENS / (time.perf_counter() - start)

    streams = asyncio.gather(
        *(client.stream(random_prompt(SHORT, VOCAB), STREAM_TOKENS) for _ in range(STREAMS))
    )
    start, long_requests = time.perf_counter(), []
    while not (await asyncio.wait([streams], timeout=1 / LONG_PROMPTS_PER_SECOND))[0]:
        long_requests.append(asyncio.create_task(client.stream(random_prompt(LONG, VOCAB), 8)))
    stream_rate = STREAMS * STREAM_TOKENS / (time.perf_counter() - start)
    return ServingResult(
        mixed_rate=mixed_rate,
        tokens_per_chunk=MIXED_TOKENS / sum(len(stream.arrivals) for stream in mixed),
        first_token=median(ttfts),
        hand_off=median(hand_offs),
        gaps=[gap for stream in streams.result() for gap in stream.gaps],
        stream_rate=stream_rate,
        long_first_token=median(
            stream.first_token for stream in await asyncio.gather(*long_requests)
        ),
    )


def plot(results: dict[str, ServingResult], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes, shares = figure.subplots(), np.geomspace(1e-3, 1, 200)
    for name, result in results.items():
        gaps = 1e3 * np.quantile(result.gaps, 1 - shares)
        axes.semilogy(gaps, shares, "-" if "split" in name else "--", label=name)
    axes.axhline(0.01, color="grey", linewidth=0.5)
    axes.set(xlabel="gap between tokens, ms", ylabel="share of gaps that are longer", xlim=0)
    axes.set_title(f"{STREAMS} streams while {LONG:,}-token prompts arrive")
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--plot", type=Path, help="a file for the gaps' distribution")
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(LLAMA_8B, f"{folder}/config.json")
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # its exit frees the GPU
            rate, first = process.submit(measure_offline, folder).result()
        print(f"tandem.LLM: mixed {rate:,.0f} tokens/s, idle first token {1e3 * first:.1f} ms\n")
        print(
            "| setup | ready, s | mixed, tokens/s | of LLM's | tokens a chunk | first token, ms "
            "added | hand-off, ms | p99 gap, ms | streams, tokens/s | long first token, ms |\n"
            + "| --- " * 10
            + "|"
        )
        save_word_tokenizer(folder, VOCAB)
        serve = [sys.executable, "-m", "tandem", "serve", folder, "--load-format=dummy"]
        for name in options.setups:
            with start_server([*serve, "--device=cuda", *SETUPS[name].split()]) as server:
                result = results[name] = with_client(server.url, measure)
            print(
                f"| {name} | {server.start_seconds:.0f} | {result.mixed_rate:,.0f} "
                f"| {result.mixed_rate / rate:.2f} | {result.tokens_per_chunk:.2f} "
                f"| {1e3 * (result.first_token - first):.1f} | {1e3 * result.hand_off:.1f} "
                f"| {1e3 * np.quantile(result.gaps, 0.99):.1f} | {result.stream_rate:,.0f} "
                f"| {1e3 * result.long_first_token:.0f} |",
                flush=True,
            )
    if options.plot:
        pairs = {name: each for name, each in results.items() if name.endswith(("4096", "512"))}
        plot(pairs, options.plot)


if __name__ == "__main__":
    main()
