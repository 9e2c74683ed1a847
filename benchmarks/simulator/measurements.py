"""What was measured on a real GPU, and its file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from tandem.core.step_costs import StepCostModel


@dataclass(frozen=True)
class GpuProfile:
    """One rank of a model."""

    costs: StepCostModel
    pool_tokens: int
    block_size: int
    token_bytes: int  # of keys and values
    max_rows: int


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
