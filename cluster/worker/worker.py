"""The Ray actor that hosts a member of the cluster, or the first of its ranks.

The event loop carries messages, one thread steps the engine, and one copies KV blocks.
"""

import asyncio
import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty
from typing import NoReturn

import ray

from tandem.cluster.common.connection import SILENCE_SECONDS, worker_names
from tandem.cluster.worker.checkpoint_guard import guard_checkpoint
from tandem.cluster.worker.mailbox import Mail, Mailbox
from tandem.cluster.worker.rank import Followers
from tandem.cluster.worker.watchdog import Watchdog
from tandem.cluster.worker.worker_core import WorkerCore
from tandem.core.config import ServeConfig
from tandem.core.messages import ActorInfo, ActorStatus, Endpoint, RoleName
from tandem.core.progress import Progress
from tandem.engine.distributed.leader import Leader
from tandem.engine.engine import Engine
from tandem.engine.setup import load_engine
from tandem.engine.spec import EngineSpec
from tandem.kvtransfer.transports.base import Transfers

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.25  # leases run out even when no message comes
_LANDMARK_SECONDS = 0.2


class Worker:
    def __init__(
        self, actor_id: str, role: RoleName, config: ServeConfig, spec: EngineSpec, sharers: int
    ) -> None:
        self._id = actor_id
        self._first_role = role
        self._config = config
        self._mailbox = Mailbox(actor_id)
        self._node_id = ray.get_runtime_context().get_node_id()
        self._progress = Progress()
        self._polled = time.monotonic()
        self._fence = asyncio.create_task(self._die_if_given_up())
        self._started = asyncio.create_task(self._start(spec, sharers))

    async def first_role(self) -> RoleName:
        return self._first_role

    async def progress(self) -> Progress:
        return self._progress

    async def info(self) -> ActorInfo:
        """Waits for the model to load."""
        return await asyncio.shield(self._started)

    async def status(self) -> ActorStatus:
        self._polled = time.monotonic()
        return self._mailbox.status

    async def deliver(self, sender: str | None, messages: list[object]) -> None:
        self._mailbox.deliver(sender, messages)

    async def collect(self, ingress: str, link: int) -> Mail:
        return await self._mailbox.collect(ingress, link)

    async def watch(self) -> None:
        """Never returns, so that the caller learns of this actor's death."""
        await asyncio.Event().wait()

    async def _die_if_given_up(self) -> None:
        """Ray's order to exit does not reach an actor that is cut off, and is not sent again."""
        while True:
            await asyncio.sleep(2)
            if time.monotonic() - self._polled > SILENCE_SECONDS:
                with suppress(Exception):  # it may still be cut off
                    if self._id not in await worker_names():
                        logger.error("the controller has given this actor up")
                        _die()

    async def _die_with(self, leader: Leader) -> None:
        """A group that has lost a rank is replaced as a whole, like any other dead actor."""
        reason = await asyncio.wrap_future(leader.lost)
        if self._started.done() and not self._started.exception():
            logger.error("%s", reason)
        else:
            await asyncio.sleep(SILENCE_SECONDS)  # in which `info` says why the load failed
        _die()

    async def _start(self, spec: EngineSpec, sharers: int) -> ActorInfo:
        ranks, on_gpus = spec.config.tensor_parallel_size, spec.device == "cuda"
        self._followers = followers = await asyncio.to_thread(Followers, self._id, ranks, on_gpus)
        if followers.leader:
            self._bond = asyncio.create_task(self._die_with(followers.leader))
        engine = await asyncio.to_thread(self._load, spec, sharers, followers.leader)
        await asyncio.to_thread(
            engine.grammar_manager.vocabulary
        )  # now, and not while it has streams
        node, pool = ray.util.get_node_ip_address(), engine.pool
        heads = spec.kv_layout(pool.device.activations).heads
        transports, others = await asyncio.to_thread(followers.connect, pool, self._config, heads)
        transfers = Transfers(transports, ThreadPoolExecutor(1, "transfers").submit)
        least = self._config.min_remote_prefill
        core = WorkerCore(
            self._id, self._first_role, engine, self._mailbox, transfers, least, time.monotonic
        )
        self._mailbox.flush(core.status())
        watchdog = Watchdog(engine)
        threading.Thread(
            target=self._run, args=(core, engine, watchdog), name="engine", daemon=True
        ).start()
        self._watchdog = asyncio.create_task(_die_if_hung(watchdog))
        addresses, rows = transfers.addresses(), spec.limits.max_rows
        endpoint = Endpoint(self._id, engine.fingerprint, pool.num_blocks, addresses, others)
        backend = pool.device.description
        return ActorInfo(node, os.getpid(), endpoint, rows, self._node_id, followers.pids, backend)

    def _load(self, spec: EngineSpec, sharers: int, leader: Leader | None) -> Engine:
        spec.backend.check_compilers()  # and the driver, before any download
        with guard_checkpoint(spec):
            return load_engine(spec, sharers, leader, partial(setattr, self, "_progress"))

    def _run(self, core: WorkerCore, engine: Engine, watchdog: Watchdog) -> None:
        mailbox, inbox, landmarks = (
            self._mailbox,
            self._mailbox.inbox,
            engine.scheduler.pool.prefix_hashes,
        )
        busy, compared = False, 0.0
        try:
            while True:
                with suppress(Empty):
                    core.handle(inbox.get(block=not busy, timeout=_IDLE_SECONDS))
                for _ in range(inbox.qsize()):
                    core.handle(inbox.get())
                if mailbox.outbox:
                    mailbox.flush(core.status())
                was_busy, busy = busy, core.step()
                watchdog.turns += 1
                if (was_busy and not busy) or time.monotonic() - compared > _LANDMARK_SECONDS:
                    compared = time.monotonic()
                    if landmarks != mailbox.prefix_hashes:
                        mailbox.prefix_hashes = frozenset(landmarks)
                last, status = mailbox.status, core.status()
                has_changed = (status.role, status.state) != (last.role, last.state)
                has_changed |= status.cache_resets != last.cache_resets
                mailbox.flush(status, has_changed or (not busy and status != last))
        except BaseException:
            logger.exception("the engine failed")
            _die()


async def _die_if_hung(watchdog: Watchdog) -> None:
    while not watchdog.is_hung():
        await asyncio.sleep(1)
    logger.error("the engine has hung")
    _die()


def _die() -> NoReturn:
    """Its state cannot be trusted now. Dying tells everybody to go on without it."""
    os._exit(1)
