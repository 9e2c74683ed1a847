"""Actors and the ingress: what cluster/worker/worker_core.py, cluster/ingress/dispatcher.py and the two roles do."""

import math
import random
from functools import partial

from benchmarks.simulator.batch import Job
from benchmarks.simulator.engine import Card, Gpu
from benchmarks.simulator.event_queue import Agenda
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

LINK_BYTES_A_SECOND = 25e9  # assumed, for each GPU
MESSAGE_SECONDS = 0.0015
REPORT_SECONDS = 0.1  # of a decode actor; a real one reports with every step, which costs too much
_SHED_SECONDS = 0.25


def token_budget(card: Card, config: ServeConfig) -> int:
    return config.max_num_batched_tokens or len(card.costs.by_tokens) - 1


class Ingress:
    def __init__(self, step_tokens: int, min_remote_prefill: int) -> None:
        self.router = Router(random.Random(0), step_tokens, min_remote_prefill)
        self.queue: RequestQueue[Job] = RequestQueue(self.router)
        self.actors: dict[str, Actor] = {}
        self.ended: list[Job] = []
        self._routes: dict[Job, Route] = {}

    def arrive(self, job: Job) -> None:
        if not self.queue.enqueue_if_busy(job, job.length, ()):
            self.submit(job, self.pick_decode(job))

    def release(self) -> None:
        for job in self.queue.dequeue_ready():
            self.submit(job, self.pick_decode(job))

    def pick_decode(self, job: Job) -> "Actor":
        load = self.router.pick_decode(job.length, ())
        assert load, "the policy leaves a decode actor that serves"
        return self.actors[load.id]

    def submit(self, job: Job, decode: "Actor") -> None:
        prefill = self.router.pick_prefill(job.length, ())
        self.enqueue(job, job.length, decode.load, prefill)
        decode.submit(job, self.actors[prefill.id] if prefill else None)

    def enqueue(
        self, job: Job, tokens: int, decode: ActorLoad, prefill: ActorLoad | None = None
    ) -> None:
        self.dequeue(job)
        self._routes[job] = self.router.add_route(decode, prefill, tokens, ())

    def dequeue(self, job: Job) -> None:
        if route := self._routes.pop(job, None):
            self.router.leave(route)


class Actor:
    def __init__(
        self,
        name: str,
        role: RoleName,
        card: Card,
        config: ServeConfig,
        agenda: Agenda,
        ingress: Ingress,
    ) -> None:
        self.role = role
        self.state: ActorState = "serving"
        self.gpu = Gpu(card, token_budget(card, config), config.kv_cache_ratio, agenda, self)
        self._card, self._min_remote = card, config.min_remote_prefill
        self._agenda, self._ingress = agenda, ingress
        self._sources: dict[Job, Actor] = {}  # until a request's first admission
        self._readers: dict[Job, Actor] = {}  # of prompts, and of requests that are moving
        self._reported = self._link_free = -math.inf
        fingerprint = Fingerprint(card.block_size, *[""] * 6)
        endpoint = Endpoint(name, fingerprint, card.pool_tokens // card.block_size, {})
        ingress.router.add(ActorInfo("", 0, endpoint, card.max_rows), self._status())
        ingress.actors[name] = self
        self.load = ingress.router.loads[name]

    def submit(self, job: Job, source: "Actor | None") -> None:
        if source and job.length >= self._min_remote:
            self._sources[job] = source
        job.ready = self._agenda.now + MESSAGE_SECONDS
        self.gpu.add(job, resumed=job.made > 0)
        self.gpu.admit()

    # What the engine tells its role.

    def admitted(self, job: Job) -> None:
        source = self._sources.pop(job, None)
        if source is None or source.role != "prefill":
            self.gpu.prefill(job)
            return
        # The order goes out when this actor's step ends.
        job.ready = max(job.ready, self._agenda.now) + self.gpu.step_seconds / 2 + MESSAGE_SECONDS
        source._readers[job] = self
        source.gpu.add(job)
        source.gpu.admit()

    def prefilled(self, job: Job, chunk: int) -> None:
        job.first = job.first or self._agenda.now + MESSAGE_SECONDS
        self._ingress.dequeue(job)
        home = self
        if self.role == "prefill":  # the earlier chunks were copied while this one ran
            self.gpu.release(job)
            home = self._readers.pop(job)
            job.ready = self._copy(chunk, home)
        if job.made < job.output:
            home.gpu.start(job)
        else:
            home._cancel(job)
            self.ended(job)

    def ended(self, job: Job) -> None:
        job.end = self._agenda.now + MESSAGE_SECONDS
        self._ingress.ended.append(job)

    def stepped(self) -> None:
        if self.state == "switching" and self.gpu.is_empty and not self._readers:
            self.role, self.state = OTHER_ROLE[self.role], "serving"
        is_due = self._agenda.now - self._reported >= REPORT_SECONDS
        if is_due or self.role == "prefill" or not self.gpu.step_seconds:
            self._report()

    # The controller's orders.

    def switch(self) -> None:
        self.state = "switching"
        self._report()
        self._empty_out(self.role)

    def shed(self, order: MigrateRequests) -> None:
        """First those that wait, then those that run. Of each kind, the latest first."""
        gpu, ingress = self.gpu, self._ingress
        room = math.inf if order.blocks is None else order.blocks * self._card.block_size
        for job in reversed([*gpu.batch.rows, *gpu.waiting]):
            is_running = job in gpu.batch.rows
            tokens = gpu.batch.length(job) if is_running else job.length
            if tokens > room or job in self._readers:
                continue
            room -= tokens
            target = ingress.actors[order.target] if order.target else ingress.pick_decode(job)
            if target is self or (target.role, target.state) != ("decode", "serving"):
                continue
            if not is_running:
                gpu.withdraw(job)
                self._sources.pop(job, None)
                ingress.submit(job, target)
            elif target.gpu.reserve(job, tokens):
                ingress.enqueue(job, tokens, target.load)
                self._readers[job] = target
                self._agenda.add(self._copy(tokens, target), partial(self._hand_over, job))
        gpu.admit()

    def _empty_out(self, role: RoleName) -> None:
        self.stepped()
        if (self.role, self.state) == (role, "switching"):
            if role == "decode":
                self.shed(MigrateRequests())
            self._agenda.add(self._agenda.now + _SHED_SECONDS, partial(self._empty_out, role))

    def _hand_over(self, job: Job) -> None:
        """It has run while its blocks were copied, and now pauses for the tail."""
        target = self._readers.pop(job)
        self._ingress.dequeue(job)
        if job in self.gpu.batch.rows:
            self.gpu.take_out(job)
            job.ready = self._agenda.now + 2 * MESSAGE_SECONDS
            target.gpu.start(job)
        else:
            target._cancel(job)

    def _cancel(self, job: Job) -> None:
        self.gpu.release(job)
        self.gpu.admit()
        self._report()

    def _copy(self, tokens: int, reader: "Actor") -> float:
        """Returns the time of its end. Each side's link carries one copy at a time."""
        seconds = tokens * self._card.token_bytes / LINK_BYTES_A_SECOND
        for side in self, reader:
            side._link_free = max(side._link_free, self._agenda.now + MESSAGE_SECONDS) + seconds
        return max(self._link_free, reader._link_free)

    def _status(self) -> ActorStatus:
        return ActorStatus(self.role, self.state, self.gpu.report(), self.gpu.busy_seconds)

    def _report(self) -> None:
        self._reported = self._agenda.now
        self._ingress.router.update(self.load.id, self._status())
        if self._ingress.queue.queued.requests:
            self._agenda.add(self._agenda.now + MESSAGE_SECONDS, self._ingress.release)
