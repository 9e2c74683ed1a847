"""Applies the policy to the fleet, and tells each ingress who is there. No token passes it."""

import asyncio
import logging
import time
import uuid
from collections import defaultdict, deque
from typing import cast

import ray
from ray import serve

from tandem.cluster.common.messages import (
    TICK_SECONDS,
    ClusterState,
    Decision,
    IngressStatus,
    QueueStats,
    StartReport,
)
from tandem.cluster.common.metric_counts import CountsBySource, copy_counts, merge_counts
from tandem.cluster.controller.policy.bounds import ScalingBounds
from tandem.cluster.controller.policy.decide import PolicyState, decide
from tandem.cluster.controller.policy.reconciler import reconcile
from tandem.cluster.controller.resources import RankResources
from tandem.cluster.controller.sleep import SleepManager, SleepOutcome
from tandem.cluster.controller.worker_manager import WorkerManager
from tandem.core.config import ServeConfig
from tandem.core.messages import Drain, RoleName
from tandem.engine.spec import EngineSpec

logger = logging.getLogger("ray.serve.tandem")  # Serve writes it to the replica's log
logger.setLevel(logging.INFO)

_DECISIONS_SHOWN = 30


class Controller:
    def __init__(self, config: ServeConfig, spec: EngineSpec, share: RankResources) -> None:
        self._bounds = ScalingBounds.of(config)
        self._workers = WorkerManager(config, spec, share)
        self._sleep_manager = SleepManager(
            self._workers, spec, share.prefix, config.api_server_count
        )
        self._memory: PolicyState | None = None
        self._counts: defaultdict[tuple[str, str | int], float] = defaultdict(float)
        self._counts_by_source: CountsBySource = {
            f"controller-{uuid.uuid4().hex[:8]}": self._counts
        }
        self._queued = QueueStats()  # of the replicas that have called since the last tick
        self._decisions: deque[tuple[float, Decision]] = deque(maxlen=_DECISIONS_SHOWN)
        self._application = serve.get_replica_context().app_name
        self._cluster_state: asyncio.Future[ClusterState] = (
            asyncio.get_running_loop().create_future()
        )
        self._ticking = asyncio.create_task(self._tick())

    async def exchange(
        self,
        counts_by_source: CountsBySource,
        queued: QueueStats,
        ingress_status: IngressStatus | None = None,
    ) -> ClusterState:
        """Waits for the next tick, so that every ingress replica gets the same answer."""
        merge_counts(self._counts_by_source, counts_by_source)
        self._queued += queued
        if ingress_status:
            self._sleep_manager.roll.note(ingress_status)
        return await asyncio.shield(self._cluster_state)

    async def start_report(self) -> StartReport:
        """As of the next tick."""
        cluster_state = await self.exchange({}, QueueStats())
        backends = sorted({actor.info.backend for actor in cluster_state.actors})
        return StartReport(
            cluster_state.is_complete, cluster_state.fault, self._workers.progress(), backends
        )

    async def sleep(self, seconds: float) -> SleepOutcome:
        return await self._sleep_manager.sleep(seconds)

    async def wake_up(self, name: str | None, seconds: float) -> SleepOutcome:
        return await self._sleep_manager.wake_up(name, seconds)

    async def check_health(self) -> None:
        """Serve replaces a controller whose loop has failed."""
        if self._ticking.done():
            self._ticking.result()

    async def _tick(self) -> None:
        await self._sleep_manager.resume()
        while True:
            for decision in await self._evacuations():
                self._apply(decision)
            queued, self._queued = self._queued, QueueStats()
            for decision in self._decide(queued):
                self._apply(decision)
            self._sleep_manager.save_digest()
            self._publish(queued)
            await asyncio.sleep(TICK_SECONDS)

    def _decide(self, queued: QueueStats) -> list[Decision]:
        actors, starting = list(self._workers.actors.values()), dict(self._workers.starting)
        bounds, sleep_state, now = self._bounds, self._sleep_manager.sleep_state, time.monotonic()
        if sleep_state.has_actors:
            self._memory, decisions = decide(bounds, self._memory, actors, starting, queued, now)
            return decisions
        self._memory = None
        if sleep_state.name == "waking_up":
            return list(reconcile(bounds.launch, actors, starting, may_switch=False))
        return []

    def _publish(self, queued: QueueStats) -> None:
        """No replica learns of a wake-up's actors before all of them have loaded."""
        workers, sleep_state = self._workers, self._sleep_manager.sleep_state
        self._counts["actors_lost", ""] = workers.losses
        cluster_state, self._cluster_state = (
            self._cluster_state,
            asyncio.get_running_loop().create_future(),
        )
        cluster_state.set_result(
            ClusterState(
                actors=list(workers.actors.values()) if sleep_state.has_actors else [],
                is_complete=not (sleep_state.has_actors and workers.starting),
                fault=workers.fault() if sleep_state.has_actors else None,
                counts_by_source=copy_counts(self._counts_by_source),
                queued=queued,
                decisions=tuple(self._decisions),
                starting=tuple(workers.starting.values()),
                sleep_state=sleep_state,
            )
        )

    async def _evacuations(self) -> list[Decision]:
        """Ray announces a node's shutdown, be it the autoscaler's, a cloud's or an operator's."""
        nodes = await asyncio.to_thread(ray._private.state.state.get_draining_nodes)
        return [
            Decision("drain", actor.id, "its node is shutting down", Drain())
            for actor in self._workers.actors.values()
            if actor.info.node_id in nodes and actor.next_role
        ]

    def _apply(self, decision: Decision) -> None:
        logger.info("%s", decision)
        self._decisions.append((time.time(), decision))
        self._counts["controller_decisions", decision.kind] += 1
        if decision.kind == "start":
            self._workers.start(cast(RoleName, decision.action))
        elif decision.kind == "stop":
            self._workers.stop(decision.actor)
        else:
            self._workers.send(decision.actor, decision.action)

    async def __del__(self) -> None:
        """Serve calls this when it deletes the application, and when it replaces this replica."""
        self._ticking.cancel()
        ours = (await asyncio.to_thread(serve.status)).applications.get(self._application)
        if ours is None or ours.status == "DELETING":
            self._workers.stop_all()
            self._sleep_manager.forget()
