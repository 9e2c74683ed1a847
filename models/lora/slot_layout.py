"""How one rank's share of an adapter lies in a slot of the device: a table, and then the matrices.

An adapter takes only as many bytes as its own ranks need, so that is all that paging copies.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tandem.models.loader.sharding import Shard
from tandem.models.lora.adapter import Adapter, Bfloat16s, LowRank
from tandem.ops.device import HostArray
from tandem.ops.lora import ALIGNMENT, ENTRY, TILE

_TABLE_ALIGNMENT = 256  # bytes


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclass(frozen=True)
class LoraPart:
    """Some rows of one weight, and the columns of a layer's buffers that they connect."""

    weight: str
    shape: tuple[int, ...]  # of this rank's share of the weight
    rows: range  # of that share
    first_input: int = 0
    first_output: int = 0
    is_transposed: bool = False  # the layer multiplies by the transpose of those rows

    @property
    def inputs(self) -> int:
        return len(self.rows) if self.is_transposed else self.shape[1]

    @property
    def outputs(self) -> int:
        return self.shape[1] if self.is_transposed else len(self.rows)


class _Factor(NamedTuple):
    """A matrix in a slot. Parts that have the same one share it."""

    weight: str
    rows: range | None  # of the adapter's b; None for its a
    is_second: bool  # to be multiplied by, which makes it an entry's `b`
    width: int

    def size(self, rank: int) -> int:
        return 2 * round_up(rank, TILE) * round_up(self.width, ALIGNMENT)


class SlotLayout:
    """The layers add their parts as they are built. All ranks have the same ones."""

    def __init__(self) -> None:
        self.parts: list[LoraPart] = []

    def slot_bytes(self, max_rank: int) -> int:
        factors = {factor for part in self.parts for factor in _factors(part)}
        return self._table_bytes + sum(factor.size(max_rank) for factor in factors)

    def pack(self, adapter: Adapter, shard: Shard) -> HostArray:
        table = np.zeros(len(self.parts), ENTRY)
        offsets: dict[_Factor, int] = {}
        end, pieces = self._table_bytes, []
        for index, part in enumerate(self.parts):
            if whole := adapter.matrices.get(part.weight):
                own, rank = _share(whole, part.shape, shard), len(whole.a)
                for factor in (each for each in _factors(part) if each not in offsets):
                    offsets[factor], end = end, end + factor.size(rank)
                    pieces.append(_arrange(own, factor))
                table[index] = (*map(offsets.get, _factors(part)), round_up(rank, TILE), own.scale)
        start = np.pad(table.view(np.uint8), (0, self._table_bytes - table.nbytes))
        return np.concatenate([start, *(piece.reshape(-1).view(np.uint8) for piece in pieces)])

    @property
    def _table_bytes(self) -> int:
        return round_up(len(self.parts) * ENTRY.itemsize, _TABLE_ALIGNMENT)


def _factors(part: LoraPart) -> Iterator[_Factor]:
    """In the order in which the inputs pass them."""
    first, second = (part.rows, None) if part.is_transposed else (None, part.rows)
    yield _Factor(part.weight, first, False, part.inputs)
    yield _Factor(part.weight, second, True, part.outputs)


def _share(whole: LowRank, shape: tuple[int, ...], shard: Shard) -> LowRank:
    """With a share of the inputs, the ranks' results add up as their base matrices' do."""
    rows, columns = shard.span(len(whole.b), shape[0]), shard.span(whole.a.shape[1], shape[1])
    a, b = whole.a[:, columns.start : columns.stop], whole.b[rows.start : rows.stop]
    return LowRank(a, b, whole.scale)


def _arrange(own: LowRank, factor: _Factor) -> Bfloat16s:
    """As `LoraEntry` in csrc/lora.h describes it."""
    rows = factor.rows
    by_rank = own.a if rows is None else own.b[rows.start : rows.stop].T
    padded = np.pad(by_rank, ((0, -len(by_rank) % TILE), (0, -factor.width % ALIGNMENT)))
    if factor.is_second:
        padded = padded.reshape(len(padded) // 2, 2, -1).swapaxes(1, 2)
    return np.ascontiguousarray(padded)
