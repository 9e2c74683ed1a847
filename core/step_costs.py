"""How long a step takes. An actor fits the model and publishes it; no clock is read here."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_MIN_SHARE = 0.01  # of some measured step, for each term; a term at 0 could never be corrected
_MAX_LOG_ERROR = 0.3  # a stalled step counts as no slower than this
_ERROR_STEPS = 100  # over which the error is averaged
_RETURN_GAIN = 0.002  # towards the fit, since a size that seems too slow is not tried again
_TERM_GAIN, _SCALE_GAIN = 0.2, 0.02  # how much of a step's error is corrected at once


class StepWork(NamedTuple):
    """What a step's time depends on."""

    tokens: float = 0
    logits: float = 0  # positions that go through the LM head
    keys: float = 0  # cached tokens that the decoding rows read
    pairs: float = 0  # of a prompt token and a token that it attends to
    span: float = 0  # the most tokens that one of the prompt chunks attends to

    def with_chunk(self, before: float, count: float, logits: float = 0) -> "StepWork":
        """Adds `count` tokens of a prompt, which follow `before` computed ones."""
        return StepWork(
            self.tokens + count,
            self.logits + logits,
            self.keys,
            self.pairs + count * (before + count / 2),
            max(self.span, before + count),
        )


@dataclass(frozen=True, slots=True)
class StepCostModel:
    """A sum of terms, in seconds, times `scale`."""

    sizes: tuple[int, ...]  # token counts at which the matmuls run well; ascending, from 1
    by_size: tuple[float, ...]  # the layers' matmuls at each size, and in between by interpolation
    per_logit: float
    per_key: float
    per_pair: float
    per_prompt_step: float  # a step with a prompt chunk replays no CUDA graph
    min_chunk: int = 1  # a shorter chunk's attention leaves part of the device idle
    scale: float = 1.0
    error: float = 0.04  # relative, the mean over the latest steps with prompts
    fitted: tuple[float, ...] = ()  # `by_size` before any correction

    def seconds(self, work: StepWork) -> float:
        tokens, logits, keys, pairs, span = work
        upper, weight = self._locate(tokens)
        total = (1 - weight) * self.by_size[upper - 1] + weight * self.by_size[upper]
        total += logits * self.per_logit + keys * self.per_key
        if span:
            total += max(pairs, self.min_chunk * span) * self.per_pair + self.per_prompt_step
        return self.scale * total

    def corrected(self, work: StepWork, seconds: float) -> "StepCostModel":
        """Each term takes its share of a measured step's error. `scale` takes a little too, so
        that sizes which are out of use follow a device that has become slower or faster."""
        predicted = self.seconds(work)
        error = math.log(max(seconds, 1e-9) / predicted)
        error = max(-_MAX_LOG_ERROR, min(error, _MAX_LOG_ERROR))
        gain = _TERM_GAIN * error * self.scale / predicted
        by_size, (upper, weight) = list(self.by_size), self._locate(work.tokens)
        by_size[upper - 1] *= math.exp(gain * (1 - weight) * by_size[upper - 1])
        by_size[upper] *= math.exp(gain * weight * by_size[upper])
        fitted = self.fitted or self.by_size
        if work.span:
            pairs = zip(by_size, fitted, strict=True)
            by_size = [now * (first / now) ** _RETURN_GAIN for now, first in pairs]
        logit, key, pair, prompt_step = (
            rate * math.exp(gain * rate * amount)
            for rate, amount in zip(self._rates, _amounts(work, self.min_chunk), strict=True)
        )
        scale = self.scale * math.exp(_SCALE_GAIN * error)
        mean = self.error + (abs(error) - self.error) / _ERROR_STEPS * bool(work.span)
        rates = logit, key, pair, prompt_step
        return StepCostModel(
            self.sizes, tuple(by_size), *rates, self.min_chunk, scale, mean, fitted
        )

    @classmethod
    def fit(
        cls, steps: Sequence[tuple[StepWork, float]], sizes: Iterable[int], min_chunk: int
    ) -> "StepCostModel":
        """By least relative errors. Past the largest size that was measured, the matmuls' time is
        taken to be proportional to the tokens."""
        tokens, seconds = np.array([(work.tokens, taken) for work, taken in steps]).T
        sizes = sorted({1, *(max(size, 2) for size in sizes)})
        knots = [size for size in sizes if size in tokens]
        by_knot = [np.interp(tokens, knots, unit) for unit in np.eye(len(knots))]
        amounts = np.array([_amounts(work, min_chunk) for work, _ in steps]).T
        terms = np.array([*by_knot, *amounts]) / seconds
        largest = np.maximum(terms.max(axis=1), 1 / seconds.max())
        shares = np.linalg.lstsq(terms.T / largest, np.ones(len(steps)))[0]
        rates = (np.maximum(shares, _MIN_SHARE) / largest).tolist()
        *measured, logit, key, pair, prompt_step = rates
        by_size = np.interp(sizes, knots, measured) * np.maximum(np.divide(sizes, knots[-1]), 1)
        return cls(tuple(sizes), tuple(by_size.tolist()), logit, key, pair, prompt_step, min_chunk)

    @property
    def _rates(self) -> tuple[float, ...]:
        return self.per_logit, self.per_key, self.per_pair, self.per_prompt_step

    def _locate(self, tokens: float) -> tuple[int, float]:
        """The index of the size above, and how far `tokens` is towards it from the one below."""
        sizes = self.sizes
        upper = bisect_left(sizes, tokens, 1, len(sizes) - 1)
        return upper, max((tokens - sizes[upper - 1]) / (sizes[upper] - sizes[upper - 1]), 0)


def _amounts(work: StepWork, min_chunk: int) -> tuple[float, ...]:
    """What each of the model's rates is multiplied with."""
    return work.logits, work.keys, max(work.pairs, min_chunk * work.span), bool(work.span)
