"""Simulated actors under the real policy."""

from collections.abc import Iterable, Iterator

from tandem.cluster.common.messages import ROLES, TICK_SECONDS, ActorSnapshot, Decision, QueueStats
from tandem.cluster.controller.policy.bounds import ScalingBounds
from tandem.cluster.controller.policy.decide import PolicyState, decide
from tandem.commands.plan.simulator.actors import Actor, Ingress
from tandem.commands.plan.simulator.batch import SimulatedRequest
from tandem.commands.plan.simulator.engine import EngineSettings
from tandem.commands.plan.simulator.event_queue import EventQueue
from tandem.commands.plan.simulator.workload import Arrival
from tandem.core.config import ServeConfig
from tandem.core.messages import MigrateRequests, SetHeadroom, SwitchRole

_STALE_SECONDS = TICK_SECONDS / 2  # the mean age of what the controller has polled


class Cluster:
    def __init__(self, settings: EngineSettings, config: ServeConfig) -> None:
        self.events = EventQueue()
        self.ingress = Ingress(config, settings.budget.max_tokens, self.events)
        self.switches = 0
        self.prefill_seconds = 0.0  # that actors have spent in that role
        self._bounds = ScalingBounds.of(config)
        self._policy_state: PolicyState | None = None
        self._snapshots: list[ActorSnapshot] = []
        self._queued = QueueStats()  # at the last tick, as from a real ingress
        roles = [role for role in ROLES for _ in range(self._bounds.launch[role])]
        for number, role in enumerate(roles):  # the name seeds its noise
            Actor(f"actor-{number}", role, settings, config, self.events, self.ingress)
        self.events.add(0, self._poll)

    def serve(self, arrivals: Iterable[Arrival]) -> Iterator[SimulatedRequest]:
        """Yields the requests as they end. No turn is sent after the last client has come."""
        events, ingress = self.events, self.ingress
        for arrival in arrivals:
            events.run_until(arrival.at)
            ingress.arrive(arrival.turns)
            yield from ingress.ended
            ingress.ended.clear()
        ingress.last_arrival = events.now
        while ingress.unfinished:
            events.run_until(events.now + TICK_SECONDS)
            yield from ingress.ended
            ingress.ended.clear()

    def _poll(self) -> None:
        self._snapshots = [
            ActorSnapshot(load.info, load.status) for load in self.ingress.router.loads.values()
        ]
        self.events.add(self.events.now + _STALE_SECONDS, self._tick)

    def _tick(self) -> None:
        now, queued, self._queued = self.events.now, self._queued, self.ingress.queue.queued
        self._policy_state, decisions = decide(
            self._bounds, self._policy_state, self._snapshots, {}, queued, now
        )
        self.prefill_seconds += TICK_SECONDS * len(self.ingress.router.serving["prefill"])
        for decision in decisions:
            self._apply(decision)
        self.events.add(now + TICK_SECONDS - _STALE_SECONDS, self._poll)

    def _apply(self, decision: Decision) -> None:
        match decision.action:
            case SetHeadroom(tokens):
                self.ingress.actors[decision.actor].engine.headroom = tokens
            case MigrateRequests() as message:
                self.ingress.actors[decision.actor].migrate_requests(message)
            case SwitchRole():
                self.switches += 1
                self.ingress.actors[decision.actor].switch()
            case _:
                raise NotImplementedError(f"the number of actors is fixed, but got: {decision}")
