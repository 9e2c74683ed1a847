"""Block accounting for one KV pool: who holds each block, and which prefixes are cached."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from tandem.core.block_counts import BlockCounts
from tandem.core.block_hashes import has_prefix_hash, prefix_hash
from tandem.core.prefix_hash_set import PrefixHashSet


class BlockPool:
    """Each block is free, cached or held. One with a hash is full and is never written again."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._free = list(reversed(range(total)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self.prefix_hashes = PrefixHashSet()  # what routers are told about this cache

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def counts(self) -> BlockCounts:
        free, cached = len(self._free), len(self._cached)
        return BlockCounts(self.total, free, cached, self.total - free - cached)

    def holders(self, block: int) -> int:
        return self._holders[block]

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

    def hold(self, blocks: Iterable[int]) -> None:
        """Adds a holder to blocks that are held or cached."""
        for block in blocks:
            if self._holders[block] == 0:
                del self._cached[block]
            self._holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            if self._holders[block] == 0:
                raise ValueError(f"block {block} has no holder")
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._hash_of:
                self._cached[block] = None
            else:
                self._free.append(block)

    def publish(self, block: int, digest: bytes, depth: int = 1) -> None:
        """Lets later prompts find a held block that is full, unless another has the same hash."""
        if digest not in self._by_hash:
            self._by_hash[digest] = block
            self._hash_of[block] = digest
            if has_prefix_hash(depth):
                self.prefix_hashes.add(prefix_hash(digest))

    def unpublish(self, block: int) -> None:
        """Later prompts no longer find a held block."""
        if (digest := self._hash_of.pop(block, None)) is not None:
            del self._by_hash[digest]
            self.prefix_hashes.discard(prefix_hash(digest))

    def reset_cache(self) -> None:
        """Empties the cache. Held blocks stay with their holders, but can no longer be found."""
        self._free += self._cached
        for known in (self._cached, self._by_hash, self._hash_of, self.prefix_hashes):
            known.clear()

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        self.unpublish(block)
        return block
