"""Updates an idle engine's weights on all its ranks, and puts it to sleep."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tandem.core.errors import TandemError
from tandem.core.fingerprint import WeightDigests
from tandem.engine.distributed.leader import Leader
from tandem.engine.distributed.messages import LoadWeights, SettleWeights, Sleep, WeightCommand
from tandem.engine.distributed.rank_weights import RankWeights
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.reload import spec_for_file
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.models.loader.named_tensors import (
    NamedTensors,
    TensorCheckpoint,
    list_tensors,
    save_tensors,
)
from tandem.ops.device import Device


class WeightUpdater:
    """After a load that has worked comes `settle`. One that fails leaves all as it was, but for
    the prefix cache."""

    def __init__(
        self, device: Device, own: RankWeights, scheduler: Scheduler, leader: Leader | None
    ) -> None:
        self._device, self._own, self._scheduler, self._leader = device, own, scheduler, leader

    @property
    def is_asleep(self) -> bool:
        return self._own.is_asleep

    def check(self, spec: EngineSpec) -> None:
        """Fetches a checkpoint and checks its headers, on any thread."""
        self._own.check(spec)

    def load(self, spec: EngineSpec, keeps_unchanged: bool = False) -> WeightDigests | None:
        """Wakes the engine with these weights. None if it has kept those that it had."""
        return spec.digests() if self._run(LoadWeights(spec, keeps_unchanged)) else None

    def wake_up(self) -> None:
        """With the weights that it has kept."""
        self._run(LoadWeights(None, keeps_unchanged=True))

    def load_tensors(self, named: NamedTensors, spec: EngineSpec) -> None:
        """Any MTP head is read from the `spec`'s files. Other ranks get the tensors in a file."""
        tensors, spec = list_tensors(named, self._device), replace(spec)
        source = TensorCheckpoint(tensors, spec.architecture, self._device)
        self._own.check(spec, sources := [source, *([spec.head.source] if spec.head else [])])
        if self._leader:
            with TemporaryDirectory(prefix="tandem-") as folder:
                try:
                    save_tensors(tensors, path := Path(folder, "tensors.safetensors"))
                except OSError as error:
                    raise TandemError(f"cannot write {folder}: {error}; set TMPDIR") from error
                self._run(LoadWeights(spec_for_file(path, spec)))
        else:
            self._forget_cached()
            self._own.load_sources(sources, source.require_finite)

    def settle(self, keeps_new: bool) -> None:
        self._run(SettleWeights(keeps_new))

    def sleep(self, keeps_weights: bool) -> None:
        self._run(Sleep(keeps_weights))

    def _run(self, command: WeightCommand) -> bool:
        if not isinstance(command, SettleWeights):
            self._forget_cached()
        if self._leader:
            self._leader.send_command(command)
        return self._own.handle(command)

    def _forget_cached(self) -> None:
        scheduler = self._scheduler
        assert not (scheduler.admitted or scheduler.kv_cache.saving)
        scheduler.reset_caches()
        for adapter in scheduler.waiting.slots.resident:
            scheduler.waiting.slots.evict(adapter)
