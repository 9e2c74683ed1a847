"""The pictures in a prompt, and the tokens and positions that they take."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

MAX_PATCHES = 32_768  # in one picture, and in one pass of a vision tower
GEMMA4_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # for a picture; it was trained with these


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
    start: int = 0  # its first token's index in the prompt
    time: int = 0  # how many pictures of the same video come before it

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

    @property
    def label(self) -> bytes:
        """All that the keys and values of later tokens depend on."""
        return self.digest + repr((self.start, self.rows, self.columns, self.time)).encode()


def pictures_touching(pictures: Sequence[Picture], start: int, end: int) -> Sequence[Picture]:
    """The pictures that overlap a range of tokens. The marker token on either side counts as part
    of a picture, since it may go to the same experts."""
    first = bisect_right(pictures, start, key=lambda picture: picture.end + 1)
    return pictures[first : bisect_left(pictures, end, key=lambda picture: picture.start - 1)]


def rope_origins(pictures: Sequence[Picture]) -> Iterator[tuple[Picture, int, int]]:
    """For 3D RoPE. Yields each picture, the position from which its image or video counts time,
    rows and columns, and the offset from the index of a later text token to its position."""
    origin = offset = 0
    for picture in pictures:
        origin = origin if picture.time else picture.start + offset
        offset = origin + max(picture.time + 1, picture.rows, picture.columns) - picture.end
        yield picture, origin, offset
