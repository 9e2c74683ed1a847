"""Runs the vision tower on a step's new pictures, and keeps their embeddings on the device."""

import numpy as np

from tandem.engine.batch_limits import BatchLimits
from tandem.engine.scheduler.output import EncoderInputs
from tandem.models.vision.tower import VisionTower
from tandem.ops.batch import MultimodalMerge
from tandem.ops.device import Device


class Encoder:
    def __init__(
        self, device: Device, tower: VisionTower, limits: BatchLimits, hidden_size: int
    ) -> None:
        self._device = device
        self.tower = tower
        self.tokens_in_progress = 0  # while the tower runs; a pair of frames counts twice
        rows, is_bidirectional = limits.encoder.cache_tokens, limits.encoder.unsplit_tokens > 0
        self._sources = device.zeros([rows], "int32")  # for each cache row, its tower output
        self._merge = MultimodalMerge(
            cache=device.zeros([rows, tower.features * hidden_size], device.activations),
            marks=device.zeros([limits.max_tokens, 4], "int32"),
            firsts=device.zeros([limits.max_rows], "int32"),
            text_rows=device.zeros([limits.max_tokens], "int32"),
            vision_rows=device.zeros([limits.max_tokens], "int32"),
            last_keys=device.zeros([limits.max_tokens], "int32") if is_bidirectional else None,
        )

    def __call__(self, inputs: EncoderInputs, entries: int) -> MultimodalMerge:
        device, merge = self._device, self._merge
        if inputs.new:
            sources = np.full(inputs.targets.max() + 1, -1, np.int32)
            sources[inputs.targets] = np.arange(len(inputs.targets))
            device.write(self._sources, sources)
            self.tokens_in_progress = sum(new.size.frames * new.tokens for new in inputs.new)
            device.kernels.gather(self._sources, self.tower(inputs.new), merge.cache, len(sources))
            self.tokens_in_progress = 0
        firsts = [inputs.firsts.get(entry, -1) for entry in range(entries)]
        device.write(merge.firsts, np.array(firsts, np.int32))
        device.write(merge.marks, inputs.marks)
        return merge
