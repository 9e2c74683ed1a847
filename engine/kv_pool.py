"""The memory behind the KV blocks, and copies in and out of it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tandem.ops.device import Device, HostArray, Memory
from tandem.ops.tensor import DType, Tensor

_STAGING_BYTES = 16 << 20


@dataclass(frozen=True)
class KVLayout:
    layers: int
    heads: int
    block_size: int
    head_dim: int
    dtype: DType

    def shape(self, blocks: int) -> tuple[int, ...]:
        """Layer first, so that one attention kernel touches few pages."""
        return (self.layers, blocks, 2, self.heads, self.block_size, self.head_dim)

    @property
    def block_bytes(self) -> int:
        return math.prod(self.shape(1)) * {"float32": 4, "bfloat16": 2}[self.dtype]


class KVPool:
    """The copies block until they are done. One thread may make them while another steps."""

    def __init__(self, device: Device, layout: KVLayout, num_blocks: int) -> None:
        self.device = device
        self.layout = layout
        self.num_blocks = num_blocks
        self.memory = device.allocate(num_blocks * layout.block_bytes)
        self.tensor = self.view(self.memory, num_blocks)

    def view(self, memory: Memory, num_blocks: int) -> Tensor:
        """Some memory as a pool with this one's layout."""
        return self.device.kernels.view(memory.address, self.layout.shape(num_blocks))

    def copy_from(self, source: Tensor, source_ids: Sequence[int], ids: Sequence[int]) -> None:
        self.device.kernels.copy_blocks(source, source_ids, self.tensor, ids)
        self.device.synchronize()

    def read(self, ids: Sequence[int]) -> HostArray:
        """[layers, len(ids), bytes] uint8."""
        layers = self.layout.layers
        data = np.empty((layers, len(ids), self.layout.block_bytes // layers), np.uint8)
        for part, staged, tensor in self._in_parts(len(ids)):
            self.device.kernels.copy_blocks(self.tensor, ids[part], tensor, range(len(ids[part])))
            self.device.synchronize()
            data[:, part] = staged
        return data

    def write(self, ids: Sequence[int], data: HostArray) -> None:
        if data.nbytes != len(ids) * self.layout.block_bytes:
            raise ValueError(f"{data.nbytes} bytes are not {len(ids)} blocks")
        for part, staged, tensor in self._in_parts(len(ids)):
            staged[:] = data[:, part]
            self.copy_from(tensor, range(len(ids[part])), ids[part])

    @cached_property
    def _staging(self) -> HostArray:
        return self.device.staging(max(_STAGING_BYTES, self.layout.block_bytes))

    def _in_parts(self, count: int) -> Iterator[tuple[slice, HostArray, Tensor]]:
        """As many blocks at a time as the staging memory holds, and that memory in two guises."""
        most = len(self._staging) // self.layout.block_bytes
        for first in range(0, count, most):
            size = min(most, count - first)
            staged = self._staging[: size * self.layout.block_bytes]
            tensor = self.view(Memory(staged.ctypes.data), size)
            yield slice(first, first + size), staged.reshape(self.layout.layers, size, -1), tensor
