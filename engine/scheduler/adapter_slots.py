"""Which adapter each slot of the device holds, and the sequences that wait for a slot."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from tandem.engine.sequence import Sequence


class AdapterLoad(NamedTuple):
    """A copy from the host, which precedes a step."""

    slot: int
    adapter: str


class AdapterSlots:
    """A sequence claims its adapter's slot from its turn in the queue to its end. One that finds no
    slot is parked, so that others go on.

    While any is parked, one slot takes no new claims, and so comes free. Parked adapters get their
    slots in turn, each with claims for its share of the rows.
    """

    def __init__(self, count: int, max_rows: int) -> None:
        self._count, self._share = count, max(max_rows // max(count, 1), 1)
        self._slots: dict[str, int] = {}  # the least recently claimed first
        self._claims: dict[str, dict[Sequence, None]] = {}  # for each adapter in a slot
        self._parked: dict[str, dict[Sequence, None]] = {}
        self._closing: str | None = None
        self._pending: dict[int, str] = {}

    @property
    def resident(self) -> frozenset[str]:
        return frozenset(self._slots)

    @property
    def running(self) -> frozenset[str]:
        return frozenset(adapter for adapter, claims in self._claims.items() if claims)

    @property
    def awaited(self) -> frozenset[str]:
        return frozenset(self._parked)

    def parked(self) -> Iterator[Sequence]:
        return chain(*self._parked.values())

    def blocking(self) -> Iterable[Sequence]:
        """Those whose end the parked ones wait for."""
        return self._claims.get(self._closing or "", ())

    def slot_of(self, sequence: Sequence) -> int:
        """-1 if it has no adapter."""
        return self._slots[sequence.request.adapter] if sequence.request.adapter else -1

    def claim(self, sequence: Sequence) -> bool:
        adapter = sequence.request.adapter
        if not adapter or sequence in self._claims.get(adapter, ()):
            return True
        if adapter == self._closing or not self._make_resident(adapter):
            return False
        self._claims[adapter][sequence] = None
        return True

    def park(self, sequence: Sequence) -> None:
        self._parked.setdefault(sequence.request.adapter, {})[sequence] = None
        self._choose_closing()

    def is_parked(self, sequence: Sequence) -> bool:
        return sequence in self._parked.get(sequence.request.adapter, ())

    def release(self, sequence: Sequence) -> list[Sequence]:
        """For one that has ended, and that no step uses. Returns those that leave the park."""
        adapter, woken = sequence.request.adapter, list[Sequence]()
        self._claims.get(adapter, {}).pop(sequence, None)
        if self.is_parked(sequence):
            del self._parked[adapter][sequence]
            if not self._parked[adapter]:
                del self._parked[adapter]
        while self._parked and self._make_resident(first := next(iter(self._parked))):
            group = list(self._parked.pop(first))
            self._claims[first].update(dict.fromkeys(group[: self._share]))
            woken += group
        self._choose_closing()
        return woken

    def take_loads(self) -> tuple[AdapterLoad, ...]:
        loads = tuple(map(AdapterLoad._make, self._pending.items()))
        self._pending.clear()
        return loads

    def evict(self, adapter: str) -> None:
        """No sequence may claim it."""
        if adapter in self._slots:
            self._pending.pop(self._slots.pop(adapter), None)
            del self._claims[adapter]

    def _make_resident(self, adapter: str) -> bool:
        if adapter in self._slots:
            self._slots[adapter] = self._slots.pop(adapter)
            return True
        if len(self._slots) == self._count:
            if not (idle := next((each for each in self._slots if not self._claims[each]), None)):
                return False
            self.evict(idle)
        slot = self._slots[adapter] = min(set(range(self._count)) - set(self._slots.values()))
        self._claims[adapter], self._pending[slot] = {}, adapter
        return True

    def _choose_closing(self) -> None:
        if not self._parked:
            self._closing = None
        elif self._closing not in self._slots:
            self._closing = min(self._slots, key=lambda adapter: len(self._claims[adapter]))
