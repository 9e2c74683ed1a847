"""Applies the policy to the workers, and tells each ingress who is there. No token passes it."""

import asyncio
import logging
import time
import uuid
from collections import defaultdict, deque

from tandem.cluster.common import ray_compat
from tandem.cluster.common.clients import WorkerClass
from tandem.cluster.common.messages import (
    TICK_SECONDS,
    ClusterState,
    Decision,
    IngressStatus,
    QueueStats,
    SleepOutcome,
    StartActor,
    StartReport,
    StopActor,
)
from tandem.cluster.common.metric_counts import Counts, CountsBySource, copy_counts, merge_counts
from tandem.cluster.controller.policy.bounds import ScalingBounds
from tandem.cluster.controller.policy.decide import PolicyState, decide
from tandem.cluster.controller.policy.reconciler import reconcile
from tandem.cluster.controller.resources import RankResources
from tandem.cluster.controller.sleep import SleepManager
from tandem.cluster.controller.worker_manager import WorkerManager
from tandem.core.config import ServeConfig
from tandem.core.messages import Drain
from tandem.engine.engine_spec import EngineSpec

logger = logging.getLogger("ray.serve.tandem")  # Serve writes it to the replica's log
logger.setLevel(logging.INFO)

_DECISIONS_SHOWN = 30


class Controller:
    """A Serve deployment with the methods of ControllerApi."""

    def __init__(
        self,
        worker_class: WorkerClass,
        config: ServeConfig,
        spec: EngineSpec,
        resources: RankResources,
    ) -> None:
        self._application = ray_compat.current_application_name()
        self._workers = WorkerManager(worker_class, config, spec, resources)
        self._sleep_manager = SleepManager(
            self._workers, spec, resources.prefix, config.api_server_count
        )

        self._bounds = ScalingBounds.of(config)
        self._policy_state: PolicyState | None = None
        self._queued = QueueStats()  # of the replicas that have called since the last tick
        self._decisions: deque[tuple[float, Decision]] = deque(maxlen=_DECISIONS_SHOWN)

        self._counts: Counts = defaultdict(float)
        own_name = f"controller-{uuid.uuid4().hex[:8]}"
        self._counts_by_source: CountsBySource = {own_name: self._counts}

        self._next_state: asyncio.Future[ClusterState] = asyncio.get_running_loop().create_future()
        self._loop_task = asyncio.create_task(self._run())

    async def exchange(
        self, counts: CountsBySource, queued: QueueStats, ingress: IngressStatus
    ) -> ClusterState:
        merge_counts(self._counts_by_source, counts)
        self._queued += queued
        self._sleep_manager.ingresses.update(ingress)
        return await asyncio.shield(self._next_state)

    async def start_report(self) -> StartReport:
        """As of the next tick."""
        state = await asyncio.shield(self._next_state)
        backends = sorted({actor.info.backend for actor in state.actors})
        return StartReport(state.is_complete, state.start_error, self._workers.progress(), backends)

    async def sleep(self, seconds: float) -> SleepOutcome:
        return await self._sleep_manager.sleep(seconds)

    async def wake_up(self, name: str | None, seconds: float) -> SleepOutcome:
        return await self._sleep_manager.wake_up(name, seconds)

    async def check_health(self) -> None:
        """Serve replaces a controller whose loop has failed."""
        if self._loop_task.done():
            self._loop_task.result()

    async def __del__(self) -> None:
        """Serve calls this when it deletes the application, and when it replaces this replica."""
        self._loop_task.cancel()
        if await asyncio.to_thread(ray_compat.is_application_deleted, self._application):
            self._workers.stop_all()
            self._sleep_manager.delete_saved_state()

    async def _run(self) -> None:
        await self._sleep_manager.resume()
        while True:
            for decision in await self._drains_for_leaving_nodes():
                self._apply(decision)
            queued, self._queued = self._queued, QueueStats()
            for decision in self._decide(queued):
                self._apply(decision)
            self._sleep_manager.save_digest()
            self._publish(queued)
            await asyncio.sleep(TICK_SECONDS)

    async def _drains_for_leaving_nodes(self) -> list[Decision]:
        nodes = await asyncio.to_thread(ray_compat.draining_node_ids)
        return [
            Decision(actor.id, "its node is shutting down", Drain())
            for actor in self._workers.actors.values()
            if actor.info.node_id in nodes and actor.next_role
        ]

    def _decide(self, queued: QueueStats) -> list[Decision]:
        actors, starting = list(self._workers.actors.values()), dict(self._workers.starting)
        sleep_state = self._sleep_manager.state
        if sleep_state.has_actors:
            self._policy_state, decisions = decide(
                self._bounds, self._policy_state, actors, starting, queued, time.monotonic()
            )
            return decisions
        self._policy_state = None
        if sleep_state.name == "waking_up":
            return list(reconcile(self._bounds.launch, actors, starting, may_switch=False))
        return []

    def _apply(self, decision: Decision) -> None:
        logger.info("%s", decision)
        self._decisions.append((time.time(), decision))
        self._counts["controller_decisions", decision.kind] += 1
        match decision.action:
            case StartActor(role):
                self._workers.start(role)
            case StopActor():
                self._workers.stop(decision.actor)
            case message:
                self._workers.send(decision.actor, message)

    def _publish(self, queued: QueueStats) -> None:
        """No replica learns of a wake-up's actors before all of them have loaded."""
        workers, sleep_state = self._workers, self._sleep_manager.state
        self._counts["actors_lost", ""] = workers.losses
        awaited, self._next_state = self._next_state, asyncio.get_running_loop().create_future()
        awaited.set_result(
            ClusterState(
                actors=list(workers.actors.values()) if sleep_state.has_actors else [],
                is_complete=not (sleep_state.has_actors and workers.starting),
                start_error=workers.start_error() if sleep_state.has_actors else None,
                counts_by_source=copy_counts(self._counts_by_source),
                queued=queued,
                decisions=tuple(self._decisions),
                starting=tuple(workers.starting.values()),
                sleep_state=sleep_state,
            )
        )
