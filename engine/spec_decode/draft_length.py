"""How many drafts a step should try. Plain arithmetic with no clock, so runs can be repeated."""

import math
from collections.abc import Sequence

_MEMORY = 0.99  # what is left of an observation after each step
_OVERHEAD = 0.02  # of each draft, in plain steps: launches, sampling and attention


class DraftLength:
    """Picks the length that should give the most tokens for the step's cost.

    Acceptance is estimated as if one extra first draft had been right. While no drafts are tried,
    the real observations fade and that one prevails, so drafting is tried again now and then. If it
    never pays, those tries take about 1 - _MEMORY of the time, whatever a draft costs.
    """

    def __init__(self, most: int, draft_cost: float, ridge_tokens: float) -> None:
        self._draft_cost = draft_cost  # the proposer's weights, as a share of the target's
        self._ridge_tokens = ridge_tokens
        self._tried = [0.0] * most  # by position: rows that got so far, and those that passed it
        self._passed = [0.0] * most

    def choose(self, rows: int) -> int:
        best, best_rate = 0, 1 / self._pass_cost(rows)
        tokens = chance = rate = 1.0
        draft = _OVERHEAD + self._draft_cost * self._pass_cost(rows)
        for length, (tried, passed) in enumerate(zip(self._tried, self._passed, strict=True), 1):
            rate = (passed + rate) / (tried + 1)  # an untried position is like the one before
            chance *= rate
            tokens += chance
            cost = self._pass_cost(rows * (length + 1)) + length * draft
            if tokens / cost > best_rate:
                best, best_rate = length, tokens / cost
        return best

    def observe(self, rows_by_tokens: Sequence[int]) -> None:
        """Item i counts the rows that made i + 1 tokens, in a step with room for len() of them."""
        reached = sum(rows_by_tokens)
        for position in range(len(self._tried)):
            self._tried[position] *= _MEMORY
            self._passed[position] *= _MEMORY
            if position + 1 < len(rows_by_tokens):
                self._tried[position] += reached
                reached -= rows_by_tokens[position]
                self._passed[position] += reached

    def _pass_cost(self, tokens: int) -> float:
        """Flat while reading the weights takes longer than the arithmetic, then proportional."""
        return math.hypot(1, tokens / self._ridge_tokens)
