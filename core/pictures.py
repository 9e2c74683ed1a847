"""The pictures in a prompt, and what follows from where they stand."""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple, Self

MAX_PATCHES = 32_768  # of one picture, and of all that a vision tower takes at once


class Size(NamedTuple):
    frames: int
    height: int
    width: int


@dataclass(frozen=True)
class Picture:
    """What a vision tower encodes apart from all else: an image, one tile of an image, or two
    frames of a video. Its tokens follow each other in the prompt, row by row."""

    size: Size
    rows: int  # of tokens
    columns: int
    digest: bytes  # of the size and the pixels
    pixels: bytes = field(repr=False, compare=False)  # [frames, height, width, RGB] uint8
    start: int = 0  # its first token's place in the prompt
    time: int = 0  # how many pictures of the same video stand before it

    @classmethod
    def of(cls, pixels: bytes, size: Size, rows: int, columns: int, time: int = 0) -> Self:
        digest = hashlib.sha256(repr(tuple(size)).encode())
        digest.update(pixels)
        return cls(size, rows, columns, digest.digest(), pixels, time=time)

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens
