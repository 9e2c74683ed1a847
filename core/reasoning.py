"""Where a request's reasoning begins and ends. csrc/reasoning_budget.h follows the same rule."""

from typing import NamedTuple


class Reasoning(NamedTuple):
    """It begins in the prompt, or with an opening token that comes first in the output. The first
    closing token ends it for good."""

    opening: int
    closing: int
    has_begun: bool  # in the prompt
    max_tokens: int  # between the opening and the closing token

    def goes_on(self, was_on: bool, index: int, token: int) -> bool:
        """Whether it is under way after the output's token at `index`."""
        return token != self.closing if was_on else index == 0 and token == self.opening
