"""The order in which waiting sequences are admitted."""

from collections.abc import Iterator
from itertools import chain

from tandem.core.fair_queue import FairQueue
from tandem.engine.sequence import Sequence


class WaitingQueue:
    """Resumed sequences go first, in the order that they came. New ones share a `FairQueue`."""

    def __init__(self) -> None:
        self._resumed: dict[Sequence, int] = {}  # with their lengths
        self._resumed_tokens = 0
        self._new: FairQueue[Sequence] = FairQueue()

    def __len__(self) -> int:
        return len(self._resumed) + len(self._new)

    def __iter__(self) -> Iterator[Sequence]:
        return chain(self._resumed, self._new)

    @property
    def tokens(self) -> int:
        return self._resumed_tokens + self._new.tokens

    def add(self, sequence: Sequence) -> None:
        if sequence.resumed:
            self._resumed[sequence] = len(sequence.tokens)
            self._resumed_tokens += len(sequence.tokens)
        else:
            self._new.add(sequence, sequence.request, len(sequence.tokens))

    def candidates(self) -> Iterator[Sequence]:
        """The one whose turn it is, and then the one that may pass it while long prompts run."""
        yield next(iter(self._resumed)) if self._resumed else self._new.first()
        if self._new:
            yield self._new.shortest()

    def admit(self, sequence: Sequence) -> None:
        if sequence in self._new:
            self._new.serve(sequence)
        else:
            self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        self._resumed_tokens -= self._resumed.pop(sequence, 0)
        self._new.discard(sequence)
