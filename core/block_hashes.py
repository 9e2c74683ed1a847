"""Block accounting for one KV pool: who holds each block, and which prefixes are cached."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tandem.core.pictures import Picture, touching


@dataclass(frozen=True)
class BlockCounts:
    total: int
    free: int
    cached: int  # held by nobody, but still found by its hash
    used: int


def root_hash(salt: str | None) -> bytes:
    """The parent of a prompt's first block. Only prompts with the same salt share blocks."""
    return hashlib.blake2s(salt.encode(errors="surrogatepass")).digest() if salt else b""


def block_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full block by all the tokens up to its end. Users choose them, hence SHA-256."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


def hash_of_block(
    parent: bytes, tokens: Sequence[int], pictures: Sequence[Picture], index: int, size: int
) -> bytes:
    """A picture's tokens are the same whatever it shows, so its label goes in too."""
    start, end = index * size, (index + 1) * size
    digest = block_hash(parent, tokens[start:end])
    for picture in touching(pictures, start, end) if pictures else ():
        digest = hashlib.sha256(picture.label + digest).digest()
    return digest


def is_landmark(depth: int) -> bool:
    """Routers know a cached prefix only at these depths: 1 to 8 blocks, 10, 12, 14, 16, 20, ..."""
    return depth % (1 << max(depth.bit_length() - 3, 0)) == 0


def landmark(digest: bytes) -> int:
    return int.from_bytes(digest[:7])


def landmarks(
    tokens: Sequence[int],
    block_size: int,
    salt: str | None = None,
    pictures: Sequence[Picture] = (),
) -> list[tuple[int, int]]:
    """A prompt's landmarks, each with the tokens up to it."""
    digest, found = root_hash(salt), []
    for depth in range(1, (len(tokens) - 1) // block_size + 1):
        digest = hash_of_block(digest, tokens, pictures, depth - 1, block_size)
        if is_landmark(depth):
            found.append((landmark(digest), depth * block_size))
    return found


class BlockPool:
    """Each block is free, cached or held. One with a hash is full and is never written again."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._free = list(reversed(range(total)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self.landmarks: set[int] = set()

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
        """The blocks of the longest prefix that is here. They are not held yet."""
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
        """Lets later prompts find a held block that has been filled. The first of its kind wins."""
        if digest not in self._by_hash:
            self._by_hash[digest] = block
            self._hash_of[block] = digest
            if is_landmark(depth):
                self.landmarks.add(landmark(digest))

    def forget(self) -> None:
        """Empties the cache. Held blocks stay with their holders, and are found no more."""
        self._free += self._cached
        for known in (self._cached, self._by_hash, self._hash_of, self.landmarks):
            known.clear()

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        digest = self._hash_of.pop(block)
        del self._by_hash[digest]
        self.landmarks.discard(landmark(digest))
        return block
