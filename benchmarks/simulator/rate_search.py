"""The highest rate that a setup sustains, and the best of several setups.

The rate per GPU is `RATE_STEP ** level`, so one cluster size's result is a first guess for any.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from benchmarks.simulator.experiment import Setup

RATE_STEP = 1.02
_MIN_LEVEL = -200  # a request a minute for each GPU

Sustains = Callable[[Setup, float], bool]


@dataclass(frozen=True)
class Candidate:
    setup: Setup
    level: int

    @property
    def rate(self) -> float:
        return self.setup.gpus * RATE_STEP**self.level


@dataclass(frozen=True)
class RateSearch:
    sustains: Sustains
    stride: int = 1  # levels between the rate that it reports and one that failed

    def highest(self, guess: Candidate) -> Candidate:
        if self._is_sustained(guess):
            return self._climb(guess)
        failed, jump = guess, self.stride
        while not self._is_sustained(lower := replace(failed, level=failed.level - jump)):
            if lower.level < _MIN_LEVEL:
                raise ValueError(f"{guess.setup} meets the limits at no rate")
            failed, jump = lower, 2 * jump
        return self._bisect(lower, jump)

    def best(self, best: Candidate, alternatives: Iterable[Setup]) -> Candidate:
        """An alternative that is no better costs one run."""
        for setup in alternatives:
            if self._is_sustained(higher := Candidate(setup, best.level + self.stride)):
                best = self._climb(higher)
        return best

    def best_split(self, guess: Candidate, step: int) -> Candidate:
        """Hill climbing, `step` actors at a time: one role limits each side of the peak."""
        best = self.highest(guess)
        for change in step, -step:
            while 0 < (prefill := best.setup.prefill + change) < best.setup.gpus:
                before, best = best, self.best(best, [replace(best.setup, prefill=prefill)])
                if best is before:
                    break
            if best.setup != guess.setup:
                break
        return best

    def _climb(self, passed: Candidate) -> Candidate:
        jump = self.stride
        while self._is_sustained(higher := replace(passed, level=passed.level + jump)):
            passed, jump = higher, 2 * jump
        return self._bisect(passed, jump)

    def _bisect(self, passed: Candidate, gap: int) -> Candidate:
        while (gap := gap // 2) >= self.stride:
            if self._is_sustained(higher := replace(passed, level=passed.level + gap)):
                passed = higher
        return passed

    def _is_sustained(self, candidate: Candidate) -> bool:
        return self.sustains(candidate.setup, candidate.rate)
