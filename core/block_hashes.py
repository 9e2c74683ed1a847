"""The hashes by which the prefix cache finds a block, and a router finds an actor that has it."""

import hashlib
from array import array
from collections.abc import Sequence

from tandem.core.pictures import Picture, pictures_touching

BlockKey = tuple[bytes, int]  # a block's hash, and its depth: 1 for a prompt's first block


def root_hash(salt: str | None, adapter: str = "") -> bytes:
    """The parent of a prompt's first block. Only prompts with the same salt share blocks, and only
    under adapters with the same digest."""
    root = hashlib.blake2s(salt.encode(errors="surrogatepass")).digest() if salt else b""
    return hashlib.blake2s(adapter.encode() + root, person=b"adapter").digest() if adapter else root


def block_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Identifies a full block by all the tokens up to its end. Users choose them, hence SHA-256."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


def hash_of_block(
    parent: bytes, tokens: Sequence[int], pictures: Sequence[Picture], index: int, size: int
) -> bytes:
    """A picture's tokens are the same whatever it shows, so its label goes in too."""
    start, end = index * size, (index + 1) * size
    digest = block_hash(parent, tokens[start:end])
    for picture in pictures_touching(pictures, start, end) if pictures else ():
        digest = hashlib.sha256(picture.label + digest).digest()
    return digest


def has_prefix_hash(depth: int) -> bool:
    """Routers know a cached prefix only at these depths: 1 to 8 blocks, 10, 12, 14, 16, 20, ..."""
    return depth % (1 << max(depth.bit_length() - 3, 0)) == 0


def prefix_hash(digest: bytes) -> int:
    """The short form of a block's hash that routers get. A collision costs only a cache miss."""
    return int.from_bytes(digest[:7])


def prefix_hashes(
    tokens: Sequence[int],
    block_size: int,
    salt: str | None = None,
    pictures: Sequence[Picture] = (),
    adapter: str = "",
) -> list[tuple[int, int]]:
    """A prompt's prefix hashes, shortest prefix first, each with its length in tokens."""
    digest, found = root_hash(salt, adapter), []
    for depth in range(1, (len(tokens) - 1) // block_size + 1):
        digest = hash_of_block(digest, tokens, pictures, depth - 1, block_size)
        if has_prefix_hash(depth):
            found.append((prefix_hash(digest), depth * block_size))
    return found
