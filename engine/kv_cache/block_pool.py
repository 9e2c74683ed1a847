"""Block accounting for one KV pool: who holds each block, and which prefixes are cached."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from tandem.core.block_counts import BlockCounts
from tandem.core.block_hashes import BlockKey, has_prefix_hash, prefix_hash
from tandem.core.prefix_hash_set import PrefixHashSet


class BlockPool:
    """Each block is free, cached or held. One with a hash is full and is never written again.

    The device's blocks have one, and so do the host tier's slots.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._free = list(reversed(range(total)))
        # A cached block is in one of these two, and the next to be evicted comes first.
        self._duplicated: OrderedDict[int, None] = OrderedDict()  # the other tier has it too
        self._cached: OrderedDict[int, None] = OrderedDict()  # evicted only after those
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._depths = [0] * total  # of those that have a hash
        self.prefix_hashes = PrefixHashSet()  # what routers are told about this cache

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._by_hash

    @property
    def available(self) -> int:
        return self.spare + len(self._cached)

    @property
    def spare(self) -> int:
        """The blocks that can be allocated without losing any cached one for good."""
        return len(self._free) + len(self._duplicated)

    def counts(self) -> BlockCounts:
        free, available = len(self._free), self.available
        return BlockCounts(self.total, free, available - free, self.total - available)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def key_of(self, block: int) -> BlockKey | None:
        digest = self._hash_of.get(block)
        return None if digest is None else (digest, self._depths[block])

    def allocate(self, count: int) -> list[int]:
        if count > self.available:
            raise ValueError(f"{count} blocks wanted but {self.available} available")
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix. The caller does not hold them yet."""
        blocks = []
        for digest in hashes:
            if digest not in self._by_hash:
                break
            blocks.append(self._by_hash[digest])
        return blocks

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """Like `match`, but it skips the hashes that are missing."""
        return [self._by_hash[digest] for digest in hashes if digest in self._by_hash]

    def least_recent(self, count: int) -> list[int]:
        """The cached blocks that would be lost first, once the spare ones are gone."""
        return list(islice(self._cached, count))

    def keys_by_recency(self) -> Iterable[BlockKey]:
        """Of the cached blocks, the latest used first. So a prefix's start comes before its end."""
        blocks = chain(reversed(self._cached), reversed(self._duplicated))
        return ((self._hash_of[block], self._depths[block]) for block in blocks)

    def hold(self, blocks: Iterable[int]) -> None:
        """Adds a holder to blocks that are held or cached."""
        for block in blocks:
            if self._holders[block] == 0:
                del (self._cached if block in self._cached else self._duplicated)[block]
            self._holders[block] += 1

    def release(self, blocks: Sequence[int], are_duplicated: bool = False) -> None:
        cached = self._duplicated if are_duplicated else self._cached
        # Backwards, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            if self._holders[block] == 0:
                raise ValueError(f"block {block} has no holder")
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._hash_of:
                cached[block] = None
            else:
                self._free.append(block)

    def touch(self, hashes: Iterable[bytes]) -> None:
        """Counts as a use of those that are here. The first will be evicted last."""
        self.hold(blocks := self.find(hashes))
        self.release(blocks)

    def publish(self, block: int, digest: bytes, depth: int = 1) -> None:
        """Lets later prompts find a held block that is full, unless another has the same hash.
        Routers do not hear of one whose `depth` is 0."""
        if digest not in self._by_hash:
            self._by_hash[digest] = block
            self._hash_of[block], self._depths[block] = digest, depth
            if depth and has_prefix_hash(depth):
                self.prefix_hashes.add(prefix_hash(digest))

    def unpublish(self, block: int) -> None:
        """Later prompts no longer find a held block."""
        if (digest := self._hash_of.pop(block, None)) is not None:
            del self._by_hash[digest]
            if self._depths[block]:
                self.prefix_hashes.discard(prefix_hash(digest))

    def forget(self, hashes: Iterable[bytes]) -> None:
        """Later prompts no longer find these, held or not."""
        self.hold(blocks := self.find(hashes))
        for block in blocks:
            self.unpublish(block)
        self.release(blocks)

    def reset_cache(self) -> None:
        """Empties the cache. Held blocks stay with their holders, but can no longer be found."""
        self._free += chain(self._duplicated, self._cached)
        queues = self._duplicated, self._cached
        for known in (*queues, self._by_hash, self._hash_of, self.prefix_hashes):
            known.clear()

    def _evict(self) -> int:
        block, _ = (self._duplicated or self._cached).popitem(last=False)
        self.unpublish(block)
        return block
