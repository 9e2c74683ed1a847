"""Simulated actors and ingress: coarse models of the two roles, WorkerCore and Dispatcher."""

import math
import random
from functools import partial

from benchmarks.simulator.batch import SimulatedRequest
from benchmarks.simulator.engine import GpuProfile, SimulatedEngine
from benchmarks.simulator.event_queue import EventQueue
from tandem.cluster.ingress.request_queue import RequestQueue
from tandem.cluster.ingress.router import ActorLoad, Route, Router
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

LINK_BYTES_PER_SECOND = 25e9  # assumed, for each GPU
MESSAGE_SECONDS = 0.0015
REPORT_SECONDS = 0.1  # for a decode actor; reporting every step, as a real one does, is too slow
_MIGRATE_RETRY_SECONDS = 0.25


def token_budget(profile: GpuProfile, config: ServeConfig) -> int:
    return config.max_num_batched_tokens or len(profile.costs.by_tokens) - 1


class Ingress:
    def __init__(self, step_tokens: int, min_remote_prefill: int) -> None:
        self.router = Router(random.Random(0), step_tokens, min_remote_prefill)
        self.queue: RequestQueue[SimulatedRequest] = RequestQueue(self.router)
        self.actors: dict[str, Actor] = {}
        self.ended: list[SimulatedRequest] = []
        self._routes: dict[SimulatedRequest, Route] = {}

    def arrive(self, request: SimulatedRequest) -> None:
        if not self.queue.enqueue_if_busy(request, request.length, ()):
            self.submit(request, self.pick_decode(request))

    def release(self) -> None:
        for request in self.queue.dequeue_ready():
            self.submit(request, self.pick_decode(request))

    def pick_decode(self, request: SimulatedRequest) -> "Actor":
        load = self.router.pick_decode(request.length, ())
        assert load, "the policy leaves a decode actor that serves"
        return self.actors[load.id]

    def submit(self, request: SimulatedRequest, decode: "Actor") -> None:
        prefill = self.router.pick_prefill(request.length, ())
        self.enqueue(request, request.length, decode.load, prefill)
        decode.submit(request, self.actors[prefill.id] if prefill else None)

    def enqueue(
        self,
        request: SimulatedRequest,
        tokens: int,
        decode: ActorLoad,
        prefill: ActorLoad | None = None,
    ) -> None:
        self.dequeue(request)
        self._routes[request] = self.router.add_route(decode, prefill, tokens, ())

    def dequeue(self, request: SimulatedRequest) -> None:
        if route := self._routes.pop(request, None):
            self.router.remove_route(route)


class Actor:
    def __init__(
        self,
        name: str,
        role: RoleName,
        profile: GpuProfile,
        config: ServeConfig,
        events: EventQueue,
        ingress: Ingress,
    ) -> None:
        self.role = role
        self.state: ActorState = "serving"
        self.engine = SimulatedEngine(
            profile, token_budget(profile, config), config.kv_cache_ratio, events, self
        )
        self._profile, self._min_remote = profile, config.min_remote_prefill
        self._events, self._ingress = events, ingress
        self._sources: dict[SimulatedRequest, Actor] = {}  # prefill actors, until first admission
        self._readers: dict[
            SimulatedRequest, Actor
        ] = {}  # the actor that will pull each request's KV
        self._reported = self._link_free = -math.inf
        fingerprint = Fingerprint(profile.block_size, *[""] * 6)
        endpoint = Endpoint(name, fingerprint, profile.pool_tokens // profile.block_size, {})
        ingress.router.add(ActorInfo("", 0, endpoint, profile.max_rows), self._status())
        ingress.actors[name] = self
        self.load = ingress.router.loads[name]

    def submit(self, request: SimulatedRequest, source: "Actor | None") -> None:
        if source and request.length >= self._min_remote:
            self._sources[request] = source
        request.ready = self._events.now + MESSAGE_SECONDS
        self.engine.add(request, resumed=request.generated > 0)
        self.engine.admit()

    # What the engine tells its role.

    def admitted(self, request: SimulatedRequest) -> None:
        source = self._sources.pop(request, None)
        if source is None or source.role != "prefill":
            self.engine.prefill(request)
            return
        # The prefill request goes out when this actor's step ends.
        request.ready = (
            max(request.ready, self._events.now) + self.engine.step_seconds / 2 + MESSAGE_SECONDS
        )
        source._readers[request] = self
        source.engine.add(request)
        source.engine.admit()

    def prefilled(self, request: SimulatedRequest, chunk: int) -> None:
        request.first = request.first or self._events.now + MESSAGE_SECONDS
        self._ingress.dequeue(request)
        owner = self
        if self.role == "prefill":  # the earlier chunks were copied while this one ran
            self.engine.release(request)
            owner = self._readers.pop(request)
            request.ready = self._copy(chunk, owner)
        if request.generated < request.output:
            owner.engine.start(request)
        else:
            owner._cancel(request)
            self.ended(request)

    def ended(self, request: SimulatedRequest) -> None:
        request.end = self._events.now + MESSAGE_SECONDS
        self._ingress.ended.append(request)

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
                ingress.submit(request, target)
            elif target.engine.reserve(request, tokens):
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
            request.ready = self._events.now + 2 * MESSAGE_SECONDS
            target.engine.start(request)
        else:
            target._cancel(request)

    def _cancel(self, request: SimulatedRequest) -> None:
        self.engine.release(request)
        self.engine.admit()
        self._report()

    def _copy(self, tokens: int, reader: "Actor") -> float:
        """Returns when the copy ends. Each side's link carries one copy at a time."""
        seconds = tokens * self._profile.token_bytes / LINK_BYTES_PER_SECOND
        for side in self, reader:
            side._link_free = max(side._link_free, self._events.now + MESSAGE_SECONDS) + seconds
        return max(self._link_free, reader._link_free)

    def _status(self) -> ActorStatus:
        return ActorStatus(self.role, self.state, self.engine.report(), self.engine.busy_seconds)

    def _report(self) -> None:
        self._reported = self._events.now
        self._ingress.router.update(self.load.id, self._status())
        if self._ingress.queue.queued.requests:
            self._events.add(self._events.now + MESSAGE_SECONDS, self._ingress.release)
