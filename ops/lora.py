"""The ops of csrc/lora.h."""

from typing import NamedTuple

import numpy as np

from tandem.ops.batch import BoundBatch
from tandem.ops.call_recorder import CallRecorder
from tandem.ops.matmul import NO_SCALES, TokenScales
from tandem.ops.quant_gemm import SWIGLU, GatedActivation
from tandem.ops.tensor import Tensor

TILE = 16  # tokens; ranks are padded to a multiple of it too
ALIGNMENT = 32  # a matrix's inputs or outputs are padded to a multiple of it
SPAN = 1024  # the inputs that one thread block of a GPU sums
ENTRY = np.dtype([("a", "i8"), ("b", "i8"), ("rank", "i4"), ("scale", "f4")])  # LoraEntry


def max_tiles(tokens: int, slots: int) -> int:
    return min(tokens, (tokens + (TILE - 1) * (slots + 1)) // TILE)


class AdapterTiles(NamedTuple):
    """A step's tokens, sorted by adapter."""

    slots: Tensor  # [tiles] int32, -1 for no adapter
    tokens: Tensor  # [tiles, TILE] int32, -1 where a tile is not full
    scratch: Tensor  # [2 * rows] int32


class LoraMemory(NamedTuple):
    slots: Tensor  # [slots, bytes] uint8: an adapter in each
    max_rank: int  # a multiple of TILE
    partials: Tensor  # [tiles * TILE * parts * spans * max_rank] float32, scratch


class LoraParts(NamedTuple):
    """Those of one projection."""

    columns: Tensor  # [parts, 4] int32: the first input and their number, and so for the outputs
    first_entry: int  # in a slot's table
    max_inputs: int
    max_outputs: int
    has_whole_vecs: bool  # all parts' outputs start and end at multiples of 8


class LoraKernels:
    """The ops of `Kernels` for adapters."""

    _c: CallRecorder

    def group_by_adapter(
        self, bound: BoundBatch, tiles: AdapterTiles, slots: int, entries: int, tokens: int
    ) -> None:
        """Sorts the packed tokens by their rows' `adapter_slot`."""
        self._c.group_by_adapter(bound.addresses, *tiles, slots, entries, tokens)

    def add_lora(
        self,
        tiles: AdapterTiles,
        memory: LoraMemory,
        parts: LoraParts,
        x: Tensor,
        out: Tensor,
        tokens: int,
        gated: Tensor | None = None,
        activation: GatedActivation = SWIGLU,
        scales: TokenScales = NO_SCALES,
    ) -> None:
        """out += scale * B * A * x, with each token's own adapter. `out` may be float32. With
        `gated`, that gets the `swiglu` of the sum, and `out` may stay as it is."""
        gating = (gated, *scales, activation.as_bytes)
        self._c.add_lora(*tiles[:2], *memory, *parts, x, out, *gating, tokens)
