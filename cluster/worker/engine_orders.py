"""A worker's side of the controller's orders: new weights, a sleep, and adapters."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import TypeVar

from tandem.cluster.common.errors import BadCheckpoint
from tandem.cluster.worker.mailbox import EngineCall, Mailbox
from tandem.cluster.worker.rank import Followers
from tandem.cluster.worker.worker_core import WorkerCore
from tandem.core.errors import TandemError
from tandem.core.fingerprint import WeightDigests
from tandem.engine.engine import Engine
from tandem.engine.engine_spec import EngineSpec
from tandem.kvtransfer.transports.base import Transfers
from tandem.models.lora.adapter import Adapter

Result = TypeVar("Result")

_POLL_SECONDS = 0.005


class EngineOrders:
    """Its methods run on the event loop, and leave the work to the engine's thread."""

    def __init__(
        self,
        core: WorkerCore,
        engine: Engine,
        mailbox: Mailbox,
        transfers: Transfers,
        followers: Followers,
    ) -> None:
        self._core, self._engine, self._mailbox = core, engine, mailbox
        self._transfers, self._followers = transfers, followers
        self._loaded: tuple[int, WeightDigests] | None = None  # with its version, until it settles
        self._may_be_paused = False  # a pause may still wait for the engine's thread

    async def check_weights(self, spec: EngineSpec) -> None:
        def check() -> None:
            try:
                self._engine.weights.check(spec)
            except (TandemError, OSError) as error:
                raise BadCheckpoint(str(error)) from None

        await asyncio.gather(asyncio.to_thread(check), self._followers.fetch(spec))

    async def pause(self) -> None:
        self._may_be_paused = True
        await self._call(self._core.pause)
        while not await self._call(lambda: self._core.is_idle):
            await asyncio.sleep(_POLL_SECONDS)
        exported: Future[None] = Future()  # a cancelled export may still read the pool
        self._transfers.in_background(lambda: exported.set_result(None))
        await asyncio.wrap_future(exported)

    async def sleep(self, peers: Collection[str]) -> None:
        def sleep() -> None:
            for peer in peers:  # a pool is freed only once no peer has it mapped
                self._core.disconnect(peer)
            self._engine.weights.sleep(keeps_weights=True)

        await self._call(sleep)

    async def load_weights(self, spec: EngineSpec, version: int) -> WeightDigests:
        def load() -> WeightDigests:
            weights = self._engine.weights
            digests = weights.load(spec, keeps_unchanged=weights.is_asleep)
            self._loaded = version, digests or self._engine.fingerprint.digests
            return self._loaded[1]

        return await self._call(load)

    async def settle(self, version: int) -> None:
        def settle() -> None:
            loaded, self._loaded = self._loaded, None
            if loaded:
                self._engine.weights.settle(keeps_new := loaded[0] == version)
                if keeps_new:
                    self._core.adopt_weights(loaded[1])
            self._core.is_paused = self._engine.weights.is_asleep

        self._core.weight_version = version
        if self._may_be_paused or self._core.is_paused:
            self._may_be_paused = False
            await self._call(settle)

    async def keep_adapters(self, digests: set[str]) -> list[str]:
        def keep() -> list[str]:
            self._engine.adapters.keep_only(digests)
            return sorted(digests - self._engine.adapters.digests)

        return await self._call(keep)

    async def add_adapter(self, adapter: Adapter) -> None:
        prepared = await asyncio.to_thread(self._engine.adapters.prepare, adapter)
        await self._call(lambda: self._engine.adapters.add(prepared))

    async def _call(self, work: Callable[[], Result]) -> Result:
        self._mailbox.inbox.put(call := EngineCall(work, Future()))
        return await asyncio.wrap_future(call.result)
