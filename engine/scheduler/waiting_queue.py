"""The order in which waiting sequences are admitted."""

from collections.abc import Iterator
from itertools import chain

from tandem.core.fair_queue import FairQueue
from tandem.engine.scheduler.adapter_slots import AdapterSlots
from tandem.engine.sequence import Sequence


class WaitingQueue:
    """Resumed sequences go first, in the order that they came. New ones share a `FairQueue`.
    One whose adapter has no slot steps aside until it has."""

    def __init__(self, slots: AdapterSlots) -> None:
        self.slots = slots
        self._parked = self._parked_tokens = 0
        self._resumed: dict[Sequence, int] = {}  # with their lengths
        self._resumed_tokens = 0
        self._new: FairQueue[Sequence] = FairQueue()

    def __len__(self) -> int:
        return len(self._resumed) + len(self._new) + self._parked

    def __iter__(self) -> Iterator[Sequence]:
        return chain(self._resumed, self._new, self.slots.parked())

    @property
    def tokens(self) -> int:
        return self._resumed_tokens + self._new.tokens + self._parked_tokens

    def add(self, sequence: Sequence) -> None:
        if sequence.resumed:
            self._resumed[sequence] = len(sequence.tokens)
            self._resumed_tokens += len(sequence.tokens)
        else:
            self._new.add(sequence, sequence.request, len(sequence.tokens))

    def candidates(self) -> Iterator[Sequence]:
        """The one whose turn it is, and then the one that may pass it while long prompts run."""
        while self._resumed or self._new:
            if self._claim(first := next(iter(self._resumed), None) or self._first_new()):
                yield first
                break
        if self._new and self._claim(shortest := self._new.shortest()):
            yield shortest

    def admit(self, sequence: Sequence) -> None:
        if sequence in self._new:
            self._new.serve(sequence)
        else:
            self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        self._resumed_tokens -= self._resumed.pop(sequence, 0)
        self._new.discard(sequence)

    def release_slot(self, sequence: Sequence) -> None:
        """For one that has ended, and that no step uses."""
        if not sequence.request.adapter:
            return
        self._count_parked(sequence, -self.slots.is_parked(sequence))
        for woken in self.slots.release(sequence):
            self._count_parked(woken, -1)
            self.add(woken)

    def _first_new(self) -> Sequence:
        """One that keeps a slot from an urgent sequence inherits its priority."""
        first = self._new.first()
        level = first.request.priority
        holders = (s for s in self.slots.blocking() if s.request.priority > level)
        holder = next(filter(self._new.__contains__, holders), None)
        is_urgent = holder and any(s.request.priority <= level for s in self.slots.parked())
        return holder if holder and is_urgent else first

    def _claim(self, sequence: Sequence) -> bool:
        if not (has_slot := self.slots.claim(sequence)):
            self.discard(sequence)
            self.slots.park(sequence)
            self._count_parked(sequence, 1)
        return has_slot

    def _count_parked(self, sequence: Sequence, sign: int) -> None:
        self._parked += sign
        self._parked_tokens += sign * len(sequence.tokens)
