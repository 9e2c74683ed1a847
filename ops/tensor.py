"""The tensor that kernels take: a DLPack view that keeps its owner alive."""

import math
import sys
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# tvm_ffi imports PyTorch wherever it finds it, for a shortcut that we do not use. That would cost
# every process 2 s and 200 MB, and put a second CUDA framework beside Paddle.
_hide_torch = "torch" not in sys.modules
if _hide_torch:
    sys.modules["torch"] = None  # type: ignore[assignment]
try:
    from tvm_ffi import Module, Tensor, convert, from_dlpack, libinfo, load_module
finally:
    if _hide_torch:
        del sys.modules["torch"]

__all__ = [
    "ITEM_BYTES",
    "DType",
    "Module",
    "Tensor",
    "convert",
    "from_dlpack",
    "libinfo",
    "load_module",
    "size_in_bytes",
]

DType = Literal["uint8", "int32", "float32", "bfloat16"]

ITEM_BYTES: dict[DType, int] = {"uint8": 1, "int32": 4, "float32": 4, "bfloat16": 2}


def size_in_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.dtype.itemsize


def rows_as_float32(
    matrix: Tensor, data: NDArray[np.uint8], rows: NDArray[np.intp]
) -> NDArray[np.float32]:
    """Some rows, from the downloaded bytes of a float32 or bfloat16 matrix."""
    chosen = data.reshape(matrix.shape[0], -1)[rows]
    if matrix.dtype.itemsize == 2:
        return (chosen.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return chosen.view(np.float32)


def round_to_bfloat16(value: float) -> float:
    fraction, exponent = math.frexp(value)
    return math.ldexp(round(256 * fraction), exponent - 8)
