"""The seconds that any step takes, fitted to the steps that were measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.simulator.measurements import Step

_KNOTS = (1, 32, 64, 128, 192, 256, 512, 1024, 2048, 4096, 8192)  # tokens in a step
_REWEIGHTINGS = 20


@dataclass(frozen=True)
class Costs:
    by_tokens: Sequence[float]  # the matmuls, for each number of tokens in a step
    row: float  # logits and sampling
    cached_token: float  # of a decoding row
    pair: float  # of a prompt token and one that it attends to
    ungraphed: float  # a step with a prompt chunk launches its kernels one by one

    def step(self, rows: int, cached: int, chunk: int = 0, pairs: float = 0) -> float:
        seconds = self.by_tokens[rows + chunk] + rows * self.row + cached * self.cached_token
        return seconds + self.ungraphed + pairs * self.pair if chunk else seconds

    def error(self, step: Step) -> float:
        """As a share of the measured time."""
        pairs = attended(step.chunk, step.chunk_context)
        return self.step(step.rows, step.rows * step.context, step.chunk, pairs) / step.seconds - 1

    @classmethod
    def fit(cls, steps: Sequence[Step]) -> "Costs":
        """By least absolute relative errors, so that a stall in one timing does not bend it."""
        rows, context, chunk, before, seconds = np.array(steps).T
        hats = [np.interp(rows + chunk, _KNOTS, unit) for unit in np.eye(len(_KNOTS))]
        pairs = [attended(*lengths) for lengths in zip(chunk, before, strict=True)]
        terms = np.array([*hats, rows, rows * context, pairs, chunk > 0]) / seconds
        trust = np.ones(len(steps))
        for _ in range(_REWEIGHTINGS):
            weights = np.linalg.lstsq((terms * trust).T, trust)[0].tolist()
            trust = np.maximum(abs(weights @ terms - 1), 0.01) ** -0.5
        by_tokens = np.interp(range(_KNOTS[-1] + 1), _KNOTS, weights[: len(_KNOTS)])
        return cls(by_tokens.tolist(), *weights[len(_KNOTS) :])


def attended(chunk: int, before: int) -> float:
    return chunk * (before + chunk / 2)
