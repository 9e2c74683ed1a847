"""The memory behind the KV blocks, and copies in and out of it."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from tandem.engine.kv_layout import KVLayout
from tandem.ops.device import Device, HostArray, Memory
from tandem.ops.tensor import Tensor, size_in_bytes

_STAGING_BYTES = 16 << 20


Regions = list[Tensor]  # a pool as copies see it: parts of [layers, blocks, values]


class KVPool:
    """The copies block until they are done. One thread may make them while another steps."""

    def __init__(self, device: Device, layout: KVLayout, num_blocks: int) -> None:
        self.device = device
        self.layout = layout
        self.num_blocks = num_blocks
        self.memory = device.allocate(num_blocks * layout.block_bytes)
        self.tensor = layout.view(device.kernels, self.memory.address, num_blocks)
        self.states = device.kernels.view(
            self.memory.address + size_in_bytes(self.tensor), (num_blocks, layout.state_size)
        )
        self._regions = self.view(self.memory, num_blocks)

    def view(self, memory: Memory, num_blocks: int) -> Regions:
        """Some memory as a pool with this one's layout: keys and values, then any states."""
        layout, view = self.layout, self.device.kernels.view
        values = layout.planes * layout.heads * layout.slab_bytes // layout.value_bytes
        cache = view(memory.address, (layout.layers, num_blocks, values))
        states = view(memory.address + size_in_bytes(cache), (1, num_blocks, layout.state_size))
        return [cache, states] if layout.state_size else [cache]

    def copy_from(self, source: Regions, source_ids: Sequence[int], ids: Sequence[int]) -> None:
        self._copy(source, source_ids, self._regions, ids)

    def read(self, ids: Sequence[int]) -> HostArray:
        """Bytes for `write` on a pool of the same layout."""
        data = np.empty(len(ids) * self.layout.block_bytes, np.uint8)
        for part, span, staged, regions in self._in_parts(ids):
            self._copy(self._regions, part, regions, range(len(part)))
            data[span] = staged
        return data

    def write(self, ids: Sequence[int], data: HostArray) -> None:
        if data.nbytes != len(ids) * self.layout.block_bytes:
            raise ValueError(f"{data.nbytes} bytes are not {len(ids)} blocks")
        for part, span, staged, regions in self._in_parts(ids):
            staged[:] = data[span]
            self.copy_from(regions, range(len(part)), part)

    def _copy(
        self, source: Regions, source_ids: Sequence[int], target: Regions, ids: Sequence[int]
    ) -> None:
        for there, here in zip(source, target, strict=True):
            self.device.kernels.copy_blocks(there, source_ids, here, ids)
        self.device.synchronize()

    @cached_property
    def _staging(self) -> HostArray:
        return self.device.staging(max(_STAGING_BYTES, self.layout.block_bytes))

    def _in_parts(
        self, ids: Sequence[int]
    ) -> Iterator[tuple[Sequence[int], slice, HostArray, Regions]]:
        """As many blocks at a time as the staging memory holds: their ids, their span of the
        data, and that memory in two guises."""
        size = self.layout.block_bytes
        most = len(self._staging) // size
        for first in range(0, len(ids), most):
            part = ids[first : first + most]
            staged = self._staging[: len(part) * size]
            span = slice(first * size, (first + len(part)) * size)
            yield part, span, staged, self.view(Memory(staged.ctypes.data), len(part))
