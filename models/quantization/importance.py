"""Estimates, from the weights alone, which of a matrix's columns multiply large inputs.

A few channels of a trained model's activations are tens of times larger than the rest, so errors
cost far more in their columns. Training leaves a trace of them: the weights that multiply such a
channel are small. An estimate is the same for any tensor-parallel split along group borders.
"""

import threading
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from tandem.ops.device import Device
from tandem.ops.tensor import Tensor

Floats = NDArray[np.float64]

# Over a group's median. No column counts for less than the median, so that a wrong estimate can
# waste a group's zero point but cannot have a column clipped.
_MAX_IMPORTANCE = 1000


class Weight(Protocol):
    """What an estimate needs of the loader's lazy weights."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def copy_to(self, device: Device, target: Tensor) -> None: ...


class InputSizes(Protocol):
    are_whole: ClassVar[bool]  # whether every tensor-parallel rank has all the inputs

    def estimate(self, device: Device, matrix: Tensor) -> Floats:
        """[columns]: the size of each of the bfloat16 `matrix`'s inputs, up to a common factor."""


class ColumnSquares:
    """Of a matrix that several estimates need, which is read only for the first."""

    def __init__(self, matrix: Weight) -> None:
        self._matrix = matrix
        self._squares: Floats | None = None
        self._lock = threading.Lock()  # matrices are rounded on the load threads

    def forget(self) -> None:
        self._squares = None

    def measure(self, device: Device) -> Floats:
        with self._lock:
            if self._squares is None:
                self._matrix.copy_to(device, values := device.empty(self._matrix.shape, "bfloat16"))
                self._squares, _ = _measure_columns(device, values)
            return self._squares


@dataclass(frozen=True)
class NormedInputs:
    """For a matrix that reads the residual through a norm. The residual's large channels show best
    in the layer's value projection, whichever matrix is being rounded."""

    are_whole: ClassVar[bool] = True
    norm: Weight
    values: ColumnSquares  # with the rows of all ranks

    def estimate(self, device: Device, matrix: Tensor) -> Floats:
        squares = self.values.measure(device)
        self.norm.copy_to(device, norm := device.empty(self.norm.shape, "bfloat16"))
        gains = (device.fetch(norm).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return _ratio(np.abs(gains).astype(np.float64), squares)


class BranchInputs:
    """For a matrix that writes to the residual. The columns that make the residual's large channels
    have large inputs themselves, and a few weights far above their others."""

    are_whole: ClassVar[bool] = False

    def estimate(self, device: Device, matrix: Tensor) -> Floats:
        squares, peaks = _measure_columns(device, matrix)
        return _ratio(peaks, squares)


def column_importance(sizes: Floats, group_size: int) -> NDArray[np.float32]:
    """What a squared error costs in each column, compared with the others of its group."""
    starts = np.arange(0, len(sizes), group_size)
    padded = np.pad(sizes, (0, -len(sizes) % group_size), constant_values=np.inf)
    middles = starts + np.minimum(len(sizes) - starts, group_size) // 2
    medians = np.sort(padded.reshape(-1, group_size)).reshape(-1)[middles]
    relative = _ratio(sizes, np.repeat(medians, group_size)[: len(sizes)])
    return np.clip(relative * relative, 1, _MAX_IMPORTANCE).astype(np.float32)


def _measure_columns(device: Device, matrix: Tensor) -> Floats:
    device.kernels.measure_columns(matrix, out := device.empty([2, matrix.shape[1]], "float32"))
    return device.fetch(out).view(np.float32).reshape(2, -1).astype(np.float64)


def _ratio(a: Floats, b: Floats) -> Floats:
    """Zero where `b` is: a column of zeros says nothing of its input."""
    return np.divide(a, b, out=np.zeros_like(a), where=b > 0)
