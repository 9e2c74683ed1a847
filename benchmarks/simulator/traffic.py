"""The traffic and its latency limits.

Requests arrive at one rate throughout, so only the mix shifts. Holding the offered GPU work
constant instead would make the traffic depend on the costs of the system under test.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

MAX_TTFT_SECONDS = 1.0
MAX_TPOT_SECONDS = 0.030  # a request's mean, from its first token to its last
SLO_ATTAINMENT = 0.9

_SIGMA = 0.5  # lengths are log-normal, with this deviation of the logarithm
_MAX_LENGTH_FACTOR = 2.5  # times the mean, so that every request fits in 8,192 positions


@dataclass(frozen=True)
class Mix:
    name: str
    prompt: int  # mean tokens
    output: int


WRITING = Mix("writing", 250, 1000)
CHAT = Mix("chat", 1000, 300)
DOCUMENTS = Mix("documents", 3000, 100)


class Arrival(NamedTuple):
    at: float
    prompt: int
    output: int


def arrivals(
    rate: float, phases: Sequence[Mix], phase_seconds: float, seed: int = 0
) -> Iterator[Arrival]:
    """A Poisson process whose mix changes at once from each phase to the next."""
    rng, now = random.Random(seed), 0.0
    while (now := now + rng.expovariate(rate)) < len(phases) * phase_seconds:
        mix = phases[int(now / phase_seconds)]
        yield Arrival(now, _length(rng, mix.prompt), _length(rng, mix.output))


def is_within_limits(first_token: float, rest: float, output: int) -> bool:
    """`first_token` is the seconds to the first token, and `rest` from there to the last."""
    return first_token <= MAX_TTFT_SECONDS and rest <= MAX_TPOT_SECONDS * (output - 1)


def _length(rng: random.Random, mean: int) -> int:
    factor = math.exp(rng.gauss(-(_SIGMA**2) / 2, _SIGMA))
    return max(round(mean * min(factor, _MAX_LENGTH_FACTOR)), 2)
