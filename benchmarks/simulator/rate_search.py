"""The highest rate that a setup sustains, and the best of several setups.

Rates for each GPU stand on a ladder of rungs 2% apart, which makes a result a seed for any size.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from benchmarks.simulator.experiment import Setup

RUNG = 1.02
_LOWEST = -200  # a request a minute for each GPU

Sustains = Callable[[Setup, float], bool]


@dataclass(frozen=True)
class Found:
    setup: Setup
    rung: int

    @property
    def rate(self) -> float:
        return self.setup.gpus * RUNG**self.rung


@dataclass(frozen=True)
class Search:
    sustains: Sustains
    stride: int = 1  # rungs between the rate that it reports and one that failed

    def highest(self, guess: Found) -> Found:
        if self._holds(guess):
            return self._climb(guess)
        failed, leap = guess, self.stride
        while not self._holds(lower := replace(failed, rung=failed.rung - leap)):
            if lower.rung < _LOWEST:
                raise ValueError(f"{guess.setup} meets the limits at no rate")
            failed, leap = lower, 2 * leap
        return self._bisect(lower, leap)

    def best(self, best: Found, rivals: Iterable[Setup]) -> Found:
        """A rival that is no better costs one run."""
        for rival in rivals:
            if self._holds(higher := Found(rival, best.rung + self.stride)):
                best = self._climb(higher)
        return best

    def best_split(self, guess: Found, step: int) -> Found:
        """Uphill, `step` actors at a time: one role limits each side of the peak."""
        best = self.highest(guess)
        for change in step, -step:
            while 0 < (prefill := best.setup.prefill + change) < best.setup.gpus:
                before, best = best, self.best(best, [replace(best.setup, prefill=prefill)])
                if best is before:
                    break
            if best.setup != guess.setup:
                break
        return best

    def _climb(self, held: Found) -> Found:
        leap = self.stride
        while self._holds(higher := replace(held, rung=held.rung + leap)):
            held, leap = higher, 2 * leap
        return self._bisect(held, leap)

    def _bisect(self, held: Found, gap: int) -> Found:
        while (gap := gap // 2) >= self.stride:
            if self._holds(higher := replace(held, rung=held.rung + gap)):
                held = higher
        return held

    def _holds(self, found: Found) -> bool:
        return self.sustains(found.setup, found.rate)
