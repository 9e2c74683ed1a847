"""Simulated actors and ingress: coarse models of the two roles, WorkerCore and Dispatcher."""

import math
import random
from collections.abc import Sequence
from functools import partial

from tandem.cluster.ingress.actor_load import ActorLoad
from tandem.cluster.ingress.request_queue import RequestQueue
from tandem.cluster.ingress.router import Route, Router
from tandem.commands.plan.simulator.batch import SimulatedRequest
from tandem.commands.plan.simulator.engine import EngineSettings, SimulatedEngine
from tandem.commands.plan.simulator.event_queue import EventQueue
from tandem.commands.plan.simulator.prefix_cache import prefix_hashes
from tandem.commands.plan.simulator.workload import Turn
from tandem.core.config import ServeConfig
from tandem.core.fingerprint import Fingerprint
from tandem.core.messages import (
    OTHER_ROLE,
    ActorInfo,
    ActorState,
    ActorStatus,
    Endpoint,
    MigrateRequests,
    RoleName,
)

REPORT_SECONDS = 0.1  # for a decode actor; reporting every step, as a real one does, is too slow
_MIGRATE_RETRY_SECONDS = 0.25


class Ingress:
    def __init__(self, config: ServeConfig, step_tokens: int, events: EventQueue) -> None:
        self.router = Router(
            random.Random(0), step_tokens, config.min_remote_prefill, 1, config.places_by_cost
        )
        self.queue: RequestQueue[SimulatedRequest] = RequestQueue(self.router)
        self.actors: dict[str, Actor] = {}
        self.ended: list[SimulatedRequest] = []
        self.unfinished = 0
        self.last_arrival = math.inf  # after which clients send no more turns
        self._events = events
        self._routes: dict[SimulatedRequest, Route] = {}

    def arrive(self, turns: Sequence[Turn]) -> None:
        (prompt, output, blocks, _), *later = turns
        request = SimulatedRequest(self._events.now, prompt, output, blocks, later)
        self.unfinished += 1
        if self.queue.enqueue_if_busy(request, request, request.length, prefix_hashes(blocks)):
            self.release()
        else:
            self._place(request)

    def finish(self, request: SimulatedRequest) -> None:
        self.ended.append(request)
        self.unfinished -= 1
        if (turns := request.later_turns) and request.end + turns[0].pause < self.last_arrival:
            self._events.add(request.end + turns[0].pause, partial(self.arrive, turns))

    def release(self) -> None:
        for request in self.queue.dequeue_ready():
            self._place(request)

    def _place(self, request: SimulatedRequest) -> None:
        hashes = prefix_hashes(request.blocks)
        decode, prefill = self.router.place(request.length, request.length, hashes)
        assert decode, "the policy leaves a decode actor that serves"
        self._submit(request, decode, prefill)

    def pick_decode(self, request: SimulatedRequest) -> "Actor":
        load = self.router.pick_decode(request.length, prefix_hashes(request.blocks))
        assert load, "the policy leaves a decode actor that serves"
        return self.actors[load.id]

    def resubmit(self, request: SimulatedRequest, decode: "Actor") -> None:
        prefill = self.router.pick_prefill(request.length, prefix_hashes(request.blocks))
        self._submit(request, decode.load, prefill)

    def _submit(
        self, request: SimulatedRequest, decode: ActorLoad, prefill: ActorLoad | None
    ) -> None:
        self.enqueue(request, request.length, decode, prefill)
        self.actors[decode.id].submit(request, self.actors[prefill.id] if prefill else None)

    def enqueue(
        self,
        request: SimulatedRequest,
        tokens: int,
        decode: ActorLoad,
        prefill: ActorLoad | None = None,
    ) -> None:
        self.dequeue(request)
        hashes = prefix_hashes(request.blocks)
        self._routes[request] = self.router.add_route(decode, prefill, tokens, hashes)

    def dequeue(self, request: SimulatedRequest) -> None:
        if route := self._routes.pop(request, None):
            self.router.remove_route(route)


class Actor:
    def __init__(
        self,
        name: str,
        role: RoleName,
        settings: EngineSettings,
        config: ServeConfig,
        events: EventQueue,
        ingress: Ingress,
    ) -> None:
        self.role = role
        self.state: ActorState = "serving"
        self.engine = SimulatedEngine(settings, events, self, random.Random(name))
        self._hardware, self._min_remote = settings.hardware, config.min_remote_prefill
        self._profile, self._message = self._hardware.profile, self._hardware.message_seconds
        self._events, self._ingress = events, ingress
        self._sources: dict[SimulatedRequest, Actor] = {}  # prefill actors, until first admission
        self._readers: dict[SimulatedRequest, Actor] = {}  # who will pull each request's KV
        self._copied: dict[SimulatedRequest, int] = {}  # its tokens that the reader has
        self._reported = self._link_free = -math.inf
        size, pool = self._profile.block_size, self._profile.pool_tokens
        endpoint = Endpoint(name, Fingerprint(size, *[""] * 6), pool // size, {})
        ingress.router.add(ActorInfo("", 0, endpoint, self._profile.max_rows), self._status())
        ingress.actors[name] = self
        self.load = ingress.router.loads[name]

    def submit(self, request: SimulatedRequest, source: "Actor | None") -> None:
        if source:
            self._sources[request] = source
        request.ready = self._events.now + self._message
        self.engine.add(request, resumed=request.generated > 0)
        self.engine.admit()

    # What the engine tells its role.

    def admitted(self, request: SimulatedRequest, cached: int) -> None:
        source = self._sources.pop(request, None)
        if not source or source.role != "prefill" or request.length - cached < self._min_remote:
            self.engine.prefill(request, cached)
            return
        # The prefill request goes out when this actor's step ends.
        request.ready = max(request.ready, self._events.now)
        request.ready += self.engine.step_seconds / 2 + self._message
        source._readers[request], source._copied[request] = self, cached
        source.engine.add(request)
        source.engine.admit()

    def computed(self, request: SimulatedRequest) -> None:
        owner, is_remote = self, self.role == "prefill"
        if is_remote:  # each chunk is copied while the next one runs
            owner, done = self._readers[request], request.length - request.unscheduled
            copied_at = self._copy(max(done - self._copied[request], 0), owner)
            self._copied[request] = max(done, self._copied[request])
        if request.unscheduled:
            return
        now, goes_on = self._events.now, request.generated < request.output
        if request.first:  # it was preempted, and has paused since
            request.long_gaps += 1
        elif not (is_remote and goes_on and self._ingress.router.places_by_cost):
            request.first = now + self._message
        request.paused_at = now
        self._ingress.dequeue(request)
        if is_remote:
            self.engine.release(request)
            del self._readers[request], self._copied[request]
            request.ready = copied_at + self._message  # from the copying thread to the engine's
        if goes_on:
            owner.engine.start(request)
        else:
            owner._cancel(request)
            self.ended(request)

    def ended(self, request: SimulatedRequest) -> None:
        request.end = self._events.now + self._message
        self._ingress.finish(request)

    def stepped(self) -> None:
        if self.state == "switching" and self.engine.is_empty and not self._readers:
            self.role, self.state = OTHER_ROLE[self.role], "serving"
        is_due = self._events.now - self._reported >= REPORT_SECONDS
        if is_due or self.role == "prefill" or not self.engine.step_seconds:
            self._report()

    # The controller's messages.

    def switch(self) -> None:
        self.state = "switching"
        self._report()
        self._drain(self.role)

    def migrate_requests(self, message: MigrateRequests) -> None:
        """Moves waiting requests and then running ones, of each kind the latest first."""
        engine, ingress = self.engine, self._ingress
        budget_tokens = (
            math.inf if message.blocks is None else message.blocks * self._profile.block_size
        )
        for request in reversed([*engine.batch.rows, *engine.waiting]):
            is_running = request in engine.batch.rows
            tokens = engine.batch.length(request) if is_running else request.length
            if tokens > budget_tokens or request in self._readers:
                continue
            budget_tokens -= tokens
            target = (
                ingress.actors[message.target] if message.target else ingress.pick_decode(request)
            )
            if target is self or (target.role, target.state) != ("decode", "serving"):
                continue
            if not is_running:
                engine.withdraw(request)
                self._sources.pop(request, None)
                ingress.resubmit(request, target)
            elif target.engine.reserve(request, tokens) is not None:
                ingress.enqueue(request, tokens, target.load)
                self._readers[request] = target
                self._events.add(
                    self._copy(tokens, target), partial(self._finish_migration, request)
                )
        engine.admit()

    def _drain(self, role: RoleName) -> None:
        self.stepped()
        if (self.role, self.state) == (role, "switching"):
            if role == "decode":
                self.migrate_requests(MigrateRequests())
            self._events.add(self._events.now + _MIGRATE_RETRY_SECONDS, partial(self._drain, role))

    def _finish_migration(self, request: SimulatedRequest) -> None:
        """The request ran while its blocks were copied, and now pauses for the last of them."""
        target = self._readers.pop(request)
        self._ingress.dequeue(request)
        if request in self.engine.batch.rows:
            self.engine.remove_running(request)
            request.ready = self._events.now + 2 * self._message
            target.engine.start(request)
        else:
            target._cancel(request)

    def _cancel(self, request: SimulatedRequest) -> None:
        self.engine.release(request)
        self.engine.admit()
        self._report()

    def _copy(self, tokens: int, reader: "Actor") -> float:
        """Returns when the copy ends. Each side's link carries one copy at a time."""
        seconds = tokens * self._profile.token_bytes / self._hardware.link_bytes_per_second
        for side in self, reader:
            side._link_free = max(side._link_free, self._events.now + self._message) + seconds
        return max(self._link_free, reader._link_free)

    def _status(self) -> ActorStatus:
        return ActorStatus(self.role, self.state, self.engine.report(), self.engine.busy_seconds)

    def _report(self) -> None:
        self._reported = self._events.now
        changes = self.engine.cache.prefix_hashes.take_changes()
        self._ingress.router.update(self.load.id, self._status(), changes)
        if self._ingress.queue.queued.requests:
            self._events.add(self._events.now + self._message, self._ingress.release)
