"""Finds weights that are NaN or infinite, or that become infinite in bfloat16."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# By NumPy's type, the bits of the smallest such positive number. uint16 stands for bfloat16.
_LIMITS = {"uint16": 0x7F80, "float16": 0x7C00, "float32": 0x7F7F8000}
_CHUNK_BYTES = 1 << 20  # so that the second pass reads from the cache


def is_finite(values: NDArray[Any]) -> bool:
    """Floats of one sign are ordered as their bits are. So the largest as a signed integer is the
    worst positive one, and the largest as an unsigned integer the worst negative one."""
    size, limit = values.itemsize, _LIMITS[values.dtype.name]
    bits, step = values.ravel("K").view(f"u{size}"), _CHUNK_BYTES // size
    chunks = (bits[start : start + step] for start in range(0, len(bits), step))
    sign = 1 << 8 * size - 1
    return all(c.view(f"i{size}").max() < limit and c.max() < sign + limit for c in chunks)


def has_nan(values: NDArray[Any]) -> bool:
    is_bfloat16 = values.dtype == np.uint16
    floats = (values.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else values
    return bool(np.isnan(floats).any())


def describe_non_finite(values: NDArray[Any]) -> str:
    """What is wrong with values that are not finite, to follow the name of their tensor."""
    size = values.itemsize
    magnitudes = values.view(f"u{size}") & (1 << 8 * size - 1) - 1
    is_bad = magnitudes >= _LIMITS[values.dtype.name]
    first = values.flat[int(is_bad.argmax())]
    if values.dtype == np.uint16:
        first = (np.uint32(first) << 16).view(np.float32)
    return (
        f"has {np.count_nonzero(is_bad):,} of {values.size:,} values that are NaN, infinite or too "
        f"large for bfloat16 (the first is {first:g})"
    )
