"""The Ray actor that hosts an engine in either role.

The event loop carries messages, one thread steps the engine, and one copies KV blocks.
"""

import asyncio
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty

import ray

from tandem.cluster.post import WorkerPost
from tandem.core.messages import ActorReport, Endpoint, Role, RoleName, StepMessage
from tandem.decode_actor.role import DecodeRole
from tandem.engine.kv_pool import KVPool
from tandem.engine.setup import Blueprint, load_engine
from tandem.kvtransfer.leases import LEASE_SECONDS
from tandem.kvtransfer.transport import ObjectStore, Transfers, Transport
from tandem.prefill_actor.role import PrefillRole

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 1.0  # leases run out even when no message comes


@dataclass(frozen=True)
class ActorInfo:
    role: RoleName
    node: str
    pid: int
    endpoint: Endpoint


class Worker:
    def __init__(
        self, actor_id: str, role: RoleName, blueprint: Blueprint, sharers: int, min_remote: int
    ) -> None:
        self._post = WorkerPost(actor_id)
        self._started = asyncio.create_task(
            asyncio.to_thread(self._start, actor_id, role, blueprint, sharers, min_remote)
        )

    async def info(self) -> ActorInfo:
        """Waits for the model to load."""
        return await self._started

    async def deliver(self, sender: str | None, messages: list[object]) -> None:
        self._post.deliver(sender, messages)

    async def collect(self, ingress: str, wait: bool) -> tuple[list[StepMessage], ActorReport]:
        return await self._post.collect(ingress, wait)

    async def watch(self) -> None:
        """Never returns, so that the caller learns of this actor's death."""
        await asyncio.Event().wait()

    def _start(
        self, actor_id: str, name: RoleName, blueprint: Blueprint, sharers: int, min_remote: int
    ) -> ActorInfo:
        engine = load_engine(blueprint, sharers)
        transfers = Transfers(_transports(engine.pool), ThreadPoolExecutor(1, "transfers").submit)
        role: Role = (
            PrefillRole(engine, self._post, transfers)
            if name == "prefill"
            else DecodeRole(actor_id, engine, self._post, transfers, min_remote)
        )
        self._post.publish(role.report(), urgent=False)
        threading.Thread(target=self._run, args=(role,), name="engine", daemon=True).start()
        addresses = transfers.addresses()
        endpoint = Endpoint(actor_id, engine.fingerprint, engine.pool.num_blocks, addresses)
        return ActorInfo(name, ray.util.get_node_ip_address(), os.getpid(), endpoint)

    def _run(self, role: Role) -> None:
        inbox, busy, last = self._post.inbox, False, role.report()
        try:
            while True:
                with suppress(Empty):
                    role.handle(inbox.get(block=not busy, timeout=_IDLE_SECONDS))
                for _ in range(inbox.qsize()):
                    role.handle(inbox.get())
                was_busy, busy = busy, role.step()
                report = role.report()
                self._post.publish(report, urgent=not busy and (was_busy or report != last))
                last = report
        except BaseException:
            # Its state cannot be trusted now. Dying tells everybody to go on without it.
            logger.exception("the engine failed")
            os._exit(1)


def _transports(pool: KVPool) -> list[Transport]:
    store = ObjectStore(pool, ray.put, partial(ray.get, timeout=LEASE_SECONDS))
    if pool.device.name != "cuda":
        return [store]
    from tandem.kvtransfer.cuda_ipc import CudaIpc

    try:
        return [CudaIpc(pool), store]
    except RuntimeError as error:
        logger.warning("this host has no CUDA IPC: %s", error)
        return [store]
