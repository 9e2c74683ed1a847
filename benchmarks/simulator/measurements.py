"""What was measured on a real GPU, and its file."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from tandem.commands.plan.simulator.hardware import GpuProfile, Hardware
from tandem.core.step_costs import StepCostModel

# The all-reduces of the 70B shape: two in each of 80 layers, in a ring of four over NVLink.
_ALL_REDUCES, _ALL_REDUCE_SECONDS = 2 * 80, 10e-6
_ALL_REDUCE_TOKEN_SECONDS = 8192 * 2 * 1.5 / 350e9


class ServedRequest(NamedTuple):
    at: float  # seconds from the start of the run, like the next three
    first: float
    second: float
    end: float
    p99_gap: float
    prompt: int
    output: int


@dataclass(frozen=True)
class Run:
    """A real run behind `tandem serve`, at the llama-8b shape."""

    prefill: int  # actors, beside one decode actor on the same GPU
    rate: float  # 0 where each request waited for the one before
    requests: list[ServedRequest]


@dataclass(frozen=True)
class Measurements:
    card: str  # the GPU's name
    profiles: dict[str, GpuProfile] = field(default_factory=dict)  # by shape
    runs: list[Run] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), separators=(",", ":")) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Measurements":
        fields = json.loads(path.read_text())
        profiles = {
            shape: GpuProfile(**profile | {"costs": StepCostModel(**profile["costs"])})
            for shape, profile in fields["profiles"].items()
        }
        runs = [
            Run(run["prefill"], run["rate"], [ServedRequest(*each) for each in run["requests"]])
            for run in fields["runs"]
        ]
        return cls(fields["card"], profiles, runs)


def shapes_of(measured: Measurements) -> dict[str, Hardware]:
    rank = measured.profiles["llama-70b-rank"]
    by_size = tuple(
        seconds + _ALL_REDUCES * (_ALL_REDUCE_SECONDS + size * _ALL_REDUCE_TOKEN_SECONDS)
        for size, seconds in zip(rank.costs.sizes, rank.costs.by_size, strict=True)
    )
    return {
        "8b": Hardware(measured.profiles["llama-8b"]),
        "70b": Hardware(replace(rank, costs=replace(rank.costs, by_size=by_size)), gpus=4),
    }
