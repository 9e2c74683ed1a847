"""The adapters that an engine can serve: adds them to its ranks, and removes them once unused."""

from collections.abc import Collection
from typing import NamedTuple

from tandem.core.errors import format_gib
from tandem.core.host_memory import host_memory
from tandem.engine.distributed.leader import Leader
from tandem.engine.distributed.messages import AddAdapter, RemoveAdapter
from tandem.engine.runner.adapter_store import PinnedAdapter
from tandem.engine.runner.model_runner import ModelRunner
from tandem.engine.scheduler.waiting_queue import WaitingQueue
from tandem.models.loader.sharding import Shard
from tandem.models.lora.adapter import Adapter
from tandem.ops.device import Device, HostArray, NotEnoughMemory


class PreparedAdapter(NamedTuple):
    digest: str
    own: PinnedAdapter
    followers: list[HostArray]


class AdapterManager:
    def __init__(
        self, device: Device, runner: ModelRunner, waiting: WaitingQueue, leader: Leader | None
    ) -> None:
        self.digests: set[str] = set()  # of those that new requests may use
        self._leaving: set[str] = set()
        self._device, self._runner, self._waiting, self._leader = device, runner, waiting, leader

    def prepare(self, adapter: Adapter) -> PreparedAdapter:
        """The slow part of `add`, which any thread may do while the engine steps."""
        lora, ranks = self._runner.model.lora, self._leader.shard.size if self._leader else 1
        assert lora
        if ranks * adapter.size > (free := host_memory().free):
            raise NotEnoughMemory(f"an actor's host has only {format_gib(free)} of memory free")
        self._device.bind_thread()
        own, *others = (lora.layout.pack(adapter, Shard(rank, ranks)) for rank in range(ranks))
        return PreparedAdapter(adapter.digest, PinnedAdapter.of(self._device, own), others)

    def add(self, adapter: PreparedAdapter) -> None:
        self.digests.add(adapter.digest)
        self._leaving.discard(adapter.digest)
        self._runner.adapters.add(adapter.digest, adapter.own)
        if self._leader:
            self._leader.send_each([AddAdapter(adapter.digest, x) for x in adapter.followers])

    def keep_only(self, digests: Collection[str]) -> None:
        """Requests that have one of the others still run to their end."""
        self._leaving |= self.digests.difference(digests)
        self.digests -= self._leaving
        self.remove_unused()

    def remove_unused(self) -> None:
        if not self._leaving:
            return
        slots = self._waiting.slots
        used = slots.running | {sequence.request.adapter for sequence in self._waiting}
        for digest in self._leaving - used:
            self._leaving.remove(digest)
            slots.evict(digest)
            self._runner.adapters.remove(digest)
            if self._leader:
                self._leader.send_command(RemoveAdapter(digest))
