"""The workloads: public traces, and a made-up mix that shifts. Requests arrive at random."""

import csv
import json
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tandem.commands.bench.trace import read_trace
from tandem.commands.plan.simulator.workload import (
    CACHE_BLOCK,
    Arrival,
    Turn,
    Workload,
    poisson_times,
)

AGENT_BLOCK, AGENT_TURNS = 64, 8  # the tokens that a block id stands for, and the most turns

_SIGMA = 0.5  # made-up lengths are log-normal, with this deviation of the logarithm
_MAX_LENGTH_FACTOR = 2.5  # times the mean, so that every request fits in 8,192 positions
_AGENT_PAUSE_SECONDS, _AGENT_OUTPUT = 5, 512  # each at most


@dataclass(frozen=True)
class Trace:
    """Its conversations in their order, and then again with other text."""

    conversations: Sequence[Sequence[Turn]]

    def arrivals(self, rate: float, seconds: float) -> Iterator[Arrival]:
        turns = sum(map(len, self.conversations)) / len(self.conversations)
        for number, at in enumerate(poisson_times(rate / turns, seconds)):
            lap, index = divmod(number, len(self.conversations))
            shift = lap << 32
            yield Arrival(
                at,
                [
                    turn._replace(blocks=[b + shift for b in turn.blocks]) if lap else turn
                    for turn in self.conversations[index]
                ],
            )

    @classmethod
    def azure(cls, path: Path) -> "Trace":
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file))
        return cls([[Turn(int(r["ContextTokens"]), int(r["GeneratedTokens"]))] for r in rows])

    @classmethod
    def mooncake(cls, path: Path) -> "Trace":
        """Each of its ids stands for 512 tokens."""
        conversations = []
        for record in read_trace(path, "completions", None, needs_times=False):
            assert isinstance(record.prompt, int)
            ids = [2 * block + half for block in record.hash_ids for half in (0, 1)]
            blocks = ids[: (record.prompt - 1) // CACHE_BLOCK]
            conversations.append([Turn(record.prompt, record.output_tokens, blocks)])
        return cls(conversations)

    @classmethod
    def agents(cls, path: Path) -> "Trace":
        """WEKA's coding agents. Their ids hold only within a conversation."""
        conversations, known = [], dict[tuple[int, ...], int]()
        for number, line in enumerate(path.read_text().splitlines()):
            turns = []
            for request in json.loads(line)["requests"][:AGENT_TURNS]:
                ids, turn = agent_block_ids(request), agent_turn(request)
                blocks, step = [-1 - number], CACHE_BLOCK // AGENT_BLOCK
                for end in range(step, min(len(ids), (turn.prompt - 1) // AGENT_BLOCK) + 1, step):
                    blocks.append(
                        known.setdefault((blocks[-1], *ids[end - step : end]), len(known))
                    )
                turns.append(turn._replace(blocks=blocks[1:]))
            conversations.append(turns)
        return cls(conversations)


def agent_block_ids(request: dict[str, Any]) -> list[int]:
    return [i for first, count in request["hash_runs"] for i in range(first, first + count)]


def agent_turn(request: dict[str, Any]) -> Turn:
    """Without its blocks."""
    output = min(max(request["output_length"], 1), _AGENT_OUTPUT)
    pause = min(request["think_time"] or 0, _AGENT_PAUSE_SECONDS)
    return Turn(request["input_length"], output, pause=pause)


class Mix(NamedTuple):
    prompt: int  # mean tokens
    output: int


WRITING, CHAT, DOCUMENTS = Mix(250, 1000), Mix(1000, 300), Mix(3000, 100)


@dataclass(frozen=True)
class Shifting:
    """Equal phases, whose mix changes at once. The rate stays: holding the offered GPU work
    constant instead would make the traffic depend on the costs of the system under test."""

    phases: Sequence[Mix] = (WRITING, DOCUMENTS, CHAT)  # the first shift is the largest there is

    def arrivals(self, rate: float, seconds: float) -> Iterator[Arrival]:
        rng = random.Random(1)
        for at in poisson_times(rate, seconds):
            mix = self.phases[int(at / seconds * len(self.phases))]
            yield Arrival(at, [Turn(_length(rng, mix.prompt), _length(rng, mix.output))])


TRACE_FILES = {  # name: its file, and how to read it
    "azure-conversations": ("azure2023_conv.csv", Trace.azure),
    "azure-code": ("azure2023_code.csv", Trace.azure),
    "mooncake": ("mooncake_conversation.jsonl", Trace.mooncake),
    "agents": ("weka_agentic_128_sessions.jsonl", Trace.agents),
}


def load_workload(name: str, folder: Path) -> Workload:
    if name == "shifting":
        return Shifting()
    file, read = TRACE_FILES[name]
    return read(folder / file)


def _length(rng: random.Random, mean: int) -> int:
    factor = math.exp(rng.gauss(-(_SIGMA**2) / 2, _SIGMA))
    return max(round(mean * min(factor, _MAX_LENGTH_FACTOR)), 2)
