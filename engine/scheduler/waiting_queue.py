"""The order in which waiting sequences are admitted."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile

from tandem.engine.sequence import Sequence


class WaitingQueue:
    """First come, first served, except that resumed sequences go before all new ones."""

    def __init__(self) -> None:
        self._lengths: OrderedDict[Sequence, int] = OrderedDict()
        self.tokens = 0  # of all the waiting sequences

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

    def discard(self, sequence: Sequence) -> None:
        self.tokens -= self._lengths.pop(sequence, 0)
