"""How many prompt tokens a step may take beside its decoding rows, for a target gap between tokens.

The scheduler sizes its steps with this. The router and the controller predict them with it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from tandem.core.step_costs import StepCostModel, StepWork

# A step aims below the target: by some times the model's mean error, and by a little for each
# stream, since an ingress writes a step's tokens stream by stream.
_ERRORS, _MAX_ERROR = 4, 0.15
_SECONDS_PER_STREAM = 30e-6
# A host stalls for about so long now and then. While few prompt tokens wait, a step leaves room for
# that as well, unless prompts would then get less than this.
_STALL_SECONDS = 0.012
_MIN_PROMPT_SHARE = 0.25  # prompt tokens in a step, for each token of its decoding rows
_GROWTH = 1.5  # of the shortest step, if even that misses the target
_SIZES_COMPARED = 2  # of those that fit, the largest
_MIN_GAIN = 1.02  # in prompt tokens a second, for which the smaller is taken

Prompt = tuple[float, float]  # tokens that are computed, and tokens that are left


@dataclass(frozen=True, slots=True)
class StepBudget:
    costs: StepCostModel
    max_tokens: int  # --max-num-batched-tokens
    target_seconds: float  # --target-itl-ms
    ttft_seconds: float  # --target-ttft-ms, which steers only the controller

    def aim_seconds(self, decoding: StepWork) -> float:
        """How long a step with these decoding rows should take at most."""
        margin = _ERRORS * min(self.costs.error, _MAX_ERROR)
        return self.target_seconds / (1 + margin) - _SECONDS_PER_STREAM * decoding.logits

    def stalls_streams(self, length: float, decoding: StepWork) -> bool:
        """Whether a prompt is so long that even the shortest chunk at its end misses the aim."""
        size = self.costs.sizes[min(self._first_size(decoding), len(self.costs.sizes) - 1)]
        count = min(size - decoding.tokens, length)
        step = decoding.with_chunk(length - count, count)
        return self.costs.seconds(step) > self.aim_seconds(decoding)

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

    def prefill_seconds(self, before: float, count: float) -> float:
        """What `count` prompt tokens after `before` computed ones cost, in full steps."""
        step = self.fill_alone([(before + count / 2, self.max_tokens)])
        return count * self.costs.seconds(step) / step.tokens

    def fill(self, decoding: StepWork, prompts: Sequence[Prompt]) -> StepWork:
        """The step that adds tokens of the prompts, in their order, to the decoding rows.

        It ends with the prompts or at one of the model's sizes. Prompts always advance, so it
        misses the aim if the decoding rows leave no room. If it must miss the target too, it grows
        a little more: few long gaps are better than many, and larger steps waste less.
        """
        seconds, sizes = self.costs.seconds, self.costs.sizes
        backlog = sum(left for _, left in prompts)
        most = min(decoding.tokens + backlog, self.max_tokens)
        choices = [*sizes[self._first_size(decoding) : bisect_left(sizes, most)], most]

        def seconds_at(size: float) -> float:
            return seconds(_with_prompts(decoding, prompts, size))

        shortest, aim = seconds_at(choices[0]), self.aim_seconds(decoding)
        spare = min(max(aim - shortest - _STALL_SECONDS, 0), _STALL_SECONDS)
        limit = aim - spare * max(1 - backlog / self.max_tokens, 0)
        if shortest > self.target_seconds:
            limit = _GROWTH * shortest
        if seconds(whole := _with_prompts(decoding, prompts, most)) <= limit:
            return whole
        end = bisect_right(choices, limit, 1, key=seconds_at)
        best, best_rate = choices[0], 0.0
        for size in reversed(choices[max(end - _SIZES_COMPARED, 0) : end]):
            taken = seconds_at(size)
            if taken <= limit and (rate := (size - decoding.tokens) / taken) > best_rate:
                best, best_rate = size, _MIN_GAIN * rate
        return _with_prompts(decoding, prompts, best)

    def _first_size(self, decoding: StepWork) -> int:
        """The index of the smallest size that leaves prompts their share."""
        return bisect_right(self.costs.sizes, (1 + _MIN_PROMPT_SHARE) * decoding.tokens)


def _with_prompts(work: StepWork, prompts: Sequence[Prompt], size: float) -> StepWork:
    """Adds the prompts' next tokens until the step has `size`."""
    for before, left in prompts:
        if (room := size - work.tokens) <= 0:
            break
        work = work.with_chunk(before, min(left, room), logits=left <= room)
    return work
