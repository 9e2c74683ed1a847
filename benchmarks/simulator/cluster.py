"""Simulated actors, one to a GPU, under the real policy."""

from collections.abc import Iterable, Iterator

from benchmarks.simulator.actors import Actor, Ingress, token_budget
from benchmarks.simulator.batch import Job
from benchmarks.simulator.engine import Card
from benchmarks.simulator.event_queue import Agenda
from benchmarks.simulator.traffic import Arrival
from tandem.cluster.common.messages import ROLES, TICK_SECONDS, ActorSnapshot, Decision, QueueStats
from tandem.cluster.controller.policy.bounds import ScalingBounds
from tandem.cluster.controller.policy.decide import PolicyState, decide
from tandem.core.config import ServeConfig
from tandem.core.messages import MigrateRequests, SetHeadroom, SwitchRole

_STALE_SECONDS = TICK_SECONDS / 2  # the mean age of what the controller has polled


class Cluster:
    def __init__(self, card: Card, config: ServeConfig) -> None:
        self.agenda = Agenda()
        self.ingress = Ingress(token_budget(card, config), config.min_remote_prefill)
        self.switches = 0
        self._bounds = ScalingBounds.of(config)
        self._memory: PolicyState | None = None
        self._seen: list[ActorSnapshot] = []
        self._held = QueueStats()  # at the last tick, as from a real ingress
        for role in ROLES:
            for number in range(self._bounds.launch[role]):
                Actor(f"{role}-{number}", role, card, config, self.agenda, self.ingress)
        self.agenda.add(0, self._poll)

    def serve(self, arrivals: Iterable[Arrival]) -> Iterator[Job]:
        """Yields the requests as they end."""
        agenda, ingress, unfinished = self.agenda, self.ingress, 0
        for arrival in arrivals:
            agenda.run_until(arrival.at)
            ingress.arrive(Job(*arrival))
            unfinished += 1 - len(ingress.ended)
            yield from ingress.ended
            ingress.ended.clear()
        while unfinished:
            agenda.run_until(agenda.now + TICK_SECONDS)
            unfinished -= len(ingress.ended)
            yield from ingress.ended
            ingress.ended.clear()

    def _poll(self) -> None:
        self._seen = [
            ActorSnapshot(load.info, load.status) for load in self.ingress.router.loads.values()
        ]
        self.agenda.add(self.agenda.now + _STALE_SECONDS, self._tick)

    def _tick(self) -> None:
        now, queued, self._held = self.agenda.now, self._held, self.ingress.queue.queued
        self._memory, decisions = decide(self._bounds, self._memory, self._seen, {}, queued, now)
        for decision in decisions:
            self._apply(decision)
        self.agenda.add(now + TICK_SECONDS - _STALE_SECONDS, self._poll)

    def _apply(self, decision: Decision) -> None:
        match decision.action:
            case SetHeadroom(tokens):
                self.ingress.actors[decision.actor].gpu.headroom = tokens
            case MigrateRequests() as order:
                self.ingress.actors[decision.actor].shed(order)
            case SwitchRole():
                self.switches += 1
                self.ingress.actors[decision.actor].switch()
            case _:
                raise NotImplementedError(f"the number of actors is fixed, but got: {decision}")
