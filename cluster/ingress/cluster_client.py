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
from typing import Any

from tandem.cluster.common.connection import SILENCE_SECONDS, Connection, await_reply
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
from tandem.core.messages import ActorInfo, Drain, ResetCache

logger = logging.getLogger(__name__)

_STALE_SECONDS = 4 * TICK_SECONDS

Exchange = Callable[[CountsBySource, QueueStats, IngressStatus], Awaitable[ClusterState]]


class ClusterClient:
    def __init__(self, config: ServeConfig, step_tokens: int, exchange: Exchange) -> None:
        self._id = f"ingress-{uuid.uuid4().hex[:8]}"
        stats, limit = RequestStats(), config.max_num_queued_reqs
        self.router = Router(
            random.Random(), step_tokens, config.min_remote_prefill, config.api_server_count
        )
        self.dispatcher = Dispatcher(
            self._id, self.router, self._send, stats, limit, time.monotonic
        )
        self.sleep_state: SleepState | None = None
        self._counts_by_source: CountsBySource = {self._id: stats.counts}
        self._is_alone = config.api_server_count == 1
        self._cluster_state = ClusterState([], False, None, {}, QueueStats())
        self._answered: float | None = None  # when the board came
        self._pool_tokens: int | None = None
        self._connections: dict[str, Connection] = {}
        self._link_numbers = itertools.count()
        self._tasks = asyncio.gather(self._follow(exchange), self._each_second())

    @property
    def decisions(self) -> tuple[tuple[float, Decision], ...]:
        return self._cluster_state.decisions

    def pool_tokens(self) -> int:
        """The longest request that any actor could hold."""
        if self._pool_tokens is None:
            raise Unavailable("no decode actor has loaded the model yet")
        return self._pool_tokens

    def require_awake(self) -> None:
        if self.sleep_state and self.sleep_state.name != "awake":
            raise Asleep(
                f"the server is {self.sleep_state.name.replace('_', ' ')}; try again later"
            )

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
        if self._answered is None:
            raise Unavailable("this ingress replica has not got the cluster's counts yet")
        cluster_state, silence = self._cluster_state, time.monotonic() - self._answered
        live = [ActorSnapshot(load.info, load.status) for load in self.router.loads.values()]
        queued, rest = (
            self.dispatcher.queue.queued,
            (cluster_state.starting, silence, self.sleep_state),
        )
        if self._is_alone:
            return MetricsSnapshot(copy_counts(self._counts_by_source), live, live, queued, *rest)
        if silence < _STALE_SECONDS:
            queued = cluster_state.queued
        return MetricsSnapshot(
            cluster_state.counts_by_source, cluster_state.actors, live, queued, *rest
        )

    def _send(self, actor: str, message: object) -> None:
        self._connections[actor].send(message)

    async def _follow(self, exchange: Exchange) -> None:
        while True:
            is_connected = all(
                actor.id in self.router.loads for actor in self._cluster_state.actors
            )
            ingress_status = IngressStatus(
                self._id, self.sleep_state, self.dispatcher.unfinished, is_connected
            )
            queued = self.dispatcher.queue.queued
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    cluster_state = await exchange(
                        copy_counts(self._counts_by_source), queued, ingress_status
                    )
            except Exception as error:  # serving goes on without the controller
                logger.warning("the controller did not answer: %r", error)
                await asyncio.sleep(TICK_SECONDS)
            else:
                merge_counts(self._counts_by_source, cluster_state.counts_by_source)
                merge_counts(
                    cluster_state.counts_by_source, self._cluster_state.counts_by_source
                )  # a new controller starts from nothing
                self._cluster_state, self._answered = cluster_state, time.monotonic()
                if cluster_state.sleep_state:
                    self._enter(cluster_state.sleep_state)
                self._link_all()

    def _enter(self, sleep_state: SleepState) -> None:
        """A replica that was frozen may have missed a whole sleep, which only the version shows.
        Its requests end too, before it links to an actor with other weights."""
        before, self.sleep_state = self.sleep_state, sleep_state
        if not sleep_state.has_actors or (before and before.version != sleep_state.version):
            self.dispatcher.close(Asleep("the server was put to sleep before the request finished"))
            while self._connections:
                self._connections.popitem()[1].close()
            for actor in list(self.router.loads):
                self.router.remove(actor)
            self._pool_tokens = self._pool_tokens or sleep_state.pool_tokens
        if sleep_state.has_actors:
            self.dispatcher.reopen()

    async def _each_second(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._link_all()
            self.router.second_passed()
            self.dispatcher.retry_unplaced(self._cluster_state.fault)
            self.dispatcher.release()

    def _link_all(self) -> None:
        for seen in self._cluster_state.actors:
            if seen.id not in self._connections:
                listen = partial(self._collect, seen.info, next(self._link_numbers))
                self._connections[seen.id] = Connection(seen.id, None, self._lost, listen)
        self._note_pools()

    def _note_pools(self) -> None:
        loads = self.router.loads.values()
        has_all = self._cluster_state.is_complete and len(loads) == len(self._connections)
        # A replica that starts while others serve does not wait for actors that may never come.
        has_served = any(
            ("prompt_tokens", "") in counts for counts in self._counts_by_source.values()
        )
        if loads and (self._pool_tokens or has_all or has_served):
            self._pool_tokens = min(load.info.endpoint.pool_tokens for load in loads)

    async def _collect(self, info: ActorInfo, link: int, handle: Any) -> None:
        actor, router = info.endpoint.id, self.router
        while True:
            messages, status, prefix_hashes = await await_reply(
                handle.collect.remote(self._id, link)
            )
            if actor not in router.loads:
                router.add(info, status)
                self._note_pools()
            router.update(actor, status, prefix_hashes)
            for message in messages:
                self.dispatcher.receive(actor, message)
            if (status.role, status.state) == ("decode", "serving"):
                self.dispatcher.retry_unplaced()
            self.dispatcher.release()

    def _lost(self, actor: str) -> None:
        if actor in self.router.loads:
            self.dispatcher.lost(actor)
        del self._connections[actor]
