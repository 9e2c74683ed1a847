"""A run of a request's output, as it travels from an actor to whoever asked for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tandem.core.request import FinishReason

TopLogprobs = tuple[
    tuple[int, float], ...
]  # the likeliest tokens at a position, with their logprobs
TokenScore = tuple[
    float, TopLogprobs
]  # of a prompt token: its logprob, and what else could have stood there


class PromptReport(NamedTuple):
    """From the actor that made a request's first token."""

    cached_tokens: int = 0
    scores: tuple[TokenScore, ...] = ()  # if they were asked for, from the second token on


@dataclass(frozen=True, slots=True)
class Tokens:
    request_id: str
    index: int  # of the first of these in the output
    ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None
    tops: Sequence[TopLogprobs] = ()  # one for each token, if they were asked for
    prompt: PromptReport | None = None  # at index 0

    def __reduce__(self) -> tuple[object, ...]:
        """Each step sends one for each request, and a dataclass's own way is slower."""
        usual = (self.request_id, self.index, self.ids, self.logprobs, self.finish_reason)
        return Tokens, (*usual, self.tops, self.prompt)
