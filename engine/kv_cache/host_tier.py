"""The host tier's accounts: which blocks are saved when, and which of its slots they take.

A cached block is saved shortly before the device would evict it, so the two tiers are one LRU order
and hold few blocks twice. A copy holds its block and its slot until it has ended.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import compress, takewhile
from typing import Literal, Protocol

from tandem.core.block_hashes import BlockKey
from tandem.core.kv_tier import PrefixSearch
from tandem.core.stats import HostTierStats, TierName
from tandem.engine.kv_cache.block_pool import BlockPool

Direction = Literal["save", "restore"]

# An eighth of the smaller tier is kept spare on the device, so that most prompts wait for no save.
# It is refilled once an eighth of that is gone, since a copy of one block a step would be wasteful.
_SPARE_PART = _REFILL_PART = 8
_MAX_SAVED_AHEAD = 512  # blocks between two steps; the accounts take up to 10 µs for each
_SAVE_BYTES = 256 << 20  # of one copy; its blocks are spare only when all of it has ended


class HostCopier(Protocol):
    """Copies between the device's blocks and the host's slots, on every rank and beside steps."""

    num_slots: int
    block_bytes: int  # of all ranks together

    def copy(self, direction: Direction, blocks: list[int], slots: list[int]) -> Future[float]:
        """The result is the seconds that it took."""

    def wait_briefly(self, copies: list[Future[float]]) -> None:
        """Until one has ended, but not so long that a message would wait."""


@dataclass(frozen=True)
class _Save:
    blocks: list[int]  # in the order of eviction
    slots: list[int]  # some had their block already
    keys: list[BlockKey]
    copied: int  # the blocks that did not
    future: Future[float] | None


@dataclass(frozen=True)
class _Restore:
    blocks: list[int]
    slots: list[int]
    future: Future[float]
    on_done: Callable[[int], None]


class HostTier:
    name: TierName = "host"

    def __init__(self, pool: BlockPool, copier: HostCopier, min_waiting_length: int = 0) -> None:
        # A shorter prompt is computed so fast that it evicts unsaved blocks rather than wait.
        self.min_waiting_length = min_waiting_length
        self.slots = BlockPool(copier.num_slots)
        self._pool = pool
        self._copier = copier
        self._spare_target = max(min(pool.total, copier.num_slots) // _SPARE_PART, 1)
        self._saves: deque[_Save] = deque()  # they count as ended only in this order
        self._restores: list[_Restore] = []
        self.saving = 0  # blocks
        self._totals = HostTierStats(self.slots.counts())

    @property
    def is_copying(self) -> bool:
        return bool(self._saves or self._restores)

    def stats(self) -> HostTierStats:
        return self._totals._replace(blocks=self.slots.counts())

    def poll(self) -> None:
        """Takes in the copies that have ended, and saves ahead of the device's evictions."""
        self._end_saves()
        for restore in [restore for restore in self._restores if restore.future.done()]:
            self._restores.remove(restore)
            self._end_restore(restore)
        short = self._spare_target - self._pool.spare - self.saving
        if short * _REFILL_PART >= self._spare_target:
            self._save(min(short, _MAX_SAVED_AHEAD))

    def wait_briefly(self) -> None:
        first_save = [self._saves[0].future] if self._saves else []
        restores = [restore.future for restore in self._restores]
        self._copier.wait_briefly([*filter(None, first_save), *restores])

    # Restoring.

    def reach(self, search: PrefixSearch) -> int:
        slots, pool = self.slots, self._pool
        return search.deepest(lambda digest: digest in pool or digest in slots)

    def find(self, search: PrefixSearch, on_found: Callable[[int], None]) -> None:
        on_found(self.reach(search))

    def match(self, hashes: Iterable[bytes]) -> list[bytes]:
        """The first so many that only this tier has."""
        slots, pool = self.slots, self._pool
        return list(takewhile(lambda digest: digest in slots and digest not in pool, hashes))

    def load(self, hashes: list[bytes], blocks: list[int], on_done: Callable[[int], None]) -> None:
        self.slots.hold(slots := self.slots.match(hashes))
        future = self._copier.copy("restore", blocks, slots)
        self._restores.append(_Restore(blocks, slots, future, on_done))

    def _end_restore(self, restore: _Restore) -> None:
        """A slot that has lost its hash meanwhile, as in a reset, does not count."""
        totals, size = self._totals, len(restore.blocks) * self._copier.block_bytes
        self._totals = totals._replace(
            restored_bytes=totals.restored_bytes + size,
            restore_seconds=totals.restore_seconds + restore.future.result(),
        )
        count = sum(1 for _ in takewhile(self.slots.key_of, restore.slots))
        self.slots.release(restore.slots, are_duplicated=True)
        restore.on_done(count)

    # Saving.

    def make_spare(self, count: int, keep: Iterable[bytes] = ()) -> bool:
        """Whether so many of the device's blocks may be allocated now. If not, saves are under way
        that free them, and the caller should ask again. They leave the slots of `keep` alone."""
        pool = self._pool
        if count <= pool.spare:
            return True
        if (short := count - pool.spare - self.saving) > 0:
            self.slots.hold(kept := self.slots.find(keep))
            self._save(short + min(self._spare_target, _MAX_SAVED_AHEAD))  # others take some first
            self.slots.release(kept)
        return count <= pool.spare or (count <= pool.available and not self._saves)

    def _save(self, count: int) -> None:
        """The device's next blocks to be evicted, as far as there are slots for them."""
        pool, slots = self._pool, self.slots
        if not (blocks := pool.least_recent(count)):
            return
        keys = [key for block in blocks if (key := pool.key_of(block))]
        slots.hold(found := slots.find(digest for digest, _ in keys))  # or they might be evicted
        missing = [index for index, (digest, _) in enumerate(keys) if digest not in slots]
        end = missing[slots.available] if len(missing) > slots.available else len(blocks)
        per_copy = max(_SAVE_BYTES // self._copier.block_bytes, 1)
        for first in range(0, end, per_copy):
            part = slice(first, min(first + per_copy, end))
            self._begin_save(blocks[part], keys[part])
        slots.release(found)
        self._end_saves()

    def _begin_save(self, blocks: list[int], keys: list[BlockKey]) -> None:
        is_new = [digest not in self.slots for digest, _ in keys]
        self.slots.hold(found := self.slots.find(digest for digest, _ in keys))
        sources = list(compress(blocks, is_new))
        targets = self.slots.allocate(len(sources))
        old, new = iter(found), iter(targets)
        slots = [next(new if each else old) for each in is_new]
        self._pool.hold(blocks)
        self.saving += len(blocks)
        future = self._copier.copy("save", sources, targets) if sources else None
        self._saves.append(_Save(blocks, slots, keys, len(sources), future))

    def _end_saves(self) -> None:
        """A block that has lost its hash meanwhile, as in a reset, leaves its slot free."""
        pool, saves = self._pool, self._saves
        while saves and not ((future := saves[0].future) and not future.done()):
            save, totals = saves.popleft(), self._totals
            self._totals = totals._replace(
                saved_bytes=totals.saved_bytes + save.copied * self._copier.block_bytes,
                save_seconds=totals.save_seconds + (future.result() if future else 0),
            )
            for block, slot, key in zip(save.blocks, save.slots, save.keys, strict=True):
                if pool.key_of(block) == key:
                    self.slots.publish(slot, *key)
            self.slots.release(save.slots[::-1])
            pool.release(save.blocks[::-1], are_duplicated=True)
            self.saving -= len(save.blocks)
