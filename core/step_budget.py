"""How many prompt tokens a step may take beside its decoding rows, for a target gap between tokens.

The scheduler sizes its steps with this. The router and the controller predict them with it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from tandem.core.step_costs import StepCostModel, StepWork

_AIM = 0.85  # of the target; the rest is for the model's error and the tokens' way to the client
_MIN_GROWTH = 1.15  # prompts may lengthen the shortest step that advances them by so much
_SIZES_COMPARED = 3  # of those that fit, the largest

Prompt = tuple[float, float]  # tokens that are computed, and tokens that are left


@dataclass(frozen=True, slots=True)
class StepBudget:
    costs: StepCostModel
    max_tokens: int  # --max-num-batched-tokens
    target_seconds: float  # --target-itl-ms
    ttft_seconds: float  # --target-ttft-ms, which steers only the controller

    @property
    def aim_seconds(self) -> float:
        return _AIM * self.target_seconds

    @property
    def warning(self) -> str | None:
        shortest = self.costs.seconds(StepWork(tokens=1, logits=1))
        if shortest <= self.target_seconds:
            return None
        return (
            f"--target-itl-ms is {1e3 * self.target_seconds:g}, but the shortest step takes "
            f"{1e3 * shortest:,.2f} ms; steps will be as short as they can while prompts advance"
        )

    def fill_alone(self, prompts: Sequence[Prompt]) -> StepWork:
        """The step of an actor on which no stream waits."""
        return _with_prompts(StepWork(), prompts, self.max_tokens)

    def fill(self, decoding: StepWork, prompts: Sequence[Prompt]) -> StepWork:
        """The step that adds tokens of the prompts, in their order, to the decoding rows.

        It ends with the prompts or at one of the model's sizes. It misses the aim only if the
        decoding rows leave no room, since prompts always advance.
        """
        seconds, sizes = self.costs.seconds, self.costs.sizes
        most = min(decoding.tokens + sum(left for _, left in prompts), self.max_tokens)
        if seconds(whole := _with_prompts(decoding, prompts, most)) <= self.aim_seconds:
            return whole
        choices = [*sizes[bisect_right(sizes, decoding.tokens) : bisect_left(sizes, most)], most]

        def seconds_at(size: float) -> float:
            return seconds(_with_prompts(decoding, prompts, size))

        limit = max(self.aim_seconds, _MIN_GROWTH * seconds_at(choices[0]))
        end = bisect_right(choices, limit, 1, key=seconds_at)
        best, best_rate = choices[0], 0.0
        for size in choices[max(end - _SIZES_COMPARED, 0) : end]:
            taken = seconds_at(size)
            if taken <= limit and (rate := (size - decoding.tokens) / taken) > best_rate:
                best, best_rate = size, rate
        return _with_prompts(decoding, prompts, best)


def _with_prompts(work: StepWork, prompts: Sequence[Prompt], size: float) -> StepWork:
    """Adds the prompts' next tokens until the step has `size`."""
    for before, left in prompts:
        if (room := size - work.tokens) <= 0:
            break
        work = work.with_chunk(before, min(left, room), logits=left <= room)
    return work
