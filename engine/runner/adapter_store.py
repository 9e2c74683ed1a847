"""One rank's share of every loaded adapter, in host memory, from which steps fill their slots."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from tandem.engine.scheduler.adapter_slots import AdapterLoad
from tandem.models.layers.lora import LoraState
from tandem.ops.device import Device, HostArray, Memory, host_bytes


class PinnedAdapter(NamedTuple):
    """The bytes of a slot."""

    memory: Memory
    size: int

    @classmethod
    def of(cls, device: Device, packed: HostArray) -> Self:
        memory = device.allocate_pinned(len(packed))
        host_bytes(memory.address, len(packed))[:] = packed
        return cls(memory, len(packed))


class AdapterStore:
    def __init__(self, device: Device, lora: LoraState | None) -> None:
        self._device, self._lora = device, lora
        self._adapters: dict[str, PinnedAdapter] = {}

    def add(self, digest: str, adapter: PinnedAdapter) -> None:
        self._adapters.setdefault(digest, adapter)

    def remove(self, digest: str) -> None:
        self._device.synchronize()  # a copy may still read it
        del self._adapters[digest]

    def load(self, loads: Iterable[AdapterLoad]) -> None:
        """The copies queue up behind the last step."""
        for slot, digest in loads:
            assert self._lora
            slots, (memory, size) = self._lora.memory.slots, self._adapters[digest]
            assert size <= slots.shape[1]
            self._device.copy_bytes(slots.data_ptr() + slot * slots.shape[1], memory.address, size)
