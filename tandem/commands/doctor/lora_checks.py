"""Checks the ops that apply adapters."""

import numpy as np

from tandem.commands.doctor.array_checks import WIDTH, ArrayChecks
from tandem.commands.doctor.reference import random_bfloat16, require
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.runner.input_batch import allocate_batch
from tandem.models.layers.lora import LoraState
from tandem.models.loader.sharding import Shard
from tandem.models.lora.adapter import Adapter, LowRank
from tandem.models.lora.slot_layout import LoraPart
from tandem.ops.batch import SETTINGS, BoundBatch, StepShape
from tandem.ops.lora import TILE, AdapterTiles

_RANK = 8


class LoraChecks(ArrayChecks):
    def group_by_adapter(self) -> str:
        device = self._device
        tiles = AdapterTiles(*(device.zeros(shape, "int32") for shape in ([2], [2, TILE], [4])))
        device.kernels.group_by_adapter(self._two_rows(), tiles, 1, 2, 3)
        found = self._get(tiles.slots).tolist(), self._get(tiles.tokens)[:, :3].tolist()
        require(found == ([-1, 0], [[2, -1, -1], [0, 1, -1]]), f"the tiles are {found}")
        return "a step's tokens are sorted by adapter"

    def add_lora(self) -> str:
        x, base, a, b = (random_bfloat16(self._rng, rows, WIDTH) for rows in (3, 3, _RANK, _RANK))
        lora = LoraState(self._device, slots=1, max_rank=_RANK, rows=2, tokens=3)
        parts = lora.add_parts([LoraPart("weight", (WIDTH, WIDTH), range(WIDTH))])
        bits = (
            (each.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16) for each in (a, b.T)
        )
        adapter = Adapter("", {"weight": LowRank(next(bits), next(bits), 0.1)})
        self._device.write(lora.allocate(), lora.layout.pack(adapter, Shard()))
        inputs, out, batch = self._put(x), self._put(base), self._two_rows()
        lora.begin_step(batch, StepShape(2, 0, 2, 3, has_adapters=True))
        lora.add(parts, inputs, out, 3)
        return self._compare((out, base + [[0.1], [0.1], [0]] * (x @ a.T @ b)))

    def _two_rows(self) -> BoundBatch:
        """The first has two tokens and an adapter, and the second one token and none."""
        device, settings = self._device, np.zeros(2, SETTINGS)
        bound = allocate_batch(device, BatchLimits(2, 8, 3, 16))
        settings["adapter_slot"] = [0, -1]
        device.write(bound.batch.settings, settings)
        device.write(bound.buffers.entries, np.array([[0, 2], [1, 1]], np.int32))
        device.write(bound.buffers.offsets, np.array([0, 2, 3], np.int32))
        return bound
