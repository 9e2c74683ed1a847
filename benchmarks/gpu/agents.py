"""Coding agents whose contexts outgrow a GPU's pool. Each waits for its last answer.

python -m benchmarks.gpu.agents TRACES [--agents 16] [--blocks 16384] [--setups fits colocated]
    [--peer 'vllm serve MODEL --load-format dummy --num-gpu-blocks-override 16384 ...']
"""

import argparse
import asyncio
import json
import shlex
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common.http_client import Client, Stream, with_client
from benchmarks.common.models import LLAMA_8B, model_folder, save_word_tokenizer
from benchmarks.common.server import serve_command, start_server
from benchmarks.common.workloads import random_prompt
from benchmarks.simulator.traffic import (
    AGENT_BLOCK,
    AGENT_TURNS,
    TRACE_FILES,
    agent_block_ids,
    agent_turn,
)

CONFIG = json.loads(LLAMA_8B.read_text()) | {"max_position_embeddings": 65536}
LONGEST_PROMPT = 50_000
WARM_UP_PROMPT = 9_000  # a server may compile kernels at its first request
SETUPS = {
    "fits": "--prefill 0",
    "colocated": "--prefill 0 --num-blocks {blocks}",
    "split": "--prefill 1 --num-blocks {blocks}",
    "no-host-tier": "--prefill 0 --num-blocks {blocks} --kv-offloading-size 0",
}


class Turn(NamedTuple):
    pause: float
    prompt: list[int]
    output: int


def make_turns(requests: Sequence[dict[str, Any]], vocab: int) -> list[Turn]:
    """Random tokens, which are equal where the trace's block ids are."""
    blocks: defaultdict[int, list[int]] = defaultdict(lambda: random_prompt(AGENT_BLOCK, vocab))
    turns = []
    for request in requests:
        turn = agent_turn(request)
        prompt = [token for block in agent_block_ids(request) for token in blocks[block]]
        prompt += random_prompt(turn.prompt - len(prompt), vocab)
        turns.append(Turn(turn.pause, prompt, turn.output))
    return turns


def read_agents(traces: Path, count: int) -> list[list[Turn]]:
    """The first conversations that have enough turns, and no prompt that is too long."""
    lines = (traces / TRACE_FILES["agents"][0]).read_text().splitlines()
    conversations = [
        requests
        for line in lines
        if len(requests := json.loads(line)["requests"][:AGENT_TURNS]) == AGENT_TURNS
        and max(request["input_length"] for request in requests) <= LONGEST_PROMPT
    ]
    return [make_turns(requests, CONFIG["vocab_size"]) for requests in conversations[:count]]


def play(url: str, agents: Sequence[Sequence[Turn]]) -> list[list[Stream]]:
    """The agents start a second apart."""

    async def converse(client: Client, delay: float, turns: Sequence[Turn]) -> list[Stream]:
        await asyncio.sleep(delay)
        streams = []
        for turn in turns:
            await asyncio.sleep(turn.pause)
            streams.append(await client.stream(turn.prompt, turn.output))
        return streams

    async def converse_all(client: Client) -> list[list[Stream]]:
        return await asyncio.gather(*(converse(client, *each) for each in enumerate(agents)))

    return with_client(url, converse_all)


def measure(name: str, url: str, agents: Sequence[Sequence[Turn]]) -> None:
    play(url, [[Turn(0, random_prompt(WARM_UP_PROMPT, CONFIG["vocab_size"]), 8)]])
    began = time.monotonic()
    streams = play(url, agents)
    seconds, later = time.monotonic() - began, [each for turns in streams for each in turns[1:]]
    cached = sum(stream.cached_tokens for turns in streams for stream in turns)
    share = cached / sum(len(turn.prompt) for turns in agents for turn in turns)
    median, p90 = np.quantile([stream.first_token for stream in later], [0.5, 0.9])
    gap = np.quantile([gap for stream in later for gap in stream.gaps], 0.99)
    cold = np.median([turns[0].first_token for turns in streams])
    row = f"{seconds:.0f} | {share:.0%} | {median:.2f} s | {p90:.2f} s | {1e3 * gap:.0f} ms"
    print(f"| {name} | {row} | {cold:.2f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder of the traces")
    parser.add_argument("--agents", type=int, default=16)
    parser.add_argument("--blocks", type=int, default=16384)
    parser.add_argument("--setups", nargs="*", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--flags", default="", help="more, as --flags='--kv-offloading-size 64'")
    parser.add_argument("--peer", help="another server's command; MODEL stands for the folder")
    options = parser.parse_args()
    agents = read_agents(options.traces, options.agents)
    print("| server | seconds | cached | TTFT, p50 | p90 | ITL, p99 | first turns' TTFT, p50 |")
    print("| --- " * 7 + "|")
    with model_folder(CONFIG) as folder:
        save_word_tokenizer(folder, CONFIG["vocab_size"])
        commands = {
            name: serve_command(
                folder, f"{SETUPS[name]} {options.flags}".format(blocks=options.blocks)
            )
            for name in options.setups
        }
        if options.peer:
            words = shlex.split(options.peer)
            commands["the peer"] = [folder if word == "MODEL" else word for word in words]
        for name, command in commands.items():
            with start_server(command) as server:
                measure(name, server.url, agents)


if __name__ == "__main__":
    main()
