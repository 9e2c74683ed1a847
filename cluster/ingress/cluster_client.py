"""An ingress replica's connections: to every worker, and to the controller for the list of them."""

import asyncio
import itertools
import logging
import random
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from tandem.cluster.common.clients import WorkerApi
from tandem.cluster.common.connection import SILENCE_SECONDS, Connection, WorkerClient, await_reply
from tandem.cluster.common.errors import Asleep, Unavailable
from tandem.cluster.common.messages import (
    TICK_SECONDS,
    ActorSnapshot,
    ClusterState,
    Decision,
    IngressStatus,
    QueueStats,
    SleepState,
)
from tandem.cluster.common.metric_counts import CountsBySource, copy_counts, merge_counts
from tandem.cluster.ingress.dispatcher import Dispatcher
from tandem.cluster.ingress.request_stats import RequestStats
from tandem.cluster.ingress.router import Router
from tandem.cluster.metrics.exposition import MetricsSnapshot
from tandem.core.config import ServeConfig
from tandem.core.messages import ActorInfo, Drain, IngressMessage, ResetCache

logger = logging.getLogger(__name__)

_STALE_SECONDS = 4 * TICK_SECONDS

Exchange = Callable[[CountsBySource, QueueStats, IngressStatus], Awaitable[ClusterState]]


class ClusterClient:
    def __init__(self, config: ServeConfig, step_tokens: int, exchange: Exchange) -> None:
        self._id = f"ingress-{uuid.uuid4().hex[:8]}"
        self._is_only_replica = config.api_server_count == 1
        stats = RequestStats()
        self._counts_by_source: CountsBySource = {self._id: stats.counts}

        self.router = Router(
            random.Random(), step_tokens, config.min_remote_prefill, config.api_server_count
        )
        self.dispatcher = Dispatcher(
            self._id, self.router, self._send, stats, config.max_num_queued_reqs, time.monotonic
        )

        self._state = ClusterState([], False, None, {}, QueueStats())  # the controller's latest
        self._state_came_at: float | None = None
        self.sleep_state: SleepState | None = None
        self._pool_tokens: int | None = None

        self._connections: dict[str, Connection] = {}
        self._connection_numbers = itertools.count()
        self._tasks = asyncio.gather(self._poll_controller(exchange), self._run_each_second())

    # For the HTTP routes.

    @property
    def decisions(self) -> tuple[tuple[float, Decision], ...]:
        return self._state.decisions

    def pool_tokens(self) -> int:
        """The longest request that any actor could hold."""
        if self._pool_tokens is None:
            raise Unavailable("no decode actor has loaded the model yet")
        return self._pool_tokens

    def require_awake(self) -> None:
        if (state := self.sleep_state) and state.name != "awake":
            raise Asleep(f"the server is {state.name.replace('_', ' ')}; try again later")

    def require_health(self) -> None:
        self.require_awake()
        self.pool_tokens()
        if not self.router.serving["decode"]:
            raise Unavailable("no decode actor is available")

    def drain(self, actor: str) -> None:
        self._send(actor, Drain())
        self.router.update(actor, replace(self.router.loads[actor].status, state="draining"))

    async def reset_caches(self) -> None:
        """Returns when each actor has done it."""
        wanted = {load: load.status.cache_resets + 1 for load in self.router.loads.values()}
        for load in wanted:
            self._send(load.id, ResetCache())
        while waiting := [load for load, n in wanted.items() if load.status.cache_resets < n]:
            if lost := [load.id for load in waiting if self.router.loads.get(load.id) is not load]:
                raise Unavailable(f"{lost[0]} was lost before it confirmed the reset; try again")
            await asyncio.sleep(0.01)

    def view(self) -> MetricsSnapshot:
        """Replicas take turns at being scraped, and a count that fell would look like a restart.
        So if there are several, all give the controller's counts and not their own later ones."""
        if self._state_came_at is None:
            raise Unavailable("this ingress replica has not got the cluster's counts yet")
        state, silence = self._state, time.monotonic() - self._state_came_at
        live = [ActorSnapshot(load.info, load.status) for load in self.router.loads.values()]
        queued, rest = self.dispatcher.queue.queued, (state.starting, silence, self.sleep_state)
        if self._is_only_replica:
            return MetricsSnapshot(copy_counts(self._counts_by_source), live, live, queued, *rest)
        if silence < _STALE_SECONDS:
            queued = state.queued
        return MetricsSnapshot(state.counts_by_source, state.actors, live, queued, *rest)

    # The controller.

    async def _poll_controller(self, exchange: Exchange) -> None:
        while True:
            is_connected = all(actor.id in self.router.loads for actor in self._state.actors)
            status = IngressStatus(
                self._id, self.sleep_state, self.dispatcher.unfinished, is_connected
            )
            counts, queued = copy_counts(self._counts_by_source), self.dispatcher.queue.queued
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    state = await exchange(counts, queued, status)
            except Exception as error:  # serving goes on without the controller
                logger.warning("the controller did not answer: %r", error)
                await asyncio.sleep(TICK_SECONDS)
            else:
                self._on_cluster_state(state)

    def _on_cluster_state(self, state: ClusterState) -> None:
        merge_counts(self._counts_by_source, state.counts_by_source)
        # A new controller starts from nothing.
        merge_counts(state.counts_by_source, self._state.counts_by_source)
        self._state, self._state_came_at = state, time.monotonic()
        if state.sleep_state:
            self._on_sleep_state(state.sleep_state)
        self._connect_all()

    def _on_sleep_state(self, state: SleepState) -> None:
        """A replica that was frozen may have missed a whole sleep, which only the version shows.
        Its requests end too, before it connects to an actor with other weights."""
        before, self.sleep_state = self.sleep_state, state
        if not state.has_actors or (before and before.version != state.version):
            self.dispatcher.close(Asleep("the server was put to sleep before the request finished"))
            while self._connections:
                self._connections.popitem()[1].close()
            for actor in list(self.router.loads):
                self.router.remove(actor)
            self._pool_tokens = self._pool_tokens or state.pool_tokens
        if state.has_actors:
            self.dispatcher.reopen()

    # The workers.

    def _send(self, actor: str, message: IngressMessage) -> None:
        self._connections[actor].send(message)

    async def _run_each_second(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._connect_all()
            self.router.second_passed()
            self.dispatcher.retry_unplaced(self._state.start_error)
            self.dispatcher.place_queued()

    def _connect_all(self) -> None:
        for actor in self._state.actors:
            if actor.id not in self._connections:
                listen = partial(self._collect, actor.info, next(self._connection_numbers))
                self._connections[actor.id] = Connection(actor.id, None, self._on_lost, listen)
        self._update_pool_tokens()

    def _update_pool_tokens(self) -> None:
        loads = self.router.loads.values()
        has_all = self._state.is_complete and len(loads) == len(self._connections)
        # A replica that starts while others serve does not wait for actors that may never come.
        has_served = any(("prompt_tokens", "") in each for each in self._counts_by_source.values())
        if loads and (self._pool_tokens or has_all or has_served):
            self._pool_tokens = min(load.info.endpoint.pool_tokens for load in loads)

    async def _collect(self, info: ActorInfo, connection: int, worker: WorkerClient) -> None:
        actor, router = info.endpoint.id, self.router
        while True:
            update = await await_reply(worker.call(WorkerApi.collect, self._id, connection))
            if actor not in router.loads:
                router.add(info, update.status)
                self._update_pool_tokens()
            router.update(actor, update.status, update.prefix_hashes)
            for message in update.messages:
                self.dispatcher.receive(actor, message)
            if (update.status.role, update.status.state) == ("decode", "serving"):
                self.dispatcher.retry_unplaced()
            self.dispatcher.place_queued()

    def _on_lost(self, actor: str) -> None:
        if actor in self.router.loads:
            self.dispatcher.actor_lost(actor)
        del self._connections[actor]
