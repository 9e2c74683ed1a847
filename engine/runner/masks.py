"""Copies a step's grammar masks to the device."""

from collections.abc import Callable
from itertools import groupby

import numpy as np

from tandem.ops.batch import BoundBatch
from tandem.ops.device import Device
from tandem.text.structured_output.grammar_state import Mask

Masks = dict[int, list[Mask]]  # by entry: one for each of its first slots


class MaskWriter:
    """It has staging memory of its own. A large batch's masks would fill the ring buffer of
    `Device.write` every few steps, and that then waits for the forward pass."""

    def __init__(self, device: Device, slots: int, vocab_size: int) -> None:
        words = -(-vocab_size // 32)
        self.table = device.zeros([slots, words], "int32")
        self._device = device
        self._mask_bytes = 4 * words
        self._staging = device.staging(slots * self._mask_bytes)
        self._wait_for_copies: Callable[[], object] = lambda: None

    def write(self, bound: BoundBatch, masks: Masks) -> None:
        """Cancels the slots of these entries that have no mask."""
        width, size, staging = bound.width, self._mask_bytes, self._staging.data
        self._wait_for_copies()
        for entry, ready in masks.items():
            for slot, mask in enumerate(ready, entry * width):
                staging[slot * size : (slot + 1) * size] = mask
            if len(ready) < width:
                unused = np.full(width - len(ready), -1, np.int32)
                first = entry * width + len(ready)
                self._device.write(bound.buffers.slot_tokens, unused, 4 * first)
        # One copy for each run of neighbouring entries.
        target, source = self.table.data_ptr(), self._staging.ctypes.data
        for _, run in groupby(enumerate(masks), lambda pair: pair[1] - pair[0]):
            entries = [entry for _, entry in run]
            offset = entries[0] * width * size
            self._device.copy_bytes(target + offset, source + offset, len(entries) * width * size)
        self._wait_for_copies = self._device.fence()
