"""How full a given split of the roles would be under some traffic, within the latency limits.

The cost model gives what a decode actor does in a second at each batch size: its output tokens, and
the prompt tokens that fit beside them. Prefill actors do the rest of the prompts.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tandem.cluster.common.messages import ActorSnapshot
from tandem.cluster.controller.policy.traffic import Work
from tandem.core.step_budget import StepBudget
from tandem.core.step_costs import StepWork

_USABLE = 0.8  # of a decode actor's rows and blocks; the rest is for prompts and for growth
_BATCH_SIZES, _BATCH_RATIO = 20, 0.8  # that are tried, down from the largest
_QUEUEING = 2  # a first token waits for about so many prompts before an actor counts as full


class Rates(NamedTuple):
    """Tokens a second, of one actor."""

    output: float
    prompt: float


@dataclass(frozen=True)
class Capacity:
    traffic: Work  # a second's
    ttft_seconds: float
    prefill_rate: float
    decode_rates: list[Rates]  # the ways in which a decode actor can run

    @classmethod
    def of(cls, actor: ActorSnapshot, traffic: Work) -> "Capacity":
        """All actors are taken to be like `actor`."""
        budget = actor.status.report.step_budget
        assert budget, "every worker fits a cost model"
        prompt_context = traffic.prompt_pairs / max(traffic.prefill_tokens, 1e-9)
        length = traffic.prefill_tokens / max(traffic.prompts, 1e-9)
        context = max(traffic.decode_keys / max(traffic.decode_rows, 1e-9), 1)

        def in_time(rate: float) -> float:
            """A slow actor must be idle more often, if first tokens are to meet their limit."""
            return rate and rate / (1 + _QUEUEING * length / rate / budget.ttft_seconds)

        full = StepWork(budget.max_tokens, pairs=budget.max_tokens * prompt_context, span=1)
        rows = _USABLE * min(actor.info.max_rows, actor.info.endpoint.pool_tokens / context)
        decode_rates = [
            Rates(rates.output, in_time(rates.prompt))
            for step in range(_BATCH_SIZES)
            for rates in _decode_rates(budget, rows * _BATCH_RATIO**step, context, prompt_context)
        ]
        prefill_rate = in_time(full.tokens / budget.costs.seconds(full))
        return cls(traffic, budget.ttft_seconds, prefill_rate, decode_rates)

    def load(self, prefill: int, decode: int) -> float:
        """1 where the actors just keep up. It is infinite if they cannot meet the limits at all."""
        outputs, prompts = self.traffic.decode_rows, self.traffic.prefill_tokens
        return min(
            (
                max(outputs / (decode * rates.output), prompts / prompt_rate)
                for rates in self.decode_rates
                if (prompt_rate := prefill * self.prefill_rate + decode * rates.prompt)
            ),
            default=math.inf,
        )


def _decode_rates(
    budget: StepBudget, rows: float, context: float, prompt_context: float
) -> list[Rates]:
    """With prompt tokens in no step, in some and in all. Steps must meet the target."""
    decoding = StepWork(rows, rows, rows * context)
    mixed = budget.fill(decoding, [(prompt_context, budget.max_tokens)])
    plain_seconds, mixed_seconds = budget.costs.seconds(decoding), budget.costs.seconds(mixed)
    if plain_seconds > budget.aim_seconds:
        return []
    shares = (0, 0.125, 0.25, 0.5, 1) if mixed_seconds <= budget.target_seconds else (0,)
    return [
        Rates(rows / seconds, share * (mixed.tokens - rows) / seconds)
        for share in shares
        for seconds in [share * mixed_seconds + (1 - share) * plain_seconds]
    ]
