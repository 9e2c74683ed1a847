"""The highest rate that a setup sustains, and the best of several setups.

The rate per GPU is `RATE_STEP ** level`, so one cluster size's result is a first guess for any.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tandem.commands.plan.simulator.experiment import Setup

RATE_STEP = 1.02
MIN_LEVEL = -250  # a request in about two minutes for each GPU


@dataclass(frozen=True)
class Candidate:
    setup: Setup
    level: int

    @property
    def rate_per_gpu(self) -> float:
        """0 if it meets the limits at no rate."""
        return RATE_STEP**self.level if self.level >= MIN_LEVEL else 0


@dataclass(frozen=True)
class RateSearch:
    sustains: Callable[[Candidate], bool]

    def highest(self, guess: Candidate, jump: int = 1) -> Candidate:
        """`jump` is about how many levels the guess may be off."""
        if self.sustains(guess):
            return self._climb(guess, jump)
        failed = guess
        while (lower := replace(failed, level=failed.level - jump)).rate_per_gpu:
            if self.sustains(lower):
                return self._bisect(lower, failed.level)
            failed, jump = lower, 2 * jump
        return lower

    def best(self, best: Candidate, alternatives: Iterable[Setup]) -> Candidate:
        """An alternative that is no better costs one run."""
        for setup in alternatives:
            if self.sustains(higher := Candidate(setup, max(best.level + 1, MIN_LEVEL))):
                best = self._climb(higher, 1)
        return best

    def _climb(self, passed: Candidate, jump: int) -> Candidate:
        while self.sustains(higher := replace(passed, level=passed.level + jump)):
            passed, jump = higher, 2 * jump
        return self._bisect(passed, higher.level)

    def _bisect(self, passed: Candidate, failed: int) -> Candidate:
        while failed - passed.level > 1:
            if self.sustains(middle := replace(passed, level=(passed.level + failed) // 2)):
                passed = middle
            else:
                failed = middle.level
        return passed
