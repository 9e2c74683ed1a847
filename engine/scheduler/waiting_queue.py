"""The sequences that wait for a row and blocks."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile

from tandem.engine.sequence import Sequence


class WaitingQueue:
    """One that resumes stands before anything new, and after those that resumed earlier."""

    def __init__(self) -> None:
        self._lengths: OrderedDict[Sequence, int] = OrderedDict()
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._lengths)

    def add(self, sequence: Sequence) -> None:
        ahead = list(takewhile(lambda other: other.resumed, self)) if sequence.resumed else None
        self._lengths[sequence] = len(sequence.tokens)
        self.tokens += len(sequence.tokens)
        for early in () if ahead is None else reversed([*ahead, sequence]):
            self._lengths.move_to_end(early, last=False)

    def leave(self, sequence: Sequence) -> None:
        self.tokens -= self._lengths.pop(sequence, 0)
