"""The Ray actor that hosts an attention group's engine, and so the first of that group's ranks.

The event loop carries messages, one thread steps the engine, and others copy KV blocks. If anything
goes wrong the process exits, which tells the rest of the cluster to go on without it.
"""

import asyncio
import logging
import os
import threading
import time
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError

from tandem.cluster.common.background_tasks import BackgroundTasks
from tandem.cluster.common.clients import WorkerApi, start_actor
from tandem.cluster.common.connection import SILENCE_SECONDS, worker_names
from tandem.cluster.common.full_collections import defer_full_collections
from tandem.cluster.common.messages import WorkerMessage, WorkerUpdate
from tandem.cluster.worker.checkpoint_guard import guard_checkpoint
from tandem.cluster.worker.engine_loop import run_engine_loop
from tandem.cluster.worker.engine_orders import EngineOrders
from tandem.cluster.worker.host_tier_checks import check_host_tier, size_host_tier
from tandem.cluster.worker.mailbox import Mailbox
from tandem.cluster.worker.rank import Rank, RankInfo, this_process
from tandem.cluster.worker.rank_start import RankStart, Sibling, await_loads
from tandem.cluster.worker.watchdog import Watchdog
from tandem.cluster.worker.worker_core import WorkerCore
from tandem.core.config import RoleName, ServeConfig
from tandem.core.errors import short_repr
from tandem.core.fingerprint import WeightDigests
from tandem.core.messages import ActorInfo, ActorStatus, Endpoint
from tandem.core.progress import Progress
from tandem.engine.distributed.channel import RankLost
from tandem.engine.distributed.leader import Leader
from tandem.engine.distributed.messages import Failed
from tandem.engine.engine import Engine
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.setup import load_engine
from tandem.kvtransfer import peer_tier
from tandem.kvtransfer.transports.base import Transfers
from tandem.models.expert_placement import ExpertTokens
from tandem.models.lora.adapter import Adapter

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 0.5  # for the news of a crash to reach the peers
_LOSS_SECONDS = 0.2  # by which a collective's error may come before the news of a rank's death


class Worker:
    """Its public methods are those of WorkerApi and SiblingApi."""

    def __init__(
        self, actor_id: str, role: RoleName, config: ServeConfig, spec: EngineSpec, sharers: int
    ) -> None:
        if config.enable_log_requests:
            _log_pulls()
        self._id = actor_id
        self._initial_role = role
        self._config = config
        self._tasks = BackgroundTasks(on_failure=_exit)
        self._mailbox = Mailbox(actor_id, self._tasks)
        self._crashes: asyncio.Queue[str] = asyncio.Queue()
        self._crashed = self._tasks.start(self._exit_after_crash())
        self._process = this_process()
        self._ranks = RankStart(actor_id, spec.config.parallel)
        self._expert_tokens: ExpertTokens = {}  # as last taken
        self._progress = Progress()
        self._polled_at = time.monotonic()
        self._tasks.start(self._exit_if_replaced())
        self._started = asyncio.create_task(self._start(spec, sharers))  # `info` raises its error

    async def initial_role(self) -> RoleName:
        return self._initial_role

    async def progress(self) -> Progress:
        return self._progress

    async def info(self) -> ActorInfo:
        return await asyncio.shield(self._started)

    async def status(self) -> ActorStatus:
        self._polled_at = time.monotonic()
        return self._mailbox.status

    async def deliver(self, sender: str | None, messages: list[WorkerMessage]) -> None:
        self._mailbox.deliver(sender, messages)

    async def collect(self, ingress: str, connection: int) -> WorkerUpdate:
        return await self._mailbox.collect(ingress, connection)

    async def watch(self) -> str:
        return await asyncio.shield(self._crashed)

    async def take_expert_tokens(self) -> ExpertTokens:
        before, now = self._expert_tokens, await asyncio.to_thread(self._engine.expert_tokens)
        self._expert_tokens = now
        return {key: counts - before.get(key, 0) for key, counts in now.items()}

    async def check_weights(self, spec: EngineSpec) -> None:
        await self._orders.check_weights(spec)

    async def pause(self) -> None:
        await self._orders.pause()

    async def sleep(self, peers: list[str]) -> None:
        await self._orders.sleep(peers)

    async def load_weights(self, spec: EngineSpec, version: int) -> WeightDigests:
        return await self._orders.load_weights(spec, version)

    async def settle(self, version: int) -> ActorInfo:
        info = await self.info()
        await self._orders.settle(version)
        return replace(info, endpoint=replace(info.endpoint, fingerprint=self._engine.fingerprint))

    async def keep_adapters(self, digests: set[str]) -> list[str]:
        return await self._orders.keep_adapters(digests)

    async def add_adapter(self, adapter: Adapter) -> None:
        await self._orders.add_adapter(adapter)

    async def own_ranks(self) -> list[RankInfo]:
        return await asyncio.shield(self._ranks.own_ranks)

    async def all_ranks(self) -> list[RankInfo]:
        return await asyncio.shield(self._ranks.all_ranks)

    # Starting.

    async def _start(self, spec: EngineSpec, sharers: int) -> ActorInfo:
        """The first attention group's worker ends its start only when all the others have."""
        ranks, role, config = self._ranks, self._initial_role, self._config
        if spec.config.parallel.ranks == 1:
            return await self._load_and_serve(spec, sharers, None)

        def start_sibling(name: str, options: dict[str, Any]) -> Sibling:
            return start_actor(Worker, options, name, role, config, spec, sharers)

        async def connect_and_load() -> ActorInfo:
            leader = await ranks.connect()
            self._tasks.start(self._exit_if_rank_lost(leader, lost))
            try:
                return await self._load_and_serve(spec, sharers, leader)
            except Exception as error:
                leader.close(Failed.of(error))
                raise

        lost: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        await await_loads([asyncio.create_task(ranks.meet(start_sibling))], lost)
        theirs = [asyncio.wrap_future(s.call(WorkerApi.info).future()) for s in ranks.siblings]
        infos = await await_loads([asyncio.create_task(connect_and_load()), *theirs], lost)
        return infos[0]

    async def _load_and_serve(
        self, spec: EngineSpec, sharers: int, leader: Leader | None
    ) -> ActorInfo:
        followers = self._ranks.followers
        self._engine = engine = await asyncio.to_thread(self._load, spec, sharers, leader)
        # It holds the GIL for up to seconds, so do it before there are streams.
        await asyncio.to_thread(engine.grammar_manager.vocabulary)

        pool = engine.pool
        transports, follower_addresses = await asyncio.to_thread(
            followers.open_transports, pool, self._config, spec.kv_layouts
        )
        transfers = Transfers.on_threads(transports, pool.device.bind_thread)

        defer_full_collections()
        endpoint = Endpoint(
            self._id,
            engine.fingerprint,
            pool.num_blocks,
            transfers.addresses(),
            follower_addresses,
            engine.longest_request,
            engine.scheduler.kv_cache.groups.sizes,
        )
        self._start_engine_thread(engine, transfers, endpoint, leader)
        return ActorInfo(
            **self._process._asdict(),
            endpoint=endpoint,
            max_rows=spec.limits.max_rows,
            followers=followers.processes,
            backend=pool.device.description,
            warning=engine.warning,
            layout=spec.config.parallel,
            group=self._ranks.group,
        )

    def _load(self, spec: EngineSpec, sharers: int, leader: Leader | None) -> Engine:
        """On each other node of the group, one rank makes the checks that this one makes here."""
        followers, report = self._ranks.followers, partial(setattr, self, "_progress")
        spec.backend.check_compilers()  # and the driver, before any download
        spec = size_host_tier(spec, sharers, [self._process, *followers.processes])
        check_host_tier(spec, sharers, self._config.most_actors * spec.config.parallel.ranks)
        elsewhere = followers.one_on_each_other_node()
        preparing = [rank.call(Rank.prepare_node, spec) for rank in elsewhere]
        with guard_checkpoint(spec):
            ray.get(preparing)
            engine = load_engine(spec, sharers, leader, report, self._ranks.ordinal)
        ray.get([rank.call(Rank.finish_load) for rank in elsewhere])
        return engine

    def _start_engine_thread(
        self, engine: Engine, transfers: Transfers, endpoint: Endpoint, leader: Leader | None
    ) -> None:
        mailbox, watchdog = self._mailbox, Watchdog(engine)
        core = WorkerCore(
            endpoint,
            self._initial_role,
            engine,
            mailbox,
            transfers,
            self._config.min_remote_prefill,
            time.monotonic,
        )
        self._orders = EngineOrders(core, engine, mailbox, transfers, self._ranks.followers)
        mailbox.flush(core.status())
        loop = asyncio.get_running_loop()
        if leader:
            leader.on_step_wanted = mailbox.wake_engine

        def run() -> None:
            try:
                engine.pool.device.bind_thread()
                run_engine_loop(core, engine, mailbox, watchdog)
            except RankLost:
                pass  # its process may have been killed, which is no crash; see _exit_if_rank_lost
            except BaseException as error:
                logger.exception("the engine failed")
                if leader and wait([leader.lost], _LOSS_SECONDS).done:
                    return
                loop.call_soon_threadsafe(self._crashes.put_nowait, short_repr(error, 200))

        threading.Thread(target=run, name="engine", daemon=True).start()
        self._tasks.start(self._report_if_hung(watchdog))

    # Exiting.

    async def _exit_after_crash(self) -> str:
        """Returns the reason first, for `watch`."""
        reason = await self._crashes.get()
        asyncio.get_running_loop().call_later(_REPORT_SECONDS, _exit)
        return reason

    async def _report_if_hung(self, watchdog: Watchdog) -> None:
        while not watchdog.is_hung():
            await asyncio.sleep(1)
        logger.error("the engine has hung")
        self._crashes.put_nowait("it has hung")

    async def _exit_if_replaced(self) -> None:
        """Ray's order to exit does not reach an actor that is cut off, and is not sent again."""
        while True:
            await asyncio.sleep(2)
            if time.monotonic() - self._polled_at > SILENCE_SECONDS:
                with suppress(RayError):  # it may still be cut off
                    if self._id not in await worker_names():
                        logger.error("the controller has given this actor up")
                        _exit()

    async def _exit_if_rank_lost(self, leader: Leader, lost: asyncio.Future[Exception]) -> None:
        """An actor that has lost a rank is replaced as a whole, like any other dead actor."""
        lost.set_result(reason := await asyncio.wrap_future(leader.lost))
        if self._started.done() and not self._started.exception():
            logger.error("%s", reason)
        else:
            await asyncio.sleep(SILENCE_SECONDS)  # in which `info` says why the load failed
        _exit()


def _log_pulls() -> None:
    pulls = logging.getLogger(peer_tier.__name__)
    pulls.setLevel(logging.DEBUG)
    pulls.addHandler(logging.StreamHandler())


def _exit() -> NoReturn:
    """With no clean-up, since the process's state cannot be trusted any more."""
    os._exit(1)
