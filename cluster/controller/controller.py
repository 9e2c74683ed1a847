"""Applies the policy to the fleet, and tells each ingress who is there. No token passes it."""

import asyncio
import logging
import time
import uuid
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import cast

import ray
from ray import serve

from tandem.cluster.common.messages import Phase, Presence
from tandem.cluster.controller.policy.bounds import Bounds, Decision, Held, Seen
from tandem.cluster.controller.policy.decide import TICK_SECONDS, Memory, decide
from tandem.cluster.controller.policy.reconciler import staff
from tandem.cluster.controller.sleep import Outcome, Sleeper
from tandem.cluster.controller.worker_manager import Fleet, Share
from tandem.cluster.ingress.request_stats import Ledger, absorb, snapshot
from tandem.core.config import ServeConfig
from tandem.core.messages import Drain, RoleName
from tandem.core.progress import Progress
from tandem.engine.setup import Blueprint

logger = logging.getLogger("ray.serve.tandem")  # Serve writes it to the replica's log
logger.setLevel(logging.INFO)

_DECISIONS_SHOWN = 30


@dataclass(frozen=True)
class Board:
    actors: list[Seen]
    is_complete: bool  # no actor is starting
    fault: str | None
    ledger: Ledger
    held: Held
    decisions: tuple[tuple[float, Decision], ...] = ()  # the latest, each with its Unix time
    starting: tuple[RoleName, ...] = ()
    phase: Phase | None = None


@dataclass(frozen=True)
class StartReport:
    is_complete: bool  # every actor has loaded the model
    fault: str | None
    progress: Progress
    backends: list[str]  # of the actors, each once


class Controller:
    def __init__(self, config: ServeConfig, blueprint: Blueprint, share: Share) -> None:
        self._bounds = Bounds.of(config)
        self._fleet = Fleet(config, blueprint, share)
        self._sleeper = Sleeper(self._fleet, blueprint, share.prefix, config.api_server_count)
        self._memory: Memory | None = None
        self._counts: defaultdict[tuple[str, str | int], float] = defaultdict(float)
        self._ledger: Ledger = {f"controller-{uuid.uuid4().hex[:8]}": self._counts}
        self._held = Held()  # of the replicas that have called since the last tick
        self._decisions: deque[tuple[float, Decision]] = deque(maxlen=_DECISIONS_SHOWN)
        self._application = serve.get_replica_context().app_name
        self._board: asyncio.Future[Board] = asyncio.get_running_loop().create_future()
        self._ticking = asyncio.create_task(self._tick())

    async def exchange(self, ledger: Ledger, held: Held, presence: Presence | None = None) -> Board:
        """Waits for the next tick, so that every ingress replica gets the same answer."""
        absorb(self._ledger, ledger)
        self._held += held
        if presence:
            self._sleeper.roll.note(presence)
        return await asyncio.shield(self._board)

    async def start_report(self) -> StartReport:
        """As of the next tick."""
        board = await self.exchange({}, Held())
        backends = sorted({actor.info.backend for actor in board.actors})
        return StartReport(board.is_complete, board.fault, self._fleet.progress(), backends)

    async def sleep(self, seconds: float) -> Outcome:
        return await self._sleeper.sleep(seconds)

    async def wake_up(self, name: str | None, seconds: float) -> Outcome:
        return await self._sleeper.wake_up(name, seconds)

    async def check_health(self) -> None:
        """Serve replaces a controller whose loop has failed."""
        if self._ticking.done():
            self._ticking.result()

    async def _tick(self) -> None:
        await self._sleeper.resume()
        while True:
            for decision in await self._evacuations():
                self._apply(decision)
            held, self._held = self._held, Held()
            for decision in self._decide(held):
                self._apply(decision)
            self._sleeper.save_digest()
            self._publish(held)
            await asyncio.sleep(TICK_SECONDS)

    def _decide(self, held: Held) -> list[Decision]:
        actors, starting = list(self._fleet.actors.values()), dict(self._fleet.starting)
        bounds, phase, now = self._bounds, self._sleeper.phase, time.monotonic()
        if phase.has_actors:
            self._memory, decisions = decide(bounds, self._memory, actors, starting, held, now)
            return decisions
        self._memory = None
        if phase.name == "waking_up":
            return list(staff(bounds.launch, actors, starting, may_switch=False))
        return []

    def _publish(self, held: Held) -> None:
        """No replica learns of a wake-up's actors before all of them have loaded."""
        fleet, phase = self._fleet, self._sleeper.phase
        self._counts["actors_lost", ""] = fleet.losses
        board, self._board = self._board, asyncio.get_running_loop().create_future()
        board.set_result(
            Board(
                actors=list(fleet.actors.values()) if phase.has_actors else [],
                is_complete=not (phase.has_actors and fleet.starting),
                fault=fleet.fault() if phase.has_actors else None,
                ledger=snapshot(self._ledger),
                held=held,
                decisions=tuple(self._decisions),
                starting=tuple(fleet.starting.values()),
                phase=phase,
            )
        )

    async def _evacuations(self) -> list[Decision]:
        """Ray announces a node's shutdown, be it the autoscaler's, a cloud's or an operator's."""
        nodes = await asyncio.to_thread(ray._private.state.state.get_draining_nodes)
        return [
            Decision("drain", actor.id, "its node is shutting down", Drain())
            for actor in self._fleet.actors.values()
            if actor.info.node_id in nodes and actor.counts_as
        ]

    def _apply(self, decision: Decision) -> None:
        logger.info("%s", decision)
        self._decisions.append((time.time(), decision))
        self._counts["controller_decisions", decision.kind] += 1
        if decision.kind == "start":
            self._fleet.start(cast(RoleName, decision.message))
        elif decision.kind == "stop":
            self._fleet.stop(decision.actor)
        else:
            self._fleet.send(decision.actor, decision.message)

    async def __del__(self) -> None:
        """Serve calls this when it deletes the application, and when it replaces this replica."""
        self._ticking.cancel()
        ours = (await asyncio.to_thread(serve.status)).applications.get(self._application)
        if ours is None or ours.status == "DELETING":
            self._fleet.stop_all()
            self._sleeper.forget()
