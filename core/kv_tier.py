"""The interface of a place, other than the device's own pool, where cached blocks may lie."""

from collections.abc import Callable, Iterable
from typing import Protocol

from tandem.core.stats import TierName


class PrefixSearch(Protocol):
    """One request's prefix. Depths count `block_size` tokens."""

    @property
    def depth(self) -> int:
        """That the request has already."""

    @property
    def most(self) -> int:
        """That a cache may give it."""

    @property
    def can_stop_anywhere(self) -> bool:
        """Whether each start of a cached prefix is of use, which a window or a state prevents."""

    @property
    def digests(self) -> Callable[[range], Iterable[bytes]]:
        """Gives its hashes at some indices."""

    def deepest(self, is_cached: Callable[[bytes], bool]) -> int:
        """The greatest depth from which it could go on with those blocks and its own."""


class KVTier(Protocol):
    """Host memory is one, and so is each peer. `PrefixLoader` asks them in turn for the blocks that
    the device lacks. Only the engine thread calls a tier, and no call waits."""

    name: TierName

    def find(self, search: PrefixSearch, on_found: Callable[[int], None]) -> None:
        """The engine thread calls `on_found` once, perhaps at once, with the depth up to which the
        prefix is worth loading from here."""

    def load(self, hashes: list[bytes], blocks: list[int], on_done: Callable[[int], None]) -> None:
        """Begins to fill the device's `blocks` with some of what `find` has just found.

        The engine thread calls `on_done` once, when nothing writes to them any more, with how many
        of the first ones are right. The others may hold anything.
        """
