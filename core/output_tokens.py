"""A request's new output tokens, as an actor sends them to the ingress."""

import marshal
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tandem.core.request import FinishReason

TopLogprobs = tuple[
    tuple[int, float], ...
]  # the likeliest tokens at a position, with their logprobs
TokenScore = tuple[
    float, TopLogprobs
]  # of a prompt token: its logprob, and what else could have stood there
# The same as little-endian pairs of an int32 and a float32. As tuples they are 60 objects a token,
# which an engine has no time to make, pickle or free between two steps.
PackedTop = bytes

_TOP_PAIR = struct.Struct("<if")
_PART_SCORES = 64
_MARSHAL_VERSION = 2  # the last that does not look for shared objects, which is slow


def unpack_top(packed: PackedTop) -> TopLogprobs:
    return tuple(_TOP_PAIR.iter_unpack(packed))


class PackedScores(Sequence[TokenScore]):
    """Scores on their way to a client, unpacked part by part as they are read.

    There can be millions of values, in a message that has other requests' tokens too. Pickling and
    unpickling them all would hold those up for a second.
    """

    def __init__(self, length: int, parts: Sequence[bytes]) -> None:
        self._length = length
        self.parts = parts
        self._unpacked: tuple[int, Sequence[TokenScore]] = (-1, ())  # the part last read

    @classmethod
    def of(cls, scores: Sequence[TokenScore]) -> "PackedScores":
        if isinstance(scores, PackedScores):
            return scores
        parts = [
            marshal.dumps(tuple(scores[start : start + _PART_SCORES]), _MARSHAL_VERSION)
            for start in range(0, len(scores), _PART_SCORES)
        ]
        return cls(len(scores), parts)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[at] for at in range(self._length)[index])
        part, at = divmod(range(self._length)[index], _PART_SCORES)
        if self._unpacked[0] != part:
            self._unpacked = (part, marshal.loads(self.parts[part]))
        return self._unpacked[1][at]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)


class PromptReport(NamedTuple):
    """What the actor that generated a request's first token knows about its prompt."""

    cached_tokens: int = 0
    scores: Sequence[TokenScore] = ()  # if they were asked for, from the second token on

    def __reduce__(self) -> tuple[object, ...]:
        return PromptReport, (self.cached_tokens, self.scores and PackedScores.of(self.scores))


@dataclass(frozen=True, slots=True)
class Tokens:
    request_id: str
    index: int  # of the first of these in the output
    ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None
    tops: Sequence[PackedTop] = ()  # one for each token, if they were asked for
    prompt: PromptReport | None = None  # at index 0

    def __reduce__(self) -> tuple[object, ...]:
        """Each step sends one for each request, and a dataclass's default pickling is slower."""
        fields = (self.request_id, self.index, self.ids, self.logprobs, self.finish_reason)
        return Tokens, (*fields, self.tops, self.prompt)
