"""Finds one kernel format for matrices that are multiplied together: fused projections, and a
layer's experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tandem.models.quantization.host_matrix import Indices
from tandem.models.quantization.method import MIN_INTEGER_GROUP
from tandem.ops.quant_gemm import QuantFormat


@dataclass(frozen=True)
class Layout:
    format: QuantFormat
    # [matrices, columns]: the stored column that each is, or -1 for padding; None if in order
    orders: Indices | None = None


def common_format(formats: Sequence[QuantFormat]) -> QuantFormat | None:
    """One that holds each of them exactly, if there is one. A code of 4 bits is one of 8 too, and a
    scale can be repeated over smaller groups."""
    elements = {format.element for format in formats}
    if len(elements) > 1 and elements != {"int4", "int8"}:
        return None
    sizes = [format.group_size for format in formats if format.group_size]
    return QuantFormat(max(elements), min(sizes, default=0))


def sorted_layout(format: QuantFormat, groups: Sequence[Indices]) -> Layout:
    """Sorts each matrix's columns by their `groups`. A rank of a row-parallel matrix has only some
    columns of a group, and these are padded to the kernels' smallest group."""
    counts = [np.bincount(each) for each in groups]
    if any((sizes[:-1] % format.group_size).any() for sizes in counts):
        format = replace(format, group_size=MIN_INTEGER_GROUP)
    padded = [-(-sizes // format.group_size) * format.group_size for sizes in counts]
    orders = np.full((len(groups), max(int(sizes.sum()) for sizes in padded)), -1, np.int32)
    for order, each, sizes, room in zip(orders, groups, counts, padded, strict=True):
        padding = room - sizes
        places = np.arange(len(each)) + np.repeat(np.cumsum(padding) - padding, sizes)
        order[places] = np.argsort(each, kind="stable")
    return Layout(format, orders)
