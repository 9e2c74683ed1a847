"""Replaces a rank's weights in place, and frees its memory for a sleep. No step may run meanwhile.

Every rank of an actor handles each command at once, and all succeed or all fail.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import assert_never

import numpy as np

from tandem.core.errors import TandemError, format_gib
from tandem.core.host_memory import host_memory
from tandem.engine.distributed.channel import RankLost
from tandem.engine.distributed.messages import LoadWeights, SettleWeights, Sleep, WeightCommand
from tandem.engine.distributed.rank_group import RankGroup
from tandem.engine.distributed.weight_hashes import exchange_hashes, read_samples
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.models.loader.checkpoint import UnreadableWeights
from tandem.models.loader.eagle3_weights import Eagle3Weights
from tandem.models.loader.file_versions import FileVersions
from tandem.models.loader.model_weights import ModelWeights, WeightCopy
from tandem.models.loader.mtp_weights import MtpWeights
from tandem.models.loader.swappable_source import misfit_error
from tandem.models.loader.weight_source import WeightSource
from tandem.ops.device import Memory, NotEnoughMemory, map_pages
from tandem.ops.tensor import size_in_bytes


@dataclass(frozen=True)
class _Unsettled:
    """A load that may still be taken back."""

    files: FileVersions | None  # None for weights that came from no files
    backup: WeightCopy | None  # of the weights before, unless they are elsewhere or gone


class RankWeights:
    def __init__(
        self, spec: EngineSpec, ranks: RankGroup, weights: ModelWeights, pool: KVPool
    ) -> None:
        self.is_asleep = False
        self._has_weights = True  # on the device, or while it sleeps in the host's copy
        self._files: FileVersions | None = spec.opened_files
        self._head_table, self._head_layout = _head_table(spec), _head_layout(spec)
        self._ranks, self._weights, self._pool, self._device = ranks, weights, pool, pool.device
        self._host_copy: WeightCopy | None = None  # it stays, since pinning takes seconds
        self._unsettled: _Unsettled | None = None

    def check(self, spec: EngineSpec, sources: Sequence[WeightSource] = ()) -> None:
        """What the headers show. Any thread may call it, also while the engine steps."""
        if _head_layout(spec) != self._head_layout:
            raise misfit_error("the head has other tensors")
        self._weights.check(sources or spec.weight_sources)
        if _head_table(spec) != self._head_table:
            raise misfit_error("the MTP head drafts other tokens")

    def handle(self, command: WeightCommand) -> bool:
        """Returns whether it has read a checkpoint."""
        self._device.synchronize()
        match command:
            case LoadWeights(spec, keeps_unchanged):
                return self._load(spec, keeps_unchanged)
            case SettleWeights(keeps_new):
                self._settle(keeps_new)
            case Sleep(keeps_weights):
                self._sleep(keeps_weights)
                self._ranks.barrier()
            case _:
                assert_never(command)
        return False

    def load_sources(self, sources: Sequence[WeightSource], verify: Callable[[], None]) -> None:
        """Like `LoadWeights`, for an actor of one rank. `verify` may refuse them afterwards."""
        with self._undoing_on_error():
            self._refill(sources, None)
            verify()

    def _load(self, spec: EngineSpec | None, keeps_unchanged: bool) -> bool:
        may_keep = keeps_unchanged and self._has_weights

        def compare_files() -> None:
            nonlocal may_keep
            may_keep = may_keep and (spec is None or spec.file_versions() == self._files)

        def read() -> None:
            assert spec
            self.check(spec)
            self._refill(spec.weight_sources, spec.opened_files)
            read_samples(spec, self._ranks)

        def hash_all() -> None:
            assert spec
            exchange_hashes(spec, self._ranks)
            if not self._ranks.shard.rank:
                spec.digests()
            spec.opened_files.require_unchanged(spec.file_versions())

        self._on_all_ranks(compare_files)
        with self._undoing_on_error():
            if self._ranks.all_reduce_min(may_keep):
                self._on_all_ranks(self._wake_up)
                return False
            self._on_all_ranks(read)
            self._on_all_ranks(hash_all)
        return True

    def _wake_up(self) -> None:
        self._unsettled = _Unsettled(self._files, None)
        if self.is_asleep:
            self._reacquire()
            if self._host_copy:
                self._host_copy.restore()

    def _refill(self, sources: Sequence[WeightSource], files: FileVersions | None) -> None:
        """The KV cache is of no use to other weights, so its memory holds the backup."""
        self._unsettled, device, pool = _Unsettled(files, None), self._device, self._pool
        if self.is_asleep:
            self._reacquire()
        if self._has_weights and not (self.is_asleep and self._host_copy):
            spare = range(pool.memory.address, pool.memory.address + pool.size)
            backup = WeightCopy(device, self._weights.tensors, partial(_on_host, map_pages), spare)
            backup.save()
            self._unsettled = _Unsettled(files, backup)
        self._weights.refill(sources)

    @contextmanager
    def _undoing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._settle(keeps_new=False)
            raise

    def _settle(self, keeps_new: bool) -> None:
        load, self._unsettled = self._unsettled, None
        if load is None:
            return
        if load.backup:
            if not keeps_new:
                load.backup.restore()
            self._device.clear(self._pool.memory.address, load.backup.spare_bytes)
            self._device.synchronize()
        if keeps_new:
            self._files, self._has_weights, self.is_asleep = load.files, True, False
        elif self.is_asleep:
            self._release()

    def _sleep(self, keeps_weights: bool) -> None:
        def save() -> None:
            allocate = partial(_on_host, self._device.allocate_pinned)
            tensors = self._weights.tensors
            self._host_copy = self._host_copy or WeightCopy(self._device, tensors, allocate)
            self._host_copy.save()

        if not keeps_weights:
            self._has_weights, self._host_copy = False, None
        elif self._device.gpu and not self.is_asleep:
            self._on_all_ranks(save)
        self.is_asleep = True
        self._release()

    def _regions(self) -> list[tuple[int, int]]:
        """Those that a sleep frees. The CPU's weights are their own copy on the host."""
        tensors = self._weights.tensors if self._device.gpu or not self._has_weights else []
        regions = [(tensor.data_ptr(), size_in_bytes(tensor)) for tensor in tensors]
        return [*regions, (self._pool.memory.address, self._pool.size)]

    def _release(self) -> None:
        self._device.synchronize_all()
        for region in self._regions():
            self._device.release(*region)

    def _reacquire(self) -> None:
        for region in self._regions():
            self._device.reacquire(*region)
        self._device.synchronize()

    def _on_all_ranks(self, work: Callable[[], None]) -> None:
        """Every rank raises the first error of any, so none waits for another in vain."""
        failure = None
        try:
            work()
        except RankLost:
            raise
        except (TandemError, OSError) as error:
            failure = ("memory" if isinstance(error, NotEnoughMemory) else "files", str(error))
        for kind, message in filter(None, self._ranks.all_gather(failure)):
            raise (NotEnoughMemory if kind == "memory" else UnreadableWeights)(message)


def _on_host(allocate: Callable[[int], Memory], size: int) -> Memory:
    if size > (free := host_memory().free):
        raise NotEnoughMemory(
            f"a copy of the weights takes {format_gib(size)} of host memory, but only "
            f"{format_gib(free)} is free; free some, or sleep at level 2"
        )
    return allocate(size)


def _head_layout(spec: EngineSpec) -> object:
    """What its files have decided about the layers that were built."""
    if isinstance(spec.head, MtpWeights):
        return spec.head.has_trained_layout
    return spec.head.spec if isinstance(spec.head, Eagle3Weights) else None


def _head_table(spec: EngineSpec) -> bytes:
    """The token ids that the model was built around."""
    table = spec.head.token_table if spec.head else None
    return b"" if table is None else np.asarray(table).tobytes()
