"""An ingress replica's connections: to every worker, and to the controller for the list of them."""

import asyncio
import itertools
import logging
import random
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tandem.cluster.common.connection import SILENCE_SECONDS, Link, answer
from tandem.cluster.common.errors import Asleep, Unavailable
from tandem.cluster.common.messages import Phase, Presence
from tandem.cluster.controller.controller import Board
from tandem.cluster.controller.policy.bounds import Decision, Held, Seen
from tandem.cluster.controller.policy.decide import TICK_SECONDS
from tandem.cluster.ingress.dispatcher import Dispatcher
from tandem.cluster.ingress.request_stats import IngressTotals, Ledger, absorb, snapshot
from tandem.cluster.ingress.router import Router
from tandem.cluster.metrics.exposition import View
from tandem.core.config import ServeConfig
from tandem.core.messages import ActorInfo, Drain, ResetCache

logger = logging.getLogger(__name__)

_STALE_SECONDS = 4 * TICK_SECONDS

Exchange = Callable[[Ledger, Held, Presence], Awaitable[Board]]


class Outpost:
    def __init__(self, config: ServeConfig, step_tokens: int, exchange: Exchange) -> None:
        self._id = f"ingress-{uuid.uuid4().hex[:8]}"
        totals, limit = IngressTotals(), config.max_num_queued_reqs
        self.router = Router(
            random.Random(), step_tokens, config.min_remote_prefill, config.api_server_count
        )
        self.dispatcher = Dispatcher(
            self._id, self.router, self._send, totals, limit, time.monotonic
        )
        self.phase: Phase | None = None
        self._ledger: Ledger = {self._id: totals.counts}
        self._is_alone = config.api_server_count == 1
        self._board = Board([], False, None, {}, Held())
        self._answered: float | None = None  # when the board came
        self._pool_tokens: int | None = None
        self._links: dict[str, Link] = {}
        self._link_numbers = itertools.count()
        self._tasks = asyncio.gather(self._follow(exchange), self._each_second())

    @property
    def decisions(self) -> tuple[tuple[float, Decision], ...]:
        return self._board.decisions

    def pool_tokens(self) -> int:
        """The longest request that any actor could hold."""
        if self._pool_tokens is None:
            raise Unavailable("no decode actor has loaded the model yet")
        return self._pool_tokens

    def require_awake(self) -> None:
        if self.phase and self.phase.name != "awake":
            raise Asleep(f"the server is {self.phase.name.replace('_', ' ')}; try again later")

    def require_health(self) -> None:
        self.require_awake()
        self.pool_tokens()
        if not self.router.serving["decode"]:
            raise Unavailable("no decode actor is available")

    def drain(self, actor: str) -> None:
        self._send(actor, Drain())
        self.router.update(actor, replace(self.router.loads[actor].status, state="draining"))

    async def reset_caches(self) -> None:
        """Returns when each actor has done it."""
        wanted = {load: load.status.cache_resets + 1 for load in self.router.loads.values()}
        for load in wanted:
            self._send(load.id, ResetCache())
        while waiting := [load for load, n in wanted.items() if load.status.cache_resets < n]:
            if lost := [load.id for load in waiting if self.router.loads.get(load.id) is not load]:
                raise Unavailable(f"{lost[0]} was lost before it confirmed the reset; try again")
            await asyncio.sleep(0.01)

    def view(self) -> View:
        """Replicas take turns at being scraped, and a count that fell would look like a restart.
        So if there are several, all give the controller's counts and not their own later ones."""
        if self._answered is None:
            raise Unavailable("this ingress replica has not got the cluster's counts yet")
        board, silence = self._board, time.monotonic() - self._answered
        live = [Seen(load.info, load.status) for load in self.router.loads.values()]
        held, rest = self.dispatcher.line.held, (board.starting, silence, self.phase)
        if self._is_alone:
            return View(snapshot(self._ledger), live, live, held, *rest)
        if silence < _STALE_SECONDS:
            held = board.held
        return View(board.ledger, board.actors, live, held, *rest)

    def _send(self, actor: str, message: object) -> None:
        self._links[actor].send(message)

    async def _follow(self, exchange: Exchange) -> None:
        while True:
            is_linked = all(actor.id in self.router.loads for actor in self._board.actors)
            presence = Presence(self._id, self.phase, self.dispatcher.unfinished, is_linked)
            held = self.dispatcher.line.held
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    board = await exchange(snapshot(self._ledger), held, presence)
            except Exception as error:  # serving goes on without the controller
                logger.warning("the controller did not answer: %r", error)
                await asyncio.sleep(TICK_SECONDS)
            else:
                absorb(self._ledger, board.ledger)
                absorb(board.ledger, self._board.ledger)  # a new controller starts from nothing
                self._board, self._answered = board, time.monotonic()
                if board.phase:
                    self._enter(board.phase)
                self._link_all()

    def _enter(self, phase: Phase) -> None:
        """A replica that was frozen may have missed a whole sleep, which only the version shows.
        Its requests end too, before it links to an actor with other weights."""
        before, self.phase = self.phase, phase
        if not phase.has_actors or (before and before.version != phase.version):
            self.dispatcher.close(Asleep("the server was put to sleep before the request finished"))
            while self._links:
                self._links.popitem()[1].close()
            for actor in list(self.router.loads):
                self.router.remove(actor)
            self._pool_tokens = self._pool_tokens or phase.pool_tokens
        if phase.has_actors:
            self.dispatcher.reopen()

    async def _each_second(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._link_all()
            self.router.second_passed()
            self.dispatcher.unpark(self._board.fault)
            self.dispatcher.release()

    def _link_all(self) -> None:
        for seen in self._board.actors:
            if seen.id not in self._links:
                listen = partial(self._collect, seen.info, next(self._link_numbers))
                self._links[seen.id] = Link(seen.id, None, self._lost, listen)
        self._note_pools()

    def _note_pools(self) -> None:
        loads = self.router.loads.values()
        has_all = self._board.is_complete and len(loads) == len(self._links)
        # A replica that starts while others serve does not wait for actors that may never come.
        has_served = any(("prompt_tokens", "") in counts for counts in self._ledger.values())
        if loads and (self._pool_tokens or has_all or has_served):
            self._pool_tokens = min(load.info.endpoint.pool_tokens for load in loads)

    async def _collect(self, info: ActorInfo, link: int, handle: Any) -> None:
        actor, router = info.endpoint.id, self.router
        while True:
            messages, status, landmarks = await answer(handle.collect.remote(self._id, link))
            if actor not in router.loads:
                router.add(info, status)
                self._note_pools()
            router.update(actor, status, landmarks)
            for message in messages:
                self.dispatcher.receive(actor, message)
            if (status.role, status.state) == ("decode", "serving"):
                self.dispatcher.unpark()
            self.dispatcher.release()

    def _lost(self, actor: str) -> None:
        if actor in self.router.loads:
            self.dispatcher.lost(actor)
        del self._links[actor]
