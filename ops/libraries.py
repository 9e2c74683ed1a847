"""The little that Tandem asks of a tensor library, from Paddle or from PyTorch.

They allocate and prepare weights and buffers. No step calls them. Importing either takes seconds,
so only a process that runs a model does.
"""

import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tandem.core.config import DeviceName, LibraryName
from tandem.ops.tensor import DType

Array = Any  # the library's own tensor


class Library(Protocol):
    name: LibraryName

    def zeros(self, shape: Sequence[int], dtype: DType) -> Array: ...

    def normal(self, shape: Sequence[int], mean: float, deviation: float, seed: int) -> Array: ...

    def adopt(self, values: NDArray[Any]) -> Array:
        """A tensor on the host, in the memory of a contiguous array. uint16 stands for bfloat16."""

    def join(self, arrays: Sequence[Array], dtype: DType = "bfloat16") -> Array:
        """A copy on the device, of the arrays end to end along the first axis."""

    def part(self, array: Array, axis: int, span: range) -> Array:
        """Where the array is, and perhaps without a copy."""

    def rows(self, array: Array, ids: list[int]) -> Array:
        """A bfloat16 copy on the device."""

    def settle(self) -> None:
        """Waits for the library's work, and returns the memory that it holds in reserve."""


class Paddle:
    name: LibraryName = "paddle"

    def __init__(self, device: DeviceName) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="No ccache found")
            import paddle

        self._paddle: Any = paddle
        self._on_gpu = device == "cuda"
        self._place = "gpu:0" if self._on_gpu else "cpu"
        paddle.set_device(self._place)

    def zeros(self, shape: Sequence[int], dtype: DType) -> Array:
        return self._paddle.zeros(list(shape), dtype)

    def normal(self, shape: Sequence[int], mean: float, deviation: float, seed: int) -> Array:
        self._paddle.seed(seed)
        return self._paddle.normal(mean, deviation, list(shape))

    def adopt(self, values: NDArray[Any]) -> Array:
        return self._paddle.Tensor(values, place=self._paddle.CPUPlace(), zero_copy=True)

    def join(self, arrays: Sequence[Array], dtype: DType = "bfloat16") -> Array:
        parts = [array.to(self._place).astype(dtype) for array in arrays]
        return self._paddle.concat(parts) if len(parts) > 1 else parts[0].clone()

    def part(self, array: Array, axis: int, span: range) -> Array:
        return self._paddle.slice(array, [axis], [span.start], [span.stop]).contiguous()

    def rows(self, array: Array, ids: list[int]) -> Array:
        if array.dtype == self._paddle.float16:  # from which the CPU cannot select
            array = array.astype("bfloat16")
        index = self._paddle.to_tensor(ids, place=array.place)
        return self.join([self._paddle.index_select(array, index)])

    def settle(self) -> None:
        if self._on_gpu:
            self._paddle.device.synchronize()
            self._paddle.device.cuda.empty_cache()


class Torch:
    name: LibraryName = "torch"

    def __init__(self, device: DeviceName) -> None:
        import torch

        self._torch: Any = torch
        self._device = device

    def zeros(self, shape: Sequence[int], dtype: DType) -> Array:
        return self._torch.zeros(shape, dtype=getattr(self._torch, dtype), device=self._device)

    def normal(self, shape: Sequence[int], mean: float, deviation: float, seed: int) -> Array:
        generator = self._torch.Generator(self._device).manual_seed(seed)
        return self._torch.normal(mean, deviation, shape, generator=generator, device=self._device)

    def adopt(self, values: NDArray[Any]) -> Array:
        if values.dtype == np.uint16:
            return self._torch.from_numpy(values.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(values)

    def join(self, arrays: Sequence[Array], dtype: DType = "bfloat16") -> Array:
        kind = getattr(self._torch, dtype)
        return self._torch.cat([array.to(self._device, kind) for array in arrays])

    def part(self, array: Array, axis: int, span: range) -> Array:
        return array.narrow(axis, span.start, len(span)).contiguous()

    def rows(self, array: Array, ids: list[int]) -> Array:
        return self.join([array[ids]])

    def settle(self) -> None:
        if self._device == "cuda":
            self._torch.cuda.synchronize()
            self._torch.cuda.empty_cache()


def open_library(name: LibraryName, device: DeviceName) -> Library:
    return Paddle(device) if name == "paddle" else Torch(device)
