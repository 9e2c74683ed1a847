"""A request's new output tokens, as an actor sends them to the ingress."""

import pickle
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

_PART_SCORES = 256


class PromptReport(NamedTuple):
    """What the actor that generated a request's first token knows about its prompt."""

    cached_tokens: int = 0
    scores: tuple[TokenScore, ...] = ()  # if they were asked for, from the second token on

    def __reduce__(self) -> tuple[object, ...]:
        """In parts, since pickle holds the GIL, and there can be millions of values."""
        starts = range(0, len(self.scores), _PART_SCORES)
        parts = [pickle.dumps(self.scores[start : start + _PART_SCORES]) for start in starts]
        return _report_from_parts, (self.cached_tokens, parts)


def _report_from_parts(cached_tokens: int, parts: list[bytes]) -> PromptReport:
    scores = tuple(score for part in parts for score in pickle.loads(part))
    return PromptReport(cached_tokens, scores)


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
        """Each step sends one for each request, and a dataclass's default pickling is slower."""
        fields = (self.request_id, self.index, self.ids, self.logprobs, self.finish_reason)
        return Tokens, (*fields, self.tops, self.prompt)
