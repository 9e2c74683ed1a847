"""An ingress's side of the cluster: it places requests on actors and brings their tokens back.

A request runs as one attempt, or as two while it migrates. Whenever it has none left, it is
submitted again with the tokens so far. No threads, sockets or Ray.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tandem.cluster.common.errors import CrashesActors, Overloaded, ServingError, Unavailable
from tandem.cluster.ingress.generation import Generation
from tandem.cluster.ingress.request_queue import RequestQueue
from tandem.cluster.ingress.request_state import Attempt, RequestState
from tandem.cluster.ingress.request_stats import RequestStats
from tandem.cluster.ingress.router import ActorLoad, Router
from tandem.core.messages import Abort, MigrationRequest, SetQuarantine, StepMessage, Submit
from tandem.core.output_tokens import Tokens

logger = logging.getLogger(__name__)

DECODE_WAIT_SECONDS = 300.0  # for a decode actor to come; a large model takes minutes to load
SUSPECT_AT = 2  # crashes
_GUILTY_AT = 2  # crashes while it ran alone, since one may have been somebody's kill -9
_TRIAL_TOKENS = 8  # more than an actor can have made and not sent when it crashed


class Dispatcher:
    def __init__(
        self,
        ingress_id: str,
        router: Router,
        send: Callable[[str, object], None],
        stats: RequestStats,
        max_requests: int,
        clock: Callable[[], float],
    ) -> None:
        self.queue: RequestQueue[RequestState] = RequestQueue(router)
        self._id = ingress_id
        self._router = router
        self._send = send
        self._stats = stats
        self._max_requests = max_requests
        self._clock = clock
        self._preparing = 0
        self._closed: ServingError | None = None
        self._numbers = itertools.count()
        self._requests: dict[Generation, RequestState] = {}
        self._attempts: dict[str, Attempt] = {}
        self._unplaced: dict[RequestState, float] = {}  # no decode actor has served since that time

    @property
    def unfinished(self) -> int:
        """Requests that still need an actor. One that only waits for its reader does not."""
        return self._preparing + sum(not generation.finish_reason for generation in self._requests)

    def close(self, reason: ServingError) -> None:
        """Ends every request, and those that come until `reopen`."""
        self._closed = reason
        for state in self._requests.values():
            self.queue.leave(state)
            self._fail(state, reason)

    def reopen(self) -> None:
        self._closed = None

    def require_room(self, choices: int) -> None:
        """Each counts as a request. An idle ingress takes any number, or some could never run."""
        in_flight = len(self._requests) + self._preparing
        if in_flight and in_flight + choices > self._max_requests:
            self._stats.record_rejection()
            raise Overloaded(
                f"{in_flight:,} requests are in flight, and {choices:,} more would pass the "
                f"{self._max_requests:,} of --max-num-queued-reqs; try again later"
            )

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """A request counts as in flight while it is read and tokenized."""
        self.require_room(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    @contextmanager
    def running(self, generation: Generation) -> Iterator[None]:
        """However the block ends, the request's blocks come back."""
        state = self._requests[generation] = RequestState(generation)
        try:
            if self._closed:
                generation.fail(self._closed)
            elif not self.queue.enqueue_if_busy(state, generation.length, generation.prefix_hashes):
                self._place(state)
            yield
        finally:
            self.queue.leave(state)
            self._end_all(state)
            self._unplaced.pop(self._requests.pop(generation), None)
            self._stats.record_finish(generation)
            self.release()

    def release(self) -> None:
        """Call it after an actor's news."""
        for state in self.queue.dequeue_ready():
            self._place(state)

    def receive(self, sender: str, message: StepMessage) -> None:
        for tokens in message.tokens:
            if attempt := self._attempts.get(tokens.request_id):
                self._tokens_came(attempt, sender, tokens)
            elif not tokens.finish_reason:  # perhaps our Abort was lost with a link
                self._send(sender, Abort(tokens.request_id))
        for request_id in message.dropped:
            if attempt := self._attempts.get(request_id):
                self._end(attempt, abort=False)
                self._resume(attempt.state)
        for move in message.moves:
            if attempt := self._attempts.get(move.request_id):
                self._move(attempt, move)
        if message.quarantined in self._attempts:
            self._attempts[message.quarantined].is_quarantined = True
            self._send(sender, SetQuarantine(message.quarantined, begins=True))
        elif message.quarantined:
            self._send(sender, Abort(message.quarantined))

    def lost(self, actor: str) -> None:
        load = self._router.loads[actor]
        self._router.remove(actor)
        attempts = self._attempts.values()
        for attempt in [a for a in attempts if load in (a.decode, a.route and a.route.prefill)]:
            state = attempt.state
            state.crashes += 1
            state.crashes_alone += attempt.is_quarantined
            if state.crashes_alone == _GUILTY_AT:
                self._fail(state, CrashesActors("the request crashed actors while it ran alone"))
            elif state.crashes == SUSPECT_AT:
                self._end_all(state)
                self._resume(state)
            elif attempt.decode is load:
                self._end(attempt)
                self._resume(state)
        self.release()

    def retry_unplaced(self, fault: str | None = None) -> None:
        """Call it now and then. `fault` is why no actor can be started."""
        for state, since in list(self._unplaced.items()):
            self._place(state)
            if state in self._unplaced and (fault or self._clock() - since > DECODE_WAIT_SECONDS):
                self._fail(
                    state, Unavailable(f"no decode actor is available: {fault or 'none came'}")
                )

    def _place(self, state: RequestState) -> None:
        generation, router = state.generation, self._router
        suspect, prefix_hashes = state.crashes >= SUSPECT_AT, generation.prefix_hashes
        try:
            decode = router.pick_decode(generation.request.max_length, prefix_hashes)
            prefill = None if suspect else router.pick_prefill(generation.length, prefix_hashes)
        except Exception:
            logger.exception("the router failed")
            self._fail(state, Unavailable("the request could not be routed"))
            return
        if decode is None and router.serving["decode"]:
            self._fail(state, Unavailable("no decode actor has a pool that large any more"))
        elif decode is None:
            self._unplaced.setdefault(state, self._clock())
        else:
            self._unplaced.pop(state, None)
            self._submit(state, decode, prefill)

    def _submit(
        self,
        state: RequestState,
        decode: ActorLoad,
        source: ActorLoad | None,
        continues: str | None = None,
    ) -> None:
        request = state.generation.next_attempt(f"{self._id}-{next(self._numbers)}", self._id)
        prefill, prefix_hashes = None if continues else source, state.generation.prefix_hashes
        route = self._router.add_route(decode, prefill, len(request.tokens), prefix_hashes)
        attempt = Attempt(request.id, state, decode, route)
        self._attempts[request.id] = attempt
        state.attempts.append(attempt)
        endpoint = source.info.endpoint if source else None
        self._send(decode.id, Submit(request, endpoint, continues, state.crashes >= SUSPECT_AT))

    def _tokens_came(self, attempt: Attempt, sender: str, tokens: Tokens) -> None:
        state = attempt.state
        new = state.generation.receive(tokens)
        if new is None:
            self._end_all(state)
            self._resume(state)
            return
        self._dequeue(attempt)
        self._stats.record_tokens(state.generation, new)
        attempt.made += new
        if tokens.finish_reason:
            self._end(attempt, abort=sender != attempt.decode.id)
            self._end_all(state)
        elif attempt.is_quarantined and attempt.made >= _TRIAL_TOKENS:
            attempt.is_quarantined, state.crashes, state.crashes_alone = False, 0, 0
            self._send(sender, SetQuarantine(attempt.id, begins=False))

    def _move(self, attempt: Attempt, move: MigrationRequest) -> None:
        state, generation = attempt.state, attempt.state.generation
        if move.target:
            target = self._router.loads.get(move.target)
        else:
            target = self._router.pick_decode(
                generation.request.max_length, generation.prefix_hashes
            )
        if (
            target not in self._router.serving["decode"]
            or target is attempt.decode
            or target.info.endpoint.pool_tokens < generation.request.max_length
            or len(state.attempts) > 1
            or state.crashes >= SUSPECT_AT
        ):
            return
        if move.is_running:
            self._submit(state, target, attempt.decode, attempt.id)
        else:
            self._end(attempt)
            prefill = self._router.pick_prefill(generation.length, generation.prefix_hashes)
            self._submit(state, target, prefill)

    def _resume(self, state: RequestState) -> None:
        if not state.attempts:
            self._stats.record_replay()
            self._place(state)

    def _fail(self, state: RequestState, error: ServingError) -> None:
        self._end_all(state)
        self._unplaced.pop(state, None)
        state.generation.fail(error)

    def _dequeue(self, attempt: Attempt) -> None:
        if attempt.route:
            self._router.leave(attempt.route)
            attempt.route = None

    def _end(self, attempt: Attempt, abort: bool = True) -> None:
        self._dequeue(attempt)
        del self._attempts[attempt.id]
        attempt.state.attempts.remove(attempt)
        if abort and attempt.decode.id in self._router.loads:
            self._send(attempt.decode.id, Abort(attempt.id))

    def _end_all(self, state: RequestState) -> None:
        while state.attempts:
            self._end(state.attempts[0])
