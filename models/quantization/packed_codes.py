"""Codes that are still packed into words, so that a rank unpacks only its own part of a matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.uint8]

_WORD_CODES = 8  # the most that a word holds
_TILE_ROWS, _TILE_COLUMNS = 256, 2048  # unpacked at a time, so that they stay in the cache


@dataclass(frozen=True)
class PackedCodes:
    """Sliced like an array, and unpacked by `np.asarray`."""

    # Gives some rows and columns of the whole matrix. Their bounds are multiples of 8, and may lie
    # beyond its end.
    unpack: Callable[[slice, slice], Codes]
    rows: range
    columns: range

    @classmethod
    def along_rows(cls, words: NDArray[Any], bits: int, columns: int) -> Self:
        """For [rows, words], with neighbouring columns in a word."""
        per_word = 8 * words.itemsize // bits

        def unpack(rows: slice, columns: slice) -> Codes:
            own = words[rows, columns.start // per_word : columns.stop // per_word]
            own = own.copy(order="K")  # a transposition is quicker once the words lie together
            return unpack_bits(own, bits, columns.stop - columns.start)

        return cls(unpack, range(len(words)), range(columns))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def __getitem__(self, key: tuple[slice, slice]) -> Self:
        return replace(self, rows=self.rows[key[0]], columns=self.columns[key[1]])

    def take_rows(self, indices: NDArray[np.int32]) -> Self:
        """Some rows, ascending."""
        stored = indices + self.rows.start

        def unpack(rows: slice, columns: slice) -> Codes:
            own = stored[rows]
            around, _ = _widen(range(own[0], own[-1] + 1))
            return self.unpack(around, columns)[own - around.start]

        return replace(self, unpack=unpack, rows=range(len(indices)))

    def __array__(self, dtype: object = None, copy: object = None) -> Codes:
        out = np.empty(self.shape, np.uint8)
        for row in range(0, len(self.rows), _TILE_ROWS):
            for column in range(0, len(self.columns), _TILE_COLUMNS):
                tile = np.s_[row : row + _TILE_ROWS, column : column + _TILE_COLUMNS]
                out[tile] = self[tile]._unpack_at_once()
        return out

    def _unpack_at_once(self) -> Codes:
        (rows, own_rows), (columns, own_columns) = _widen(self.rows), _widen(self.columns)
        return self.unpack(rows, columns)[own_rows, own_columns]


def _widen(span: range) -> tuple[slice, slice]:
    """The whole words around a span, and its place within them."""
    start, stop = span.start - span.start % _WORD_CODES, span.stop + -span.stop % _WORD_CODES
    return slice(start, stop), slice(span.start - start, span.stop - start)


def unpack_bits(words: NDArray[Any], bits: int, count: int) -> Codes:
    """The first `count` codes of each row. A word holds its first code in its lowest bits."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        pairs = data.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        data = pairs.view(np.uint8)
    return data[:, :count]


def words_for(count: int, bits: int) -> int:
    """The 32-bit words that hold `count` codes."""
    return -(-count * bits // 32)
