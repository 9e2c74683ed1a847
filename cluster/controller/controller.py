"""Applies the policy to the workers, and tells each ingress who is there. No token passes it."""

import asyncio
import logging
import os
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Coroutine
from typing import Any, NoReturn, TypeVar

import ray

from tandem.cluster.common import ray_compat
from tandem.cluster.common.background_tasks import BackgroundTasks
from tandem.cluster.common.clients import ActorClient, ControllerApi, start_actor
from tandem.cluster.common.errors import Conflict
from tandem.cluster.common.events import ClusterEvent, EventLog
from tandem.cluster.common.messages import (
    TICK_SECONDS,
    ActorSnapshot,
    ClusterState,
    Decision,
    IngressStatus,
    QueueStats,
    Refusal,
    SleepOutcome,
    StartActor,
    StartReport,
    StopActor,
)
from tandem.cluster.common.metric_counts import Counts, CountsBySource, copy_counts, merge_counts
from tandem.cluster.common.names import CONTROLLER_NAMESPACE
from tandem.cluster.controller.adapter_registry import AdapterRegistry
from tandem.cluster.controller.expert_totals import ExpertTotals
from tandem.cluster.controller.ingress_tracker import IngressTracker
from tandem.cluster.controller.launch import Launch
from tandem.cluster.controller.lifecycle import Lifecycle
from tandem.cluster.controller.orders import Orders
from tandem.cluster.controller.policy.bounds import ScalingBounds
from tandem.cluster.controller.policy.decide import PolicyState, decide
from tandem.cluster.controller.policy.prefix_keeper import keep_prefixes
from tandem.cluster.controller.policy.reconciler import reconcile
from tandem.cluster.controller.policy.rolling_update import split_roles
from tandem.cluster.controller.sleep import SleepManager
from tandem.cluster.controller.worker_manager import WorkerManager
from tandem.core.config import RoleName
from tandem.core.messages import Drain
from tandem.models.expert_placement import ExpertTokens

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_LOG_FILE = "tandem-controller.log"
_DECISIONS_SHOWN = 30


def find_controller(launch: Launch) -> ActorClient[ControllerApi]:
    """Starts one if the launch has none. It is no Serve deployment, since Serve would replace that
    at once in an update, while the old launch still needs it."""
    options = {
        "name": launch.id,
        "namespace": CONTROLLER_NAMESPACE,
        "get_if_exists": True,
        "lifetime": "detached",
        "num_cpus": 0,
        "resources": {ray_compat.HEAD_NODE_RESOURCE: 0.001},
    }
    return start_actor(Controller, options, launch)


class Controller:
    """A Ray actor with the methods of ControllerApi. After a bug it exits, and is replaced."""

    def __init__(self, launch: Launch) -> None:
        _configure_log(launch.id)
        self._is_private = launch.is_private
        self._resources, self._max_ranks = launch.resources, launch.config.max_ranks
        self._ranks = launch.config.ranks
        self._events = EventLog()
        tasks, on_event = BackgroundTasks(on_failure=lambda: os._exit(1)), self._on_event
        self._ingresses = ingresses = IngressTracker(launch.config.api_server_count)
        self._workers = workers = WorkerManager(launch, tasks, on_event)
        self._experts = experts = ExpertTotals(launch, workers, tasks)
        self._expert_tokens = workers.expert_tokens  # as last published
        self._orders = orders = Orders(ingresses, tasks, self._publish)
        self._sleep_manager = SleepManager(launch, workers, experts, orders, on_event)
        self._adapters = AdapterRegistry(launch, workers, orders, tasks, on_event)
        workers.prepare_actor = self._adapters.prepare_actor
        self._lifecycle = Lifecycle(launch, workers, ingresses, tasks, on_event)

        self._bounds = ScalingBounds.of(launch.config)
        self._policy_state: PolicyState | None = None
        self._warning: str | None = None
        self._queued_by_ingress: dict[str, QueueStats] = {}  # as reported since the last tick
        self._queued = QueueStats()  # their sum at that tick
        self._decisions: deque[tuple[float, Decision]] = deque(maxlen=_DECISIONS_SHOWN)

        self._counts: Counts = defaultdict(float)
        own_name = f"controller-{uuid.uuid4().hex[:8]}"
        self._counts_by_source: CountsBySource = {own_name: self._counts}

        self._next_state: asyncio.Future[ClusterState] = asyncio.get_running_loop().create_future()
        tasks.start(self._run())

    async def exchange(
        self, counts: CountsBySource, queued: QueueStats, ingress: IngressStatus
    ) -> ClusterState:
        merge_counts(self._counts_by_source, counts)
        self._queued_by_ingress[ingress.id] = queued
        self._events.merge(ingress.events)
        self._ingresses.update(ingress)
        return await asyncio.shield(self._next_state)

    async def start_report(self) -> StartReport:
        """As of the next tick."""
        state = await asyncio.shield(self._next_state)
        backends = sorted({actor.info.backend for actor in state.actors})
        ready = sum(not group.info.group for group in state.actors)
        has_all = ready >= self._count_wanted() and self._lifecycle.has_all_traffic
        progress, shortage = (
            self._workers.progress(),
            min(self._workers.shortages.values(), default=None),
        )
        is_complete = state.is_complete and has_all
        return StartReport(
            is_complete, state.start_error, progress, backends, self._warning, shortage
        )

    async def expert_tokens(self) -> ExpertTokens:
        return self._expert_tokens

    async def sleep(self, seconds: float, keeps_actors: bool) -> SleepOutcome:
        return await self._order(self._sleep_manager.sleep(seconds, keeps_actors))

    async def wake_up(self, name: str | None, seconds: float) -> SleepOutcome:
        return await self._order(self._sleep_manager.wake_up(name, seconds))

    async def update_weights(self, name: str, seconds: float, load_seconds: float) -> SleepOutcome:
        return await self._order(self._sleep_manager.update_weights(name, seconds, load_seconds))

    async def load_adapter(self, name: str, path: str, replaces: bool) -> Refusal | None:
        return await self._order(self._adapters.load(name, path, replaces))

    async def unload_adapter(self, name: str) -> Refusal | None:
        return await self._order(self._adapters.unload(name))

    async def shut_down(self, seconds: float | None) -> None:
        self._lifecycle.begin_shutdown(seconds)
        await self._lifecycle.wait_until_stopped()

    async def _order(self, order: Coroutine[Any, Any, Result]) -> Result | Refusal:
        if self._lifecycle.record.phase == "serving" and self._lifecycle.actor_limit is None:
            return await self._orders.run(order)
        order.close()
        return Conflict("the server is being updated or is shutting down; call again afterwards")

    async def _run(self) -> NoReturn:
        async with self._orders.lock:
            await self._sleep_manager.resume(self._lifecycle.record.roles)
        while True:
            for decision in await self._drains_for_leaving_nodes():
                self._apply(decision)
            self._lifecycle.update(self._count_wanted())
            self._queued = sum(self._queued_by_ingress.values(), QueueStats())
            self._queued_by_ingress.clear()
            for decision in sorted(self._decide(self._queued), key=self._start_order):
                self._apply(decision)
            self._lifecycle.record_actors()
            self._sleep_manager.save_digest()
            self._warn_once()
            self._adapters.remove_unused()
            self._publish()
            if self._lifecycle.has_ended:
                self._sleep_manager.delete_saved_state()
                self._experts.delete_saved()
                self._adapters.delete_saved()
                ray.kill(ray.get_runtime_context().current_actor)
            await asyncio.sleep(TICK_SECONDS)

    async def _drains_for_leaving_nodes(self) -> list[Decision]:
        nodes = await asyncio.to_thread(ray_compat.draining_node_ids)
        own_nodes = self._workers.nodes()
        return [
            Decision(name, "its node is shutting down", Drain())
            for name, actor in self._workers.actors.items()
            if own_nodes[name] & nodes and actor.next_role
        ]

    def _warn_once(self) -> None:
        for group in self._groups():
            if group.info.warning and not self._warning:
                self._warning = group.info.warning
                logger.warning("%s", self._warning)

    def _groups(self) -> list[ActorSnapshot]:
        return [group.snapshot for group in self._workers.groups]

    def _wanted(self) -> dict[RoleName, int]:
        return self._policy_state.wanted if self._policy_state else self._bounds.launch

    def _count_wanted(self) -> int:
        return sum(self._wanted().values()) if self._sleep_manager.state.has_actors else 0

    def _decide(self, queued: QueueStats) -> list[Decision]:
        groups, starting = self._groups(), dict(self._workers.starting)
        bounds, sleep_state = self._bounds, self._sleep_manager.state
        limit = self._lifecycle.actor_limit
        if limit == 0 or (limit and sleep_state.name == "asleep"):
            names = (*self._workers.actors, *starting)
            return [Decision(name, "this version is to have none", StopActor()) for name in names]
        if sleep_state.keeps_actors or sleep_state.name == "updating_weights":
            return []
        if not sleep_state.has_actors:
            self._policy_state = None
            is_waking = sleep_state.name == "waking_up"
            return list(reconcile(bounds.launch, groups, starting, False)) if is_waking else []
        if limit is not None:
            may_switch = bounds.rebalance and bounds.may_switch_roles
            return list(reconcile(split_roles(limit, self._wanted()), groups, starting, may_switch))
        self._policy_state, decisions = decide(
            bounds, self._policy_state, groups, starting, queued, time.monotonic()
        )
        return list(keep_prefixes(decisions, groups, len(starting), self._has_room_for))

    def _start_order(self, decision: Decision) -> int:
        """Larger actors start first, or smaller ones would take a part of every empty node."""
        action = decision.action
        return -self._ranks[action.role] if isinstance(action, StartActor) else -self._max_ranks

    def _has_room_for(self, actors: int) -> bool:
        has_room = self._resources.has_room_for(actors * self._max_ranks)
        return has_room and not self._workers.without_room

    def _apply(self, decision: Decision) -> None:
        workers, actor, reason = self._workers, decision.actor, decision.reason
        self._decisions.append((time.time(), decision))
        self._counts["controller_decisions", decision.kind] += 1
        match decision.action:
            case StartActor(role):
                self._on_event(ClusterEvent("start", reason, workers.start(role), role))
            case StopActor():
                self._on_event(ClusterEvent("stop", reason, actor, workers.role_of(actor)))
                if self._lifecycle.actor_limit is None:
                    workers.stop(actor)
                else:  # another launch may be waiting for the memory
                    workers.stop_and_track_exits([actor])
            case Drain() as message:
                self._on_event(ClusterEvent("drain", reason, actor, workers.role_of(actor)))
                workers.send(actor, message)
            case message:
                logger.info("%s", decision)
                workers.send(actor, message)

    def _on_event(self, event: ClusterEvent) -> None:
        logger.info("%s", event)
        self._events.add(event)

    def _publish(self) -> None:
        """No replica learns of a wake-up's actors before all of them have loaded."""
        workers, sleep_state, record = (
            self._workers,
            self._sleep_manager.state,
            self._lifecycle.record,
        )
        is_loading = sleep_state.has_actors and bool(workers.starting)
        self._counts["actors_lost", ""] = workers.losses
        self._expert_tokens = workers.expert_tokens
        awaited, self._next_state = self._next_state, asyncio.get_running_loop().create_future()
        awaited.set_result(
            ClusterState(
                actors=self._groups() if sleep_state.has_actors else [],
                is_complete=record.phase != "starting" and not (is_loading and self._is_private),
                start_error=self._lifecycle.start_error if sleep_state.has_actors else None,
                counts_by_source=copy_counts(self._counts_by_source),
                queued=self._queued,
                decisions=tuple(self._decisions),
                starting=dict(workers.starting),
                sleep_state=sleep_state,
                phase=record.phase,
                events=self._events.latest,
                expert_tokens=sum(int(each.sum()) for each in self._expert_tokens.values()),
                adapters=self._adapters.table,
            )
        )


def _configure_log(launch: str) -> None:
    """All controllers share one file, so it tells of an update from both sides."""
    handler = logging.FileHandler(os.path.join(ray_compat.log_folder(), _LOG_FILE))
    handler.setFormatter(logging.Formatter(f"%(asctime)s {launch} %(message)s"))
    root = logging.getLogger("tandem")
    root.addHandler(handler)
    root.setLevel(logging.INFO)
