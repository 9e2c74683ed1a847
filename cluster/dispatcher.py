"""An ingress's side of the cluster: it places requests on actors and brings their tokens back."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tandem.cluster.generation import Generation
from tandem.cluster.link import Link
from tandem.cluster.metrics import Metrics
from tandem.cluster.router import Load, Unavailable, route
from tandem.cluster.worker import ActorInfo
from tandem.core.messages import Abort, StepMessage, Submit

logger = logging.getLogger(__name__)

_DISCOVERY_SECONDS = 2.0
_MAX_ATTEMPTS = 3  # so that a request which crashes actors cannot go through them all


@dataclass
class _Attempt:
    id: str
    number: int
    generation: Generation
    decode: str
    queued_at: list[Load]  # until the first token
    prompt_tokens: int


class Dispatcher:
    def __init__(
        self, list_actors: Callable[[], Awaitable[list[ActorInfo]]], metrics: Metrics
    ) -> None:
        self.infos: dict[str, ActorInfo] = {}
        self.loads: dict[str, Load] = {}  # the actors that have answered and are alive
        self._id = f"ingress-{uuid.uuid4().hex[:8]}"
        self._metrics = metrics
        self._links: dict[str, Link] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._current: dict[Generation, _Attempt] = {}
        self._ready = False  # once all the actors that the cluster began with have answered
        self._discovery = asyncio.create_task(self._discover(list_actors))

    def pool_tokens(self) -> int:
        """The longest request that every decode actor can hold."""
        pools = [load.endpoint.pool_tokens for load in self.loads.values() if load.role == "decode"]
        if not pools or not self._ready:
            raise Unavailable("no decode actor is available")
        return min(pools)

    @contextmanager
    def running(self, generation: Generation) -> Iterator[None]:
        """However the block ends, the request's blocks come back."""
        self._submit(generation, 1)
        try:
            yield
        finally:
            if attempt := self._current.get(generation):
                self._end(attempt)
            self._metrics.request_ended(generation)

    def _submit(self, generation: Generation, number: int) -> None:
        request = generation.next_attempt(self._id)
        try:
            decode, prefill = route(self.loads.values(), len(request.tokens), request.max_length)
        except Unavailable as error:
            generation.fail(error)
            return
        except Exception:
            logger.exception("the router failed")
            generation.fail(Unavailable("the request could not be routed"))
            return
        queued_at = [decode, prefill] if prefill else [decode]
        for load in queued_at:
            load.queued_tokens += len(request.tokens)
        attempt = _Attempt(
            request.id, number, generation, decode.endpoint.id, queued_at, len(request.tokens)
        )
        self._attempts[request.id] = self._current[generation] = attempt
        self._links[attempt.decode].send(Submit(request, prefill.endpoint if prefill else None))

    def _dequeue(self, attempt: _Attempt) -> None:
        while attempt.queued_at:
            attempt.queued_at.pop().queued_tokens -= attempt.prompt_tokens

    def _end(self, attempt: _Attempt, abort: bool = True) -> None:
        self._dequeue(attempt)
        del self._attempts[attempt.id], self._current[attempt.generation]
        if abort and attempt.decode in self._links:
            self._links[attempt.decode].send(Abort(attempt.id))

    def _replay(self, attempt: _Attempt) -> None:
        self._end(attempt)
        if attempt.number == _MAX_ATTEMPTS:
            attempt.generation.fail(Unavailable(f"the request was cut off {_MAX_ATTEMPTS} times"))
        else:
            self._metrics.replayed()
            self._submit(attempt.generation, attempt.number + 1)

    def _receive(self, sender: str, message: StepMessage) -> None:
        for tokens in message.tokens:
            if attempt := self._attempts.get(tokens.request_id):
                new = attempt.generation.receive(tokens)
                if new is None:
                    self._replay(attempt)
                    continue
                self._dequeue(attempt)
                self._metrics.tokens_came(attempt.generation, new)
                if tokens.finish_reason:
                    self._end(attempt, abort=sender != attempt.decode)
        for request_id in message.dropped:
            if attempt := self._attempts.get(request_id):
                self._replay(attempt)

    async def _discover(self, list_actors: Callable[[], Awaitable[list[ActorInfo]]]) -> None:
        while True:
            try:
                for info in await list_actors():
                    if (actor := info.endpoint.id) not in self._links:
                        self.infos[actor] = info
                        listen = partial(self._collect, info)
                        self._links[actor] = Link(actor, None, self._lost, listen)
            except Exception as error:  # serving goes on without the controller
                logger.warning("the controller did not answer: %r", error)
            await asyncio.sleep(_DISCOVERY_SECONDS)

    async def _collect(self, info: ActorInfo, handle: Any) -> None:
        _, report = await handle.collect.remote(self._id, False)
        load = self.loads[info.endpoint.id] = Load(info.role, info.endpoint, report)
        self._ready |= len(self.loads) == len(self._links)
        while True:
            messages, load.report = await handle.collect.remote(self._id, True)
            for message in messages:
                self._receive(info.endpoint.id, message)

    def _lost(self, actor: str) -> None:
        del self._links[actor], self.infos[actor]
        self.loads.pop(actor, None)
        self._ready |= len(self.loads) == len(self._links)
        for attempt in [a for a in self._attempts.values() if a.decode == actor]:
            self._replay(attempt)
