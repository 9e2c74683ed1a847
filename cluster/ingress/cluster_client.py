"""An ingress replica's connections: to every worker, and to the controller for the list of them."""

import asyncio
import itertools
import random
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tandem.cluster.common.background_tasks import BackgroundTasks
from tandem.cluster.common.clients import WorkerApi
from tandem.cluster.common.connection import Connection, WorkerClient, await_reply
from tandem.cluster.common.errors import Asleep, ShuttingDown, Unavailable
from tandem.cluster.common.events import ClusterEvent, EventLog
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
from tandem.cluster.ingress.dispatcher import OUTDATED, Dispatcher
from tandem.cluster.ingress.request_gate import RequestGate
from tandem.cluster.ingress.request_stats import RequestStats
from tandem.cluster.ingress.router import Router
from tandem.cluster.ingress.served_models import ServedModels
from tandem.cluster.metrics.exposition import MetricsSnapshot
from tandem.core.config import RoleName, ServeConfig
from tandem.core.errors import TandemError
from tandem.core.messages import ActorInfo, Drain, IngressMessage, LossCause, ResetCache

_STALE_SECONDS = 4 * TICK_SECONDS
_CONNECT_SECONDS = 3
_CATCH_UP_SECONDS = 5  # for which a request waits at a replica that has not found the actors yet

Exchange = Callable[[CountsBySource, QueueStats, IngressStatus], Awaitable[ClusterState]]


class ClusterClient:
    def __init__(self, config: ServeConfig, step_tokens: int, exchange: Exchange) -> None:
        self._id = f"ingress-{uuid.uuid4().hex[:8]}"
        self._is_only_replica = config.api_server_count == 1
        self._stats = stats = RequestStats()
        self._counts_by_source: CountsBySource = {self._id: stats.counts}

        self.router = Router(
            random.Random(),
            step_tokens,
            config.min_remote_prefill,
            config.api_server_count,
            config.places_by_cost,
        )
        self.dispatcher = Dispatcher(
            self._id, self.router, self._send, stats, config.max_num_queued_reqs, time.monotonic
        )

        self._state = ClusterState([], False, None, {}, QueueStats())  # the controller's latest
        self._state_came_at: float | None = None
        self.sleep_state: SleepState | None = None
        self._pool_tokens: int | None = None
        self._has_pool_tokens = asyncio.Event()
        self._has_weights = asyncio.Event()  # no update holds new requests back
        self._has_weights.set()
        self._updating_at = 0.0  # when the controller last spoke of one
        self.models = ServedModels(config)
        self.gate = RequestGate()
        self.events = EventLog()

        self._connections: dict[str, Connection] = {}
        self._connection_numbers = itertools.count()
        self._tasks = BackgroundTasks()
        self._tasks.start(self._poll_controller(exchange))
        self._tasks.start(self._run_each_second())

    # For Serve.

    async def wait_until_started(self) -> None:
        """Raises if the launch has failed to start."""
        await self.gate.wait_while(None, "starting")
        if self.gate.phase == "stopped":
            await self._tasks.cancel()
            raise TandemError(self._state.start_error or "the server has been shut down")
        deadline = time.monotonic() + _CONNECT_SECONDS
        while not self._is_connected() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def require_no_failure(self) -> None:
        if failure := self._tasks.failure:
            raise Unavailable(f"this ingress replica has failed with {failure!r}; see its log")

    # For the HTTP routes.

    @property
    def decisions(self) -> tuple[tuple[float, Decision], ...]:
        return self._state.decisions

    @property
    def starting(self) -> dict[str, RoleName]:
        return self._state.starting

    @property
    def expert_tokens(self) -> int:
        return self._state.expert_tokens

    async def pool_tokens(self) -> int:
        """The longest request that any actor could hold. Each replica finds the actors by itself,
        so another may have told the client already that the server is healthy."""
        if not (self._pool_tokens or self._is_only_replica):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_pool_tokens.wait(), _CATCH_UP_SECONDS)
        return self._require_pool_tokens()

    def _require_pool_tokens(self) -> int:
        if self._pool_tokens is None:
            raise Unavailable("no decode actor has loaded the model yet")
        return self._pool_tokens

    def require_awake(self) -> None:
        if (state := self.sleep_state) and state.is_sleeping:
            raise Asleep(f"the server is {state.name.replace('_', ' ')}; try again later")

    async def weight_version(self) -> int:
        """For a request that starts now. It waits for the end of any update."""
        while not self._has_weights.is_set():
            await self._has_weights.wait()
        return self.dispatcher.weight_version

    def require_health(self) -> None:
        self.require_no_failure()
        if self.gate.phase in ("shutting_down", "stopped"):
            raise ShuttingDown("the server is shutting down")
        self.require_awake()
        self._require_pool_tokens()
        # In a pause requests wait, and a load balancer that took us out would make them fail.
        is_paused = self.gate.phase == "paused" or not self._has_weights.is_set()
        if not self.router.serving["decode"] and not is_paused:
            raise Unavailable("no decode actor is available")

    def drain(self, actor: str) -> None:
        """The id of any attention group means its whole actor."""
        load = self.router.loads[actor]
        reason = "an operator asked for it"
        self.events.add(ClusterEvent("drain", reason, load.info.actor_id, load.status.role))
        for group in (load, *load.siblings):
            self._send(group.id, Drain())
            self.router.update(group.id, replace(group.status, state="draining"))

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
        queued = self.dispatcher.queue.queued
        starting = tuple(state.starting.values())
        rest = (starting, silence, self.sleep_state, self._stats.limits, state.adapters.names)
        if self._is_only_replica:
            return MetricsSnapshot(copy_counts(self._counts_by_source), live, live, queued, *rest)
        if silence < _STALE_SECONDS:
            queued = state.queued
        return MetricsSnapshot(state.counts_by_source, state.actors, live, queued, *rest)

    # The controller.

    async def _poll_controller(self, exchange: Exchange) -> None:
        while True:
            status = IngressStatus(
                self._id,
                self.sleep_state,
                self.dispatcher.unfinished + self.gate.unanswered,
                self._is_connected(),
                self.gate.phase,
                self.gate.responses,
                self.events.latest,
                self.dispatcher.generating,
                self.models.table.version,
                self.models.oldest_version,
            )
            counts, queued = copy_counts(self._counts_by_source), self.dispatcher.queue.queued
            try:
                state = await exchange(counts, queued, status)
            except Unavailable:  # serving goes on without the controller
                await asyncio.sleep(TICK_SECONDS)
            else:
                self._on_cluster_state(state)

    def _is_connected(self) -> bool:
        return all(actor.id in self.router.loads for actor in self._state.actors)

    def _on_cluster_state(self, state: ClusterState) -> None:
        merge_counts(self._counts_by_source, state.counts_by_source)
        # A new controller starts from nothing.
        merge_counts(state.counts_by_source, self._state.counts_by_source)
        self._state, self._state_came_at = state, time.monotonic()
        self.models.table = state.adapters
        if state.sleep_state:
            self._on_sleep_state(state.sleep_state)
        if state.phase == "stopped":
            self.dispatcher.close(ShuttingDown("the server shut down before the request finished"))
        self.gate.set_phase(state.phase)
        self.events.merge(state.events)
        self._connect_all()
        if state.sleep_state and state.sleep_state.is_updating:
            self._has_weights.clear()
            self._updating_at = time.monotonic()
        self._release_held()

    def _release_held(self) -> None:
        """After an update it first connects to the actors, or all would go to the first."""
        is_over = not (self.sleep_state and self.sleep_state.is_updating)
        is_late = time.monotonic() - self._updating_at > _CONNECT_SECONDS
        if self.gate.phase == "stopped" or (is_over and (is_late or self._is_connected())):
            self._has_weights.set()

    def _on_sleep_state(self, state: SleepState) -> None:
        """A replica that was frozen may have missed a whole sleep, which only the version shows.
        Its requests end too, before it connects to an actor with other weights."""
        before, self.sleep_state = self.sleep_state, state
        if not state.has_actors or (before and before.version != state.version):
            asleep = Asleep("the server was put to sleep before the request finished")
            self.dispatcher.close(Unavailable(OUTDATED) if state.is_updating else asleep)
            while self._connections:
                self._connections.popitem()[1].close()
            for actor in list(self.router.loads):
                self.router.remove(actor)
            self._pool_tokens = self._pool_tokens or state.pool_tokens
        if state.has_actors:
            self.dispatcher.reopen(state.version)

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
                self._connections[actor.id] = Connection(
                    self._tasks, actor.id, None, self._on_lost, listen
                )
        self._update_pool_tokens()

    def _update_pool_tokens(self) -> None:
        loads = self.router.loads.values()
        has_all = self._state.is_complete and len(loads) == len(self._connections)
        # A replica that starts while others serve does not wait for actors that may never come.
        has_served = any(("prompt_tokens", "") in each for each in self._counts_by_source.values())
        if loads and (self._pool_tokens or has_all or has_served):
            self._pool_tokens = min(load.info.endpoint.longest_request for load in loads)
        if self._pool_tokens:
            self._has_pool_tokens.set()

    async def _collect(self, info: ActorInfo, connection: int, worker: WorkerClient) -> None:
        actor, router = info.endpoint.id, self.router
        while True:
            update = await await_reply(worker.call(WorkerApi.collect, self._id, connection))
            if actor not in self._connections:  # it has just been lost with a sibling
                return
            if actor not in router.loads:
                router.add(info, update.status)
                self._update_pool_tokens()
                self._release_held()
                if update.status.role == "decode":
                    self._stats.adopt_limits(update.status.report.step_budget)
            if update.is_first:
                router.forget_prefixes(actor)
            router.update(actor, update.status, update.prefix_changes)
            for message in update.messages:
                self.dispatcher.receive(actor, message)
            if (update.status.role, update.status.state) == ("decode", "serving"):
                self.dispatcher.retry_unplaced()
            self.dispatcher.place_queued()

    def _on_lost(self, actor: str, cause: LossCause) -> None:
        load = self.router.loads.get(actor)
        for sibling in load.siblings if load else ():
            self._connections.pop(sibling.id).close()
        if load and (count := self.dispatcher.actor_lost(actor, cause)):
            message = f"{count:,} of its requests went on elsewhere"
            self.events.add(ClusterEvent("replay", message, load.info.actor_id, load.status.role))
        del self._connections[actor]
