"""Random quantized matrices and their values in NumPy, for the checks of the quantized GEMM."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tandem.commands.doctor.reference import Floats
from tandem.ops.quant_gemm import QuantFormat


class QuantMatrix(NamedTuple):
    """A `PlainWeight` on the host."""

    codes: NDArray[np.uint8]
    scales: Floats | None = None
    zeros: Floats | None = None
    row_scales: Floats | None = None

    def values(self, format: QuantFormat) -> Floats:
        values = _code_values(format)[self.codes]
        group_of = np.arange(values.shape[1]) // (format.group_size or 1)
        if self.zeros is not None:
            values -= self.zeros[:, group_of]
        if self.scales is not None:
            values *= self.scales[:, group_of]
        return values if self.row_scales is None else values * self.row_scales[:, None]


def random_matrix(
    rng: np.random.Generator, format: QuantFormat, rows: int, columns: int
) -> QuantMatrix:
    count, groups = len(_code_values(format)), (rows, format.groups(columns))
    codes = rng.integers(0, count, (rows, columns), np.uint8)
    if format.element == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    return QuantMatrix(
        codes,
        rng.integers(4, 16, groups) / 64 if format.group_size else None,
        rng.integers(0, count, groups) / 1 if format.is_integer else None,
        rng.integers(4, 16, rows) / 8,
    )


def _code_values(format: QuantFormat) -> Floats:
    if format.is_integer:
        return np.arange(256.0 if format.element == "int8" else 16.0)
    count, steps, bias = (128, 8, 7) if format.element == "fp8" else (8, 2, 1)
    exponent, mantissa = np.divmod(np.arange(count), steps)
    sizes = ((exponent > 0) + mantissa / steps) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes])
