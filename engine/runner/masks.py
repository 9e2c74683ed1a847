"""Brings a step's grammar masks to the device."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from tandem.ops.batch import BoundBatch
from tandem.ops.device import Device, HostArray
from tandem.text.structured_output.grammar_state import Mask

Masks = dict[int, list[Mask]]  # by entry: one for each of its first slots

_LENT_TABLES = 2  # a request that has just ended still has its mask in the last step's


@dataclass
class _Staging:
    """Pinned memory with a mask for each slot."""

    data: HostArray  # [slots * mask bytes] uint8
    borrowed: Callable[[], HostArray | None] = lambda: None  # a weak reference to a view of it


class MaskWriter:
    """A large batch has megabytes of masks, so they are computed in the memory that the device
    copies from. `Device.write` would copy them once more, and often wait for the forward pass."""

    def __init__(self, device: Device, slots: int, vocab_size: int) -> None:
        words = -(-vocab_size // 32)
        self.table = device.zeros([slots, words], "int32")
        self._device = device
        self._mask_bytes = size = 4 * words
        self._lendable = [_Staging(device.staging(slots * size)) for _ in range(_LENT_TABLES)]
        self._next = self._own = _Staging(device.staging(slots * size))
        self._copies: Callable[[], object] | None = None  # waits for those of the last step

    def lend_table(self) -> HostArray | None:
        """[slots, words] int32, in which to compute masks for the next `write`, each at its slot.

        A table is lent again only when nothing refers to it, so a job that is late can overwrite
        no other step's masks. None if all are still in use.
        """
        self._wait_for_copies()
        self._next = next((each for each in self._lendable if each.borrowed() is None), self._own)
        if self._next is self._own:
            return None
        table = self._next.data.view(np.int32).reshape(self.table.shape)
        self._next.borrowed = weakref.ref(table)
        return table

    def write(self, bound: BoundBatch, masks: Masks) -> None:
        """Cancels the slots of these entries that have no mask."""
        self._wait_for_copies()
        staging, self._next = self._next, self._own
        width, size = bound.width, self._mask_bytes
        lent: object = staging.borrowed()
        for entry, ready in masks.items():
            for slot, mask in enumerate(ready, entry * width):
                if isinstance(mask, bytes) or mask.obj is not lent:
                    staging.data.data[slot * size : (slot + 1) * size] = mask
            if len(ready) < width:
                unused = np.full(width - len(ready), -1, np.int32)
                first = entry * width + len(ready)
                self._device.write(bound.buffers.slot_tokens, unused, 4 * first)
        # One copy for each run of neighbouring entries.
        target, source = self.table.data_ptr(), staging.data.ctypes.data
        for _, run in groupby(enumerate(masks), lambda pair: pair[1] - pair[0]):
            entries = [entry for _, entry in run]
            offset = entries[0] * width * size
            self._device.copy_bytes(target + offset, source + offset, len(entries) * width * size)
        self._copies = self._device.fence()

    def _wait_for_copies(self) -> None:
        wait, self._copies = self._copies, None
        if wait:
            wait()
