"""A stand-in for a GPU, on which the real layers allocate. It keeps the sizes, and runs nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

import numpy as np

from tandem.commands.plan.gpus import Gpu
from tandem.models.quantization.method import bits_per_weight
from tandem.ops.collectives import ProcessGroup
from tandem.ops.device import GPU_WORKSPACE_BYTES, HostArray
from tandem.ops.kernels import Kernels
from tandem.ops.quant_gemm import MatrixShape, QuantWeights
from tandem.ops.tensor import ITEM_BYTES, DType

_PAGE_BYTES = 2 << 20  # cudaMalloc gives whole ones to all but small allocations, which share them
_STRIP_ROWS, _TILE_INPUTS = 32, 64


def packed_bytes(shape: MatrixShape) -> int:
    """As `WeightLayout` in csrc/cuda/quant_gemm_layout.cuh, which only a GPU's build can tell."""
    element = shape.format.element
    rows = _round_up(shape.rows, _STRIP_ROWS)
    columns = _round_up(shape.columns, _TILE_INPUTS * (2 if element == "fp8" else 1))
    scales = shape.format.groups(columns) * (2 if element == "fp4" else 4)
    return rows * (columns * bits_per_weight(element) // 8 + scales + 4)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclass(frozen=True, eq=False)
class CountedTensor:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # only its size is right
    copies: int  # that its allocation holds
    owner: object = None  # what a view keeps alive

    @classmethod
    def of(cls, shape: Sequence[int], dtype: DType, copies: int = 1) -> "CountedTensor":
        return cls(tuple(shape), np.dtype(f"u{ITEM_BYTES[dtype]}"), copies)

    def numel(self) -> int:
        return math.prod(self.shape)

    def data_ptr(self) -> int:
        return 0

    @property
    def allocated_bytes(self) -> int:
        size = self.copies * self.numel() * self.dtype.itemsize
        return _round_up(size, _PAGE_BYTES) if 2 * size > _PAGE_BYTES else size


class ShapeArray(np.ndarray[Any, Any]):
    """A host tensor of a library, whose values take no bytes."""

    @classmethod
    def of(cls, shape: Sequence[int]) -> "ShapeArray":
        return np.empty(shape, np.dtype([])).view(cls)

    def __array_ufunc__(self, ufunc: object, method: str, *inputs: Any, **options: Any) -> Any:
        return self.of(np.broadcast_shapes(*map(np.shape, inputs)))

    def t(self) -> Any:
        return self.T

    def contiguous(self) -> "ShapeArray":
        return self


class _ShapeLibrary:
    """A `TensorLibrary` of those."""

    def zeros(self, shape: Sequence[int], dtype: DType) -> ShapeArray:
        return ShapeArray.of(shape)

    def from_numpy(self, values: HostArray) -> ShapeArray:
        return ShapeArray.of(values.shape)

    def cast(self, array: ShapeArray, dtype: DType) -> ShapeArray:
        return array

    def concat(self, arrays: Sequence[ShapeArray]) -> ShapeArray:
        return ShapeArray.of([sum(map(len, arrays)), *arrays[0].shape[1:]])

    def part(self, array: ShapeArray, axis: int, span: range) -> ShapeArray:
        return ShapeArray.of([*array.shape[:axis], len(span), *array.shape[axis + 1 :]])

    def rows(self, array: ShapeArray, ids: list[int]) -> ShapeArray:
        return self.part(array, 0, range(len(ids)))


class _ShapeModule:
    """In place of the compiled library. Its views have their shapes, and its ops do nothing."""

    def tensor_at(self, address: int, shape: Sequence[int], dtype: DType, owner: object) -> object:
        return replace(CountedTensor.of(shape, dtype), owner=owner)

    def view(self, address: int, shape: Sequence[int]) -> object:
        return CountedTensor.of(shape, CountingDevice.activations)

    def __getattr__(self, op: str) -> Callable[..., bytes]:
        return lambda *arguments: b""


class _CountingKernels(Kernels):
    def __init__(self, workspace: Any, has_fp8: bool, deterministic: bool) -> None:
        module: Any = _ShapeModule()
        super().__init__(module, workspace, deterministic)
        self._has_fp8 = has_fp8

    def quant_weight_bytes(self, shape: MatrixShape) -> int:
        return packed_bytes(shape)

    def quant_scratch_bytes(self, weights: QuantWeights, input_rows: int, output_rows: int) -> int:
        """The inputs once they are reordered, and once they are rounded to FP8."""
        is_reordered = weights.input_order is not None
        is_rounded = self._has_fp8 and weights.shape.format.element == "fp8"
        rows = output_rows if is_reordered else input_rows
        return rows * weights.shape.columns * (2 * is_reordered + is_rounded)

    def has_fp8_inputs(self) -> bool:
        return self._has_fp8


class CountingDevice:
    """The part of `Device` that building a model uses. As on a real one, a tensor is freed with
    its last reference. Buffers are what starts as zeros, and weights are the rest."""

    name = "cuda"
    activations: DType = "bfloat16"
    asynchronous = True
    load_threads = 0

    def __init__(self, gpu: Gpu, ranks: int, deterministic: bool = False) -> None:
        self._weights: WeakSet[CountedTensor] = WeakSet()
        self._buffers: WeakSet[CountedTensor] = WeakSet()
        self._copies = 1
        self.library = _ShapeLibrary()
        self.kernels = _CountingKernels(self.new_workspace(), gpu.has_fp8, deterministic)
        self.kernels.group = ProcessGroup(0, ranks, comm=0) if ranks > 1 else None

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.allocated_bytes for tensor in self._weights)

    @property
    def buffer_bytes(self) -> int:
        return sum(tensor.allocated_bytes for tensor in self._buffers)

    @contextmanager
    def repeating_weights(self, copies: int) -> Iterator[None]:
        """Meanwhile each weight stands for so many."""
        self._copies = copies
        yield
        self._copies = 1

    def empty(self, shape: Sequence[int], dtype: DType) -> CountedTensor:
        self._weights.add(tensor := CountedTensor.of(shape, dtype, self._copies))
        return tensor

    def zeros(self, shape: Sequence[int], dtype: DType) -> CountedTensor:
        self._buffers.add(tensor := CountedTensor.of(shape, dtype))
        return tensor

    empty_weight = empty

    def empty_matrix(self, shape: Sequence[int]) -> CountedTensor:
        return self.empty(shape, "bfloat16")

    def fill_matrix(
        self, matrix: CountedTensor, shape: Sequence[int], fill: Callable[[CountedTensor], None]
    ) -> None:
        fill(matrix)

    def allocate_weights(self, count: int, size: int) -> CountedTensor:
        return self.empty([count, size], "uint8")

    def from_array(self, array: ShapeArray, dtype: DType = "bfloat16") -> CountedTensor:
        return self.empty(array.shape, dtype)

    def put(self, ids: HostArray) -> CountedTensor:
        return self.zeros(ids.shape, "int32")

    def new_workspace(self) -> CountedTensor:
        return self.zeros([GPU_WORKSPACE_BYTES], "uint8")

    def staging(self, size: int) -> HostArray:
        return np.empty(size, np.uint8)

    def fetch(self, tensor: CountedTensor) -> HostArray:
        return np.zeros(tensor.numel() * tensor.dtype.itemsize, np.uint8)  # no page is touched

    def download(self, tensors: Sequence[CountedTensor]) -> Callable[[], list[HostArray]]:
        return lambda: [*map(self.fetch, tensors)]

    def write(self, tensor: CountedTensor, values: HostArray, offset: int = 0) -> None:
        pass

    def copy_array(self, array: object, target: CountedTensor) -> None:
        pass

    def synchronize(self) -> None:
        pass
