"""The interface of a place, other than the device's own pool, where cached blocks may lie."""

from collections.abc import Callable, Iterable
from typing import Protocol

from tandem.core.stats import TierName


class KVTier(Protocol):
    """Host memory is one, and so is each peer. `PrefixLoader` asks them in turn for the blocks that
    the device lacks. Only the engine thread calls a tier, and no call waits."""

    name: TierName

    def match(self, hashes: Iterable[bytes], depth: int) -> list[bytes]:
        """The first so many of a prefix's next blocks that are worth loading from here. The device
        has the `depth` blocks before them."""

    def load(self, hashes: list[bytes], blocks: list[int], on_done: Callable[[int], None]) -> None:
        """Begins to fill the device's `blocks` with what `match` has just returned.

        The engine thread calls `on_done` once, when nothing writes to them any more, with how many
        of the first ones are right. The others may hold anything.
        """
