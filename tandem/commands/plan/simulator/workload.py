"""What simulated clients send, and when."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

CACHE_BLOCK = 256  # tokens; the simulated prefix cache is no finer


class Turn(NamedTuple):
    prompt: int
    output: int
    blocks: Sequence[int] = ()  # an id for each full block, equal where the prefixes are equal
    pause: float = 0  # seconds after the answer to the turn before


class Arrival(NamedTuple):
    """A client that sends its turns one after the other."""

    at: float
    turns: Sequence[Turn]


class Workload(Protocol):
    def arrivals(self, rate: float, seconds: float) -> Iterator[Arrival]:
        """`rate` is in turns a second."""


def poisson_times(rate: float, seconds: float) -> Iterator[float]:
    """The same at any rate but for the scale, so that a search is not misled by chance."""
    rng = random.Random(0)
    times = itertools.accumulate(rng.expovariate(rate) for _ in itertools.count())
    return itertools.takewhile(lambda at: at < seconds, times)
