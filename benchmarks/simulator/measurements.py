"""What was measured on a real GPU, and its file."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple


class Step(NamedTuple):
    rows: int  # that decode
    context: int  # cached tokens of each of them
    chunk: int  # prompt tokens
    chunk_context: int  # cached tokens before them
    seconds: float


class ServedRequest(NamedTuple):
    at: float  # all times are seconds from the start of the run
    prompt: int
    output: int
    first: float
    end: float


@dataclass(frozen=True)
class Run:
    """A real run of one colocated actor behind `tandem serve`."""

    rate: float
    requests: list[ServedRequest]


@dataclass(frozen=True)
class Measurements:
    card: str  # the GPU's name
    shape: str
    pool_tokens: int
    block_size: int
    token_bytes: int  # of keys and values
    max_rows: int
    token_budget: int
    steps: list[Step]
    runs: list[Run]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), separators=(",", ":")) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Measurements":
        fields = json.loads(path.read_text())
        steps = [Step(*step) for step in fields.pop("steps")]
        runs = [
            Run(run["rate"], [ServedRequest(*request) for request in run["requests"]])
            for run in fields.pop("runs")
        ]
        return cls(**fields, steps=steps, runs=runs)
