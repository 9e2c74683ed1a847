"""A quantized matrix on the host, in one form for all stored formats."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tandem.models.quantization.packed_codes import Codes, PackedCodes
from tandem.ops.quant_gemm import Element, QuantFormat

Floats = NDArray[np.float32]
Indices = NDArray[np.int32]

_CHUNK_VALUES = 1 << 20  # dequantized at a time, so that the temporaries stay small


@cache
def code_values(element: Element) -> Floats:
    """What each code stands for."""
    if element not in ("fp8", "fp4"):
        return np.arange(16 if element == "int4" else 256, dtype=np.float32)
    count, steps, bias = (128, 8, 7) if element == "fp8" else (8, 2, 1)  # E4M3, or E2M1
    exponents, mantissas = np.divmod(np.arange(count), steps)
    magnitudes = ((exponents > 0) + mantissas / steps) * 2.0 ** (np.maximum(exponents, 1) - bias)
    if element == "fp8":
        magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


@dataclass(frozen=True)
class HostMatrix:
    """A weight is (its code's value - its group's zero point) * its group's scale * its row's."""

    element: Element
    codes: Codes | PackedCodes  # [rows, columns]
    groups: Indices  # [columns], the group that each is in
    scales: Floats | None = None  # [rows, groups]; None for ones
    zeros: Floats | None = None  # [rows, groups], for integers
    row_scales: Floats | None = None  # [rows]; None for ones

    def part(self, axis: int, span: range) -> Self:
        """Some rows or some columns, without a copy."""
        own = slice(span.start, span.stop)
        if axis:
            return replace(self, codes=self.codes[:, own], groups=self.groups[own])
        return self._with_rows(self.codes[own, :], own)

    def take_rows(self, rows: Indices) -> Self:
        """Some rows, ascending. Packed codes stay packed."""
        if isinstance(self.codes, PackedCodes):
            return self._with_rows(self.codes.take_rows(rows), rows)
        return self._with_rows(self.codes[rows], rows)

    def _with_rows(self, codes: Codes | PackedCodes, rows: slice | Indices) -> Self:
        scales, zeros, row_scales = (
            None if x is None else x[rows] for x in (self.scales, self.zeros, self.row_scales)
        )
        return replace(self, codes=codes, scales=scales, zeros=zeros, row_scales=row_scales)

    def dequantize(self) -> Floats:
        out = np.empty(self.codes.shape, np.float32)
        step = max(_CHUNK_VALUES // len(self.groups), 1)
        for start in range(0, len(out), step):
            part, values = self.part(0, range(start, start + step)), out[start : start + step]
            values[:] = code_values(self.element)[np.asarray(part.codes)]
            if part.zeros is not None:
                values -= part.zeros.take(self.groups, axis=1)
            if part.scales is not None:
                values *= part.scales.take(self.groups, axis=1)
            if part.row_scales is not None:
                values *= part.row_scales[:, None]
        return out

    def arrange(
        self, format: QuantFormat, order: Indices | None
    ) -> tuple[Codes, Floats | None, Floats | None, Floats | None]:
        """The arrays of a `PlainWeight`, with the columns in `order`. Each of the format's groups
        must then start with a real column, and hold those of one stored group only."""
        codes = np.asarray(self.codes)
        codes = codes if order is None else codes.take(order, axis=1)
        if not format.group_size:
            return codes, None, None, self.row_scales
        groups = (self.groups if order is None else self.groups[order])[:: format.group_size]
        scales = (
            np.ones((len(codes), len(groups)), np.float32)
            if self.scales is None
            else self.scales.take(groups, axis=1)
        )
        zeros = None if self.zeros is None else self.zeros.take(groups, axis=1)
        return codes, scales, zeros, self.row_scales


def random_matrix(
    element: Element, rows: int, groups: Indices, has_groups: bool, deviation: float, seed: int
) -> HostMatrix:
    """Normally distributed weights. Each row is the one before it shifted by a column, so that a
    matrix of any size takes no time to draw and no memory."""
    values = code_values(element)
    zero = len(values) // 2 if element in ("int8", "int4") else 0
    by_value = np.argsort(values)[: np.count_nonzero(np.isfinite(values))]
    levels = values[by_value] - zero
    spread = float(levels[-1]) / 3
    drawn = np.random.default_rng(seed).normal(0, spread, rows + len(groups) - 1)
    nearest = by_value[np.searchsorted((levels[1:] + levels[:-1]) / 2, drawn)].astype(np.uint8)
    codes = np.lib.stride_tricks.sliding_window_view(nearest, len(groups))
    mantissa, exponent = np.frexp(deviation / spread)
    scale = np.float32(np.ldexp(round(16 * mantissa) / 16, exponent))  # FP4's must be short
    if not has_groups:
        return HostMatrix(element, codes, groups, row_scales=np.broadcast_to(scale, rows))
    shape = (rows, int(groups.max()) + 1)
    zeros = np.broadcast_to(np.float32(zero), shape) if zero else None
    return HostMatrix(element, codes, groups, np.broadcast_to(scale, shape), zeros)
