"""The seconds that any step takes, fitted to the steps that were measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.simulator.measurements import Step

_KNOTS = (1, 32, 64, 128, 192, 256, 512, 1024, 2048, 4096, 8192)  # tokens in a step
_REWEIGHTINGS = 20


@dataclass(frozen=True)
class CostModel:
    by_tokens: Sequence[float]  # the matmuls, for each number of tokens in a step
    row: float  # for each decoding row: logits and sampling
    cached_token: float  # for each token that a decoding row reads
    pair: float  # for each prompt token and each token that it attends to
    ungraphed: float  # a step with a prompt chunk launches its kernels one by one

    def step(self, rows: int, cached: int, chunk: int = 0, pairs: float = 0) -> float:
        seconds = self.by_tokens[rows + chunk] + rows * self.row + cached * self.cached_token
        return seconds + self.ungraphed + pairs * self.pair if chunk else seconds

    def error(self, step: Step) -> float:
        """The model's error for this step, as a share of the measured time."""
        pairs = attention_pairs(step.chunk, step.chunk_context)
        return self.step(step.rows, step.rows * step.context, step.chunk, pairs) / step.seconds - 1

    @classmethod
    def fit(cls, steps: Sequence[Step]) -> "CostModel":
        """By least absolute relative errors, so that one stalled timing does not skew the fit."""
        rows, context, chunk, before, seconds = np.array(steps).T
        basis = [np.interp(rows + chunk, _KNOTS, unit) for unit in np.eye(len(_KNOTS))]
        pairs = [attention_pairs(*lengths) for lengths in zip(chunk, before, strict=True)]
        terms = np.array([*basis, rows, rows * context, pairs, chunk > 0]) / seconds
        sample_weights = np.ones(len(steps))
        for _ in range(_REWEIGHTINGS):
            weights = np.linalg.lstsq((terms * sample_weights).T, sample_weights)[0].tolist()
            sample_weights = np.maximum(abs(weights @ terms - 1), 0.01) ** -0.5
        by_tokens = np.interp(range(_KNOTS[-1] + 1), _KNOTS, weights[: len(_KNOTS)])
        return cls(by_tokens.tolist(), *weights[len(_KNOTS) :])


def attention_pairs(chunk: int, before: int) -> float:
    return chunk * (before + chunk / 2)
