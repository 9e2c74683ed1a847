"""The controller's side of LoRA: it reads each adapter once, and gives it to every actor.

A copy on the head node serves later actors and controllers, whatever becomes of the files.
"""

import asyncio
import os
import pickle
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from tandem.cluster.common import ray_compat
from tandem.cluster.common.adapter_table import AdapterTable, LoadedAdapter
from tandem.cluster.common.background_tasks import BackgroundTasks
from tandem.cluster.common.clients import WorkerApi
from tandem.cluster.common.errors import BadCheckpoint, LoadFailed, UnknownModelError
from tandem.cluster.common.events import ClusterEvent
from tandem.cluster.common.names import NAMESPACE, SCRATCH_VARIABLE
from tandem.cluster.controller.actor_calls import call_all
from tandem.cluster.controller.launch import Launch
from tandem.cluster.controller.orders import Orders
from tandem.cluster.controller.polled_group import PolledGroup
from tandem.cluster.controller.worker_manager import WorkerManager
from tandem.core.errors import RequestError, TandemError, short_repr
from tandem.core.hub import Location, find_adapter
from tandem.engine.launch_adapters import blaming_adapter
from tandem.models.lora.adapter import Adapter

_GIVE_SECONDS = 600


class AdapterRegistry:
    def __init__(
        self,
        launch: Launch,
        workers: WorkerManager,
        orders: Orders,
        tasks: BackgroundTasks,
        on_event: Callable[[ClusterEvent], None],
    ) -> None:
        self._key = f"adapters/{launch.id}"
        saved = ray_compat.kv_get(self._key, NAMESPACE)
        self.table: AdapterTable = pickle.loads(saved) if saved else AdapterTable()
        self._spec, self._own_names = launch.spec, launch.config.served_model_names
        self._workers, self._orders, self._tasks, self._on_event = workers, orders, tasks, on_event
        scratch = os.environ.get(SCRATCH_VARIABLE) or Path(ray_compat.log_folder()).parent
        self._folder = Path(scratch, f"{launch.id}-adapters")
        self._incoming: dict[str, LoadedAdapter] = {}  # while the actors get it, by digest
        self._first_read = asyncio.Lock()
        self._removal: asyncio.Task[None] | None = None

    async def load(self, name: str, path: str, replaces: bool) -> None:
        if not self._spec.limits.adapter_slots:
            raise RequestError("lora_name", "this server takes no adapters; give it --enable-lora")
        await self._require_launch_adapters()
        key = "" if name in self._own_names else name
        if not (key or key in self.table.by_name):
            raise RequestError("lora_name", f"lora_name {short_repr(name)} is the model's own")
        if key in self.table.by_name and not replaces:
            raise RequestError(
                "lora_name",
                f"the adapter {short_repr(name)} is loaded already; unload it, or set load_inplace",
            )
        try:
            adapter = await asyncio.to_thread(self._read_path, name, path)
        except (TandemError, OSError) as error:
            raise RequestError("lora_path", str(error)) from None
        self._incoming = {adapter.digest: adapter}
        try:
            await self._give_all()
            self._save(self.table.with_name(key, adapter))
        except TandemError as error:
            self._save(replace(self.table, retired=(*self.table.retired, (0, adapter))))
            raise LoadFailed(f"the adapter {short_repr(name)} is not loaded: {error}") from None
        finally:
            self._incoming = {}
        await self._announce(f"{name!r} is loaded from {path}")

    async def unload(self, name: str) -> None:
        await self._require_launch_adapters()
        if name not in self.table.by_name:
            raise UnknownModelError("lora_name", f"no adapter is named {short_repr(name)}")
        self._save(self.table.with_name(name, None))
        await self._announce(f"{name!r} is unloaded")

    async def prepare_actor(self, groups: Sequence[PolledGroup]) -> None:
        """It returns with no wait since the actor had all that are loaded."""
        if not self._spec.limits.adapter_slots:
            return
        await self._read_launch_adapters()
        given: set[str] | None = None
        while given != (wanted := set(self._wanted)):
            await asyncio.gather(*map(self._give, groups))
            given = wanted

    def remove_unused(self) -> None:
        """Call it at each tick."""
        if self._unused() and not (self._removal and not self._removal.done()):
            self._removal = self._tasks.start(self._remove_unused())

    def delete_saved(self) -> None:
        ray_compat.kv_delete(self._key, NAMESPACE)
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _wanted(self) -> dict[str, LoadedAdapter]:
        return self.table.held | self._incoming

    async def _require_launch_adapters(self) -> None:
        """An order may come before any actor has loaded."""
        try:
            await self._read_launch_adapters()
        except BadCheckpoint as error:
            raise LoadFailed(str(error)) from None

    async def _read_launch_adapters(self) -> None:
        async with self._first_read:
            table = self.table
            for name, at in () if table.version else self._spec.adapters.locations.items():
                try:
                    table = table.with_name(name, await asyncio.to_thread(self._read, name, at))
                except (TandemError, OSError) as error:
                    raise BadCheckpoint(str(error)) from None
            if not self.table.version:
                self._save(table)

    async def _give_all(self) -> None:
        await call_all(self._workers, self._give, _GIVE_SECONDS)

    async def _give(self, group: PolledGroup) -> None:
        wanted = self._wanted
        for digest in await group.worker.call(WorkerApi.keep_adapters, set(wanted)):
            if content := await asyncio.to_thread(self._content, wanted[digest]):
                await group.worker.call(WorkerApi.add_adapter, content)
            else:
                self._drop(digest)

    def _unused(self) -> list[tuple[int, LoadedAdapter]]:
        def is_past(version: int) -> bool:
            return self._orders.ingresses.all_satisfy(lambda s: s.oldest_adapters >= version)

        return [each for each in self.table.retired if is_past(each[0])]

    async def _remove_unused(self) -> None:
        async with self._orders.lock:
            before, unused = self.table, self._unused()
            retired = tuple(each for each in before.retired if each not in unused)
            self._save(replace(before, retired=retired))
            for digest in before.held.keys() - self.table.held.keys():
                (self._folder / digest).unlink(missing_ok=True)
            wanted = set(self._wanted)
            await call_all(
                self._workers,
                lambda group: group.worker.call(WorkerApi.keep_adapters, wanted),
                _GIVE_SECONDS,
            )

    def _drop(self, digest: str) -> None:
        """Requests for it would otherwise fail on every new actor."""
        for name in [name for name, each in self.table.by_name.items() if each.digest == digest]:
            if not name:
                raise BadCheckpoint("the head node has lost MODEL's adapter, and its files differ")
            self._save(self.table.with_name(name, None))
            reason = "the head node has lost its copy, and its files have changed"
            self._on_event(ClusterEvent("adapter", f"{name!r} is unloaded, since {reason}"))

    async def _announce(self, message: str) -> None:
        self._on_event(ClusterEvent("adapter", message))
        version = self.table.version
        await self._orders.tell_ingresses(lambda ingress: ingress.adapters >= version)

    def _save(self, table: AdapterTable) -> None:
        ray_compat.kv_put(self._key, pickle.dumps(table), NAMESPACE)
        self.table = table

    # These block.

    def _read_path(self, name: str, path: str) -> LoadedAdapter:
        with blaming_adapter(name):
            at = Location.of(path, find_adapter(path, None, self._spec.config.download_dir))
        return self._read(name, at)

    def _read(self, name: str, at: Location) -> LoadedAdapter:
        adapter = self._spec.read_adapter(name, at)
        self._folder.mkdir(0o700, exist_ok=True)
        with NamedTemporaryFile(dir=self._folder, delete=False) as file:
            pickle.dump(adapter, file)
        os.replace(file.name, self._folder / adapter.digest)
        return LoadedAdapter(adapter.digest, at)

    def _content(self, adapter: LoadedAdapter) -> Adapter | None:
        """None if its content is gone. That takes a new head node, and changed files."""
        if not (path := self._folder / adapter.digest).exists():
            with suppress(TandemError, OSError):
                self._read("", adapter.location)
        with suppress(FileNotFoundError), path.open("rb") as file:
            return pickle.load(file)
        return None
