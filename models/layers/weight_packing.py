"""Queues the jobs that put matrices into the quantized GEMM's layout.

Each matrix is a list of parts, which are fused along the rows. It is on the host, and on the device
unpacked, only while its job runs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import cast

import numpy as np

from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.weight_source import DerivedWeight, LazyWeight, QuantizedWeight
from tandem.models.quantization.host_matrix import Indices
from tandem.models.quantization.importance import InputSizes
from tandem.models.quantization.layout import Layout, common_format, sorted_layout
from tandem.models.quantization.rounding import BFLOAT16, round_matrix
from tandem.ops.device import Device
from tandem.ops.quant_gemm import (
    SCALE_BLOCK_ROWS,
    MatrixShape,
    PlainWeight,
    QuantFormat,
    QuantWeights,
)
from tandem.ops.tensor import ITEM_BYTES, DType, Tensor, size_in_bytes
from tandem.ops.tensor_library import Array

Matrices = Sequence[Sequence[LazyWeight]]

_PLAIN_TYPES: tuple[DType, ...] = ("uint8", "float32", "float32", "float32")  # of a PlainWeight
_ALIGNMENT = 256  # bytes


def concatenated_shape(parts: Sequence[LazyWeight]) -> tuple[int, ...]:
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


def copy_parts(device: Device, parts: Sequence[LazyWeight], whole: Tensor) -> None:
    """Copies the parts into `whole` as bfloat16, concatenated along the first axis."""
    address = whole.data_ptr()
    for part in parts:
        part.copy_to(device, target := device.kernels.tensor_at(address, part.shape, "bfloat16"))
        address += size_in_bytes(target)


def stored_layout(matrices: Matrices) -> Layout | None:
    """How the kernels can take the matrices as they are stored. None unless all parts are
    quantized, in formats that go together, and each matrix's parts order their columns alike."""
    if not all(isinstance(part, QuantizedWeight) for parts in matrices for part in parts):
        return None
    quantized, columns = (
        cast(Sequence[Sequence[QuantizedWeight]], matrices),
        matrices[0][0].shape[1],
    )
    methods = {part.method for parts in quantized for part in parts}
    if not (format := common_format([method.kernel_format(columns) for method in methods])):
        return None
    groups = [[part.column_groups() for part in parts] for parts in quantized]
    if not any(is_reordered for parts in groups for _, is_reordered in parts):
        return Layout(format)
    if any(not np.array_equal(own, parts[0][0]) for parts in groups for own, _ in parts):
        return None
    return sorted_layout(format, [parts[0][0] for parts in groups])


def has_scale_blocks(parts: Sequence[QuantizedWeight]) -> bool:
    """See `QuantWeights`."""
    are_aligned = all(part.shape[0] % SCALE_BLOCK_ROWS == 0 for part in parts[:-1])
    return are_aligned and all(part.has_scale_blocks(SCALE_BLOCK_ROWS) for part in parts)


def pack_stored(
    device: Device, queue: LoadQueue, matrices: Matrices, layout: Layout, is_gated: bool
) -> QuantWeights:
    """For the matrices that `stored_layout` gave this layout."""
    (rows, columns), orders = concatenated_shape(matrices[0]), layout.orders
    columns = columns if orders is None else orders.shape[1]
    shape = MatrixShape(layout.format, rows, columns, is_gated)
    quantized = cast(Sequence[Sequence[QuantizedWeight]], matrices)
    weights = _allocate(device, queue, len(matrices), shape, orders)
    weights = replace(weights, has_scale_blocks=all(map(has_scale_blocks, quantized)))

    def pack(index: int) -> None:
        plain = _upload(device, quantized[index], shape, None if orders is None else orders[index])
        _pack(device, plain, weights, index)

    _submit(queue, matrices, pack)
    return weights


def pack_rounded(
    device: Device,
    queue: LoadQueue,
    matrices: Matrices,
    format: QuantFormat,
    is_gated: bool,
    inputs: InputSizes | None = None,
) -> QuantWeights:
    """Reads the matrices as bfloat16, and rounds them unless that is the `format`."""
    rows, columns = concatenated_shape(matrices[0])
    weights = _allocate(device, queue, len(matrices), MatrixShape(format, rows, columns, is_gated))
    _submit(queue, matrices, lambda i: _round_and_pack(device, matrices[i], weights, i, inputs))
    return weights


def pack_stacks(
    device: Device,
    queue: LoadQueue,
    count: int,
    shapes: Sequence[tuple[int, int]],
    compute: Callable[[], Sequence[Sequence[Array]]],
) -> list[QuantWeights]:
    """Stacks of `count` bfloat16 matrices, all of which one call computes."""
    stacks = [_allocate(device, queue, count, MatrixShape(BFLOAT16, *shape)) for shape in shapes]

    def pack() -> None:
        for stack, shape, arrays in zip(stacks, shapes, compute(), strict=True):
            for index in range(count):
                matrix = DerivedWeight(whole=shape, compute=partial(arrays.__getitem__, index))
                _round_and_pack(device, [matrix], stack, index)

    queue.submit(2 * count * sum(map(math.prod, shapes)), pack)
    return stacks


def _round_and_pack(
    device: Device,
    parts: Sequence[LazyWeight],
    weights: QuantWeights,
    index: int,
    inputs: InputSizes | None = None,
) -> None:
    copy_parts(device, parts, unpacked := device.empty(concatenated_shape(parts), "bfloat16"))
    _pack(device, round_matrix(device, unpacked, weights.shape.format, inputs), weights, index)


def _pack(device: Device, plain: PlainWeight, weights: QuantWeights, index: int) -> None:
    size = weights.data.shape[1]
    device.clear(weights.data.data_ptr() + index * size, size)  # of any earlier weights
    device.kernels.pack_weight(plain, weights, index)
    device.synchronize()  # before `plain` is freed


def _allocate(
    device: Device, queue: LoadQueue, count: int, shape: MatrixShape, orders: Indices | None = None
) -> QuantWeights:
    data = queue.track(device.allocate_weights(count, device.kernels.quant_weight_bytes(shape)))
    if orders is None:
        return QuantWeights(data, shape)
    device.copy_array(orders, input_order := device.empty(orders.shape, "int32"))
    return QuantWeights(data, shape, input_order)


def _submit(queue: LoadQueue, matrices: Matrices, pack: Callable[[int], None]) -> None:
    for index, parts in enumerate(matrices):
        queue.submit(sum(part.stored_bytes for part in parts), partial(pack, index))


def _upload(
    device: Device, parts: Sequence[QuantizedWeight], shape: MatrixShape, order: Indices | None
) -> PlainWeight:
    """Decodes one part at a time."""
    plain, first, has_row_scales = _allocate_plain(device, shape), 0, False
    for part in parts:
        rows = part.shape[0]
        *arrays, row_scales = part.decode().arrange(shape.format, order)
        has_row_scales |= row_scales is not None
        arrays.append(np.ones(rows, np.float32) if row_scales is None else row_scales)
        for values, whole, dtype in zip(arrays, plain, _PLAIN_TYPES, strict=True):
            if values is not None and whole is not None:
                address = whole.data_ptr() + first * size_in_bytes(whole) // shape.rows
                target = device.kernels.tensor_at(address, values.shape, dtype)
                device.copy_array(np.require(values, requirements=["C", "W"]), target)
        first += rows
    return plain if has_row_scales else plain._replace(row_scales=None)


def _allocate_plain(device: Device, shape: MatrixShape) -> PlainWeight:
    """In one allocation, since a GPU's are slow and a model may have 40,000 matrices."""
    rows, groups = shape.rows, shape.format.groups(shape.columns)
    shapes = [(rows, shape.columns), (rows, groups), (rows, groups), (rows,)]
    sizes = (math.prod(own) * ITEM_BYTES[t] for own, t in zip(shapes, _PLAIN_TYPES, strict=True))
    *starts, total = 0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)
    memory = device.allocate(total)
    codes, scales, zeros, row_scales = (
        device.kernels.tensor_at(memory.address + start, own, dtype, memory)
        for start, own, dtype in zip(starts, shapes, _PLAIN_TYPES, strict=True)
    )
    has_zeros = shape.format.is_integer
    return PlainWeight(codes, scales if groups else None, zeros if has_zeros else None, row_scales)
