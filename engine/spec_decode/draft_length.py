"""How many drafts a step should try. Plain arithmetic with no clock, so runs can be repeated."""

import math
from collections.abc import Sequence

_DECAY = 0.99  # the weight that an observation keeps after each step
_OVERHEAD = 0.02  # the cost of a draft's launches, sampling and attention, in plain steps
# A length is never tried unless it would gain this much with every draft right. A try in a batch
# that is bound by arithmetic costs several plain steps, and could win next to nothing.
_LEAST_BEST_CASE = 1.1


class DraftLength:
    """Picks the length that should give the most tokens for the step's cost.

    Acceptance is estimated as if one extra first draft had been right. While no drafts are tried,
    the real observations fade and that one prevails, so drafting is tried again now and then. If it
    never pays, those tries take about 1 - _DECAY of the time, whatever a draft costs.
    """

    def __init__(self, max_drafts: int, draft_cost: float, ridge_tokens: float) -> None:
        self._draft_cost = draft_cost  # the proposer's weights, as a share of the target's
        self._ridge_tokens = ridge_tokens
        self._tried = [0.0] * max_drafts  # by position: the rows that got so far
        self._accepted = [0.0] * max_drafts  # and those whose draft there was accepted

    def choose(self, rows: int) -> int:
        plain_rate = 1 / self._forward_cost(rows)
        best, best_rate = 0, plain_rate
        tokens = chance = rate = 1.0
        draft = _OVERHEAD + self._draft_cost * self._forward_cost(rows)
        for length, (tried, accepted) in enumerate(
            zip(self._tried, self._accepted, strict=True), 1
        ):
            rate = (accepted + rate) / (tried + 1)  # an untried position is like the one before
            chance *= rate
            tokens += chance
            cost = self._forward_cost(rows * (length + 1)) + length * draft
            if tokens / cost > best_rate and (length + 1) / cost > _LEAST_BEST_CASE * plain_rate:
                best, best_rate = length, tokens / cost
        return best

    def observe(self, rows_by_tokens: Sequence[int]) -> None:
        """Item i counts the rows that generated i + 1 tokens. Its length is the step's width."""
        reached = sum(rows_by_tokens)
        for position in range(len(self._tried)):
            self._tried[position] *= _DECAY
            self._accepted[position] *= _DECAY
            if position + 1 < len(rows_by_tokens):
                self._tried[position] += reached
                reached -= rows_by_tokens[position]
                self._accepted[position] += reached

    def _forward_cost(self, tokens: int) -> float:
        """Flat while reading the weights takes longer than the arithmetic, then proportional."""
        return math.hypot(1, tokens / self._ridge_tokens)
