"""The encoder pass on the device: the tower, the cache of its output, and a step's marks."""

import numpy as np

from tandem.engine.batch_limits import BatchLimits
from tandem.engine.scheduler.output import EncoderInputs
from tandem.models.vision.tower import VisionTower
from tandem.ops.batch import MultimodalMerge
from tandem.ops.device import Device


class Encoder:
    def __init__(
        self, device: Device, tower: VisionTower, limits: BatchLimits, hidden: int
    ) -> None:
        self._device = device
        self.tower = tower
        self.tokens_in_progress = 0  # in the tower's call, where a pair of frames counts twice
        rows = limits.encoder.cache_tokens
        self._sources = device.zeros([rows], "int32")  # of the cache's rows, in the tower's output
        self._splice = MultimodalMerge(
            cache=device.zeros([rows, hidden], device.activations),
            marks=device.zeros([limits.max_tokens, 4], "int32"),
            firsts=device.zeros([limits.max_rows], "int32"),
            text_rows=device.zeros([limits.max_tokens], "int32"),
            vision_rows=device.zeros([limits.max_tokens], "int32"),
        )

    def __call__(self, sights: EncoderInputs, entries: int) -> MultimodalMerge:
        device, splice = self._device, self._splice
        if sights.new:
            sources = np.full(sights.targets.max() + 1, -1, np.int32)
            sources[sights.targets] = np.arange(len(sights.targets))
            device.write(self._sources, sources)
            self.tokens_in_progress = sum(new.size.frames * new.tokens for new in sights.new)
            device.kernels.gather(self._sources, self.tower(sights.new), splice.cache, len(sources))
            self.tokens_in_progress = 0
        firsts = [sights.firsts.get(entry, -1) for entry in range(entries)]
        device.write(splice.firsts, np.array(firsts, np.int32))
        device.write(splice.marks, sights.marks)
        return splice
