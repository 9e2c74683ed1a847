"""The memory behind the KV blocks, and copies in and out of it."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tandem.engine.kv_cache.block_pieces import PieceCopy, Pieces, Side, in_batches
from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.ops.device import Device, HostArray, Memory
from tandem.ops.tensor import Tensor, size_in_bytes

_STAGING_BYTES = 16 << 20

Regions = list[Tensor]  # a pool as copies see it: parts of [layers, blocks, planes, values]


@dataclass(frozen=True)
class HeadSlice:
    """A run of KV heads to copy from another pool, which may have more or fewer than ours. The
    blocks' MTP states are copied with the slice that has our first head."""

    count: int
    source_heads: int  # how many heads that pool has
    source_start: int = 0  # the first one's place in that pool
    target_start: int = 0  # and in ours

    def compacted(self) -> "HeadSlice":
        """The same slice, from a source that holds only these heads."""
        return replace(self, source_heads=self.count, source_start=0)


class KVPool:
    """The copies block until they are done. Several threads may make them while another steps."""

    def __init__(
        self, device: Device, layout: KVLayout, num_blocks: int, max_depth: int = 1
    ) -> None:
        """`max_depth` is the most tokens of a row, over the block size."""
        self.device = device
        self.layout = layout
        self.num_blocks = num_blocks
        self.size = num_blocks * layout.block_bytes
        self.memory = device.allocate_releasable(self.size)
        slabs = layout.view(device.kernels, self.memory.address, num_blocks)
        self.states = device.kernels.view(
            self.memory.address + size_in_bytes(slabs), (num_blocks, layout.state_size)
        )
        self.all_heads = HeadSlice(layout.heads, layout.heads)
        self._slab_values = layout.slab_bytes // layout.value_bytes
        self.regions = self.view(self.memory, num_blocks)
        # Each layer's part of the pool and of the block tables. A draft head's is last.
        self.caches = layout.layer_caches(
            device.kernels, self.memory.address, num_blocks, max_depth
        )
        self._staging_lock = threading.Lock()  # held for a local copy, and never for a peer

    def copy_within(self, source_ids: Sequence[int], ids: Sequence[int]) -> None:
        """Without MTP states. Unlike the other copies, it only queues up, among the steps."""
        cache = self.regions[0]
        self.device.kernels.copy_blocks((cache, source_ids, 0), (cache, ids, 0), cache.shape[3])

    def view(self, memory: Memory, num_blocks: int, heads: HeadSlice | None = None) -> Regions:
        """Views `memory` as the source pool of `heads`: keys and values, then any states."""
        layout, view, heads = self.layout, self.device.kernels.view, heads or self.all_heads
        shape = (layout.layers, num_blocks, layout.planes, heads.source_heads * self._slab_values)
        cache = view(memory.address, shape)
        states = view(memory.address + size_in_bytes(cache), (1, num_blocks, 1, layout.state_size))
        return [cache, states] if layout.state_size and not heads.target_start else [cache]

    def bytes_per_block(self, region: Tensor) -> int:
        return size_in_bytes(region) // self.num_blocks

    def copy_from(
        self,
        source: Regions,
        source_ids: Sequence[int],
        ids: Sequence[int],
        heads: HeadSlice | None = None,
    ) -> None:
        self._copy(source, source_ids, self.regions, ids, heads or self.all_heads)

    def read(self, ids: Sequence[int]) -> HostArray:
        """Bytes for `write` on another pool."""
        data = np.empty(len(ids) * self.layout.block_bytes, np.uint8)
        for part, span in _in_parts(ids, self.layout.block_bytes):
            with self._staging_lock:
                staged = self.view(Memory(self._staging.ctypes.data), len(part))
                self._copy(self.regions, part, staged, range(len(part)), self.all_heads)
                data[span] = self._staging[: span.stop - span.start]
        return data

    def write(self, ids: Sequence[int], data: HostArray, heads: HeadSlice | None = None) -> None:
        heads, layout = heads or self.all_heads, self.layout
        block_bytes = replace(layout, heads=heads.source_heads).block_bytes
        if data.nbytes != len(ids) * block_bytes:
            raise ValueError(f"{data.nbytes} bytes are not {len(ids)} blocks")
        for part, span in _in_parts(ids, block_bytes):
            planes = layout.layers * len(part) * layout.planes
            cache, states = np.split(data[span], [planes * heads.source_heads * layout.slab_bytes])
            by_head = cache.reshape(planes, heads.source_heads, -1)
            ours = by_head[:, heads.source_start : heads.source_start + heads.count]
            with self._staging_lock:
                self._staging[: ours.size].reshape(ours.shape)[:] = ours
                self._staging[ours.size :][: states.size] = states
                staged = self.view(Memory(self._staging.ctypes.data), len(part), heads.compacted())
                self.copy_from(staged, range(len(part)), part, heads.compacted())

    def copy_pieces(
        self,
        source: Memory,
        num_blocks: int,
        source_ids: Sequence[int],
        ids: Sequence[int],
        pieces: Pieces,
    ) -> None:
        """From a pool of another layout."""
        pool = (self.device.kernels, pieces.source, source.address, num_blocks, source_ids)
        for copy in pieces.copies:
            self._copy_piece(copy.source.side(*pool), ids, copy)
        self.device.synchronize()

    def copy_staged_pieces(self, address: int, ids: Sequence[int], batch: list[PieceCopy]) -> None:
        """From memory in which they lie end to end."""
        for copy in batch:
            shape = (1, copy.count, 1, copy.size // self.layout.value_bytes)
            staged = self.device.kernels.view(address, shape)
            self._copy_piece((staged, range(copy.count), 0), ids, copy)
            address += copy.count * copy.size
        self.device.synchronize()

    def write_pieces(self, ids: Sequence[int], data: HostArray, pieces: Pieces) -> None:
        """From what `read` gave on a pool of another layout."""
        layout, per_part = pieces.source, _blocks_per_part(pieces.source.block_bytes)
        count, rest = divmod(data.nbytes, layout.block_bytes)
        if rest or any(copy.source.positions.max() >= count for copy in pieces.copies):
            raise ValueError(f"{data.nbytes} bytes are not the blocks that were offered")
        for batch in in_batches(pieces.copies, len(self._staging)):
            with self._staging_lock:
                free = self._staging
                for copy in batch:
                    block = copy.source.positions % per_part
                    first = copy.source.positions - block  # of each one's part
                    starts = copy.source.addresses(
                        layout, block, np.minimum(count - first, per_part)
                    )
                    found = sliding_window_view(data, copy.size)[
                        first * layout.block_bytes + starts
                    ]
                    free[: found.size], free = found.ravel(), free[found.size :]
                self.copy_staged_pieces(self._staging.ctypes.data, ids, batch)

    def _copy_piece(self, source: Side, ids: Sequence[int], copy: PieceCopy) -> None:
        kernels, layout = self.device.kernels, self.layout
        target = copy.target.side(kernels, layout, self.memory.address, self.num_blocks, ids)
        kernels.copy_blocks(source, target, copy.size // layout.value_bytes)

    def _copy(
        self,
        source: Regions,
        source_ids: Sequence[int],
        target: Regions,
        ids: Sequence[int],
        heads: HeadSlice,
    ) -> None:
        copy, slab = self.device.kernels.copy_blocks, self._slab_values
        source_start, target_start = heads.source_start * slab, heads.target_start * slab
        copy(
            (source[0], source_ids, source_start),
            (target[0], ids, target_start),
            heads.count * slab,
        )
        for states in source[1:]:
            copy((states, source_ids, 0), (target[1], ids, 0), self.layout.state_size)
        self.device.synchronize()

    @cached_property
    def _staging(self) -> HostArray:
        return self.device.staging(max(_STAGING_BYTES, self.layout.block_bytes))


def _blocks_per_part(block_bytes: int) -> int:
    return max(_STAGING_BYTES // block_bytes, 1)


def _in_parts(ids: Sequence[int], block_bytes: int) -> Iterator[tuple[Sequence[int], slice]]:
    """Cuts `ids` into parts that fit the staging memory. Yields each with its span of the data,
    which is laid out as a pool of just those blocks."""
    per_part = _blocks_per_part(block_bytes)
    for first in range(0, len(ids), per_part):
        part = ids[first : first + per_part]
        yield part, slice(first * block_bytes, (first + len(part)) * block_bytes)
