"""An ingress's side of the cluster: it places requests on actors and brings their tokens back.

A request runs as one attempt, or as two while it migrates. Whenever it has none left, it is
submitted again with the tokens so far. No threads, sockets or Ray.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tandem.cluster.common.errors import CrashesActors, Overloaded, Refusal, Unavailable
from tandem.cluster.ingress.generation import Generation
from tandem.cluster.ingress.request_queue import Line
from tandem.cluster.ingress.request_stats import IngressTotals
from tandem.cluster.ingress.router import Load, Route, Router
from tandem.core.messages import Abort, Move, StepMessage, Submit, Trial
from tandem.core.tokens import Tokens

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 300.0  # for a decode actor to come; a large model takes minutes to load
SUSPECT_AT = 2  # crashes
_GUILTY_AT = 2  # crashes while it ran alone, since one may have been somebody's kill -9
_TRIAL_TOKENS = 8  # more than an actor can have made and not sent when it crashed


@dataclass(eq=False)
class _Course:
    generation: Generation
    attempts: list["_Attempt"] = field(default_factory=list)
    crashes: int = 0  # that it was present at, since it last passed a trial
    crashes_alone: int = 0  # of those


@dataclass(eq=False)
class _Attempt:
    id: str
    course: _Course
    decode: Load
    route: Route | None  # until its first token
    on_trial: bool = False
    made: int = 0


class Dispatcher:
    def __init__(
        self,
        ingress_id: str,
        router: Router,
        send: Callable[[str, object], None],
        totals: IngressTotals,
        max_requests: int,
        clock: Callable[[], float],
    ) -> None:
        self.line: Line[_Course] = Line(router)
        self._id = ingress_id
        self._router = router
        self._send = send
        self._totals = totals
        self._max_requests = max_requests
        self._clock = clock
        self._preparing = 0
        self._closed: Refusal | None = None
        self._numbers = itertools.count()
        self._courses: dict[Generation, _Course] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._parked: dict[_Course, float] = {}  # no decode actor has served since that time

    @property
    def unfinished(self) -> int:
        """Requests that still need an actor. One that only waits for its reader does not."""
        return self._preparing + sum(not generation.finish_reason for generation in self._courses)

    def close(self, reason: Refusal) -> None:
        """Ends every request, and those that come until `reopen`."""
        self._closed = reason
        for course in self._courses.values():
            self.line.leave(course)
            self._fail(course, reason)

    def reopen(self) -> None:
        self._closed = None

    def require_room(self, choices: int) -> None:
        """Each counts as a request. An idle ingress takes any number, or some could never run."""
        in_flight = len(self._courses) + self._preparing
        if in_flight and in_flight + choices > self._max_requests:
            self._totals.rejected()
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
        course = self._courses[generation] = _Course(generation)
        try:
            if self._closed:
                generation.fail(self._closed)
            elif not self.line.holds(course, generation.length, generation.landmarks):
                self._place(course)
            yield
        finally:
            self.line.leave(course)
            self._end_all(course)
            self._parked.pop(self._courses.pop(generation), None)
            self._totals.request_ended(generation)
            self.release()

    def release(self) -> None:
        """Call it after an actor's news."""
        for course in self.line.released():
            self._place(course)

    def receive(self, sender: str, message: StepMessage) -> None:
        for tokens in message.tokens:
            if attempt := self._attempts.get(tokens.request_id):
                self._tokens_came(attempt, sender, tokens)
            elif not tokens.finish_reason:  # perhaps our Abort was lost with a link
                self._send(sender, Abort(tokens.request_id))
        for request_id in message.dropped:
            if attempt := self._attempts.get(request_id):
                self._end(attempt, abort=False)
                self._resume(attempt.course)
        for move in message.moves:
            if attempt := self._attempts.get(move.request_id):
                self._move(attempt, move)
        if message.trial in self._attempts:
            self._attempts[message.trial].on_trial = True
            self._send(sender, Trial(message.trial, begins=True))
        elif message.trial:
            self._send(sender, Abort(message.trial))

    def lost(self, actor: str) -> None:
        load = self._router.loads[actor]
        self._router.remove(actor)
        attempts = self._attempts.values()
        for attempt in [a for a in attempts if load in (a.decode, a.route and a.route.prefill)]:
            course = attempt.course
            course.crashes += 1
            course.crashes_alone += attempt.on_trial
            if course.crashes_alone == _GUILTY_AT:
                self._fail(course, CrashesActors("the request crashed actors while it ran alone"))
            elif course.crashes == SUSPECT_AT:
                self._end_all(course)
                self._resume(course)
            elif attempt.decode is load:
                self._end(attempt)
                self._resume(course)
        self.release()

    def unpark(self, fault: str | None = None) -> None:
        """Call it now and then. `fault` is why no actor can be started."""
        for course, since in list(self._parked.items()):
            self._place(course)
            if course in self._parked and (fault or self._clock() - since > PATIENCE_SECONDS):
                self._fail(
                    course, Unavailable(f"no decode actor is available: {fault or 'none came'}")
                )

    def _place(self, course: _Course) -> None:
        generation, router = course.generation, self._router
        suspect, landmarks = course.crashes >= SUSPECT_AT, generation.landmarks
        try:
            decode = router.decode_for(generation.request.max_length, landmarks)
            prefill = None if suspect else router.prefill_for(generation.length, landmarks)
        except Exception:
            logger.exception("the router failed")
            self._fail(course, Unavailable("the request could not be routed"))
            return
        if decode is None and router.serving["decode"]:
            self._fail(course, Unavailable("no decode actor has a pool that large any more"))
        elif decode is None:
            self._parked.setdefault(course, self._clock())
        else:
            self._parked.pop(course, None)
            self._submit(course, decode, prefill)

    def _submit(
        self, course: _Course, decode: Load, source: Load | None, continues: str | None = None
    ) -> None:
        request = course.generation.next_attempt(f"{self._id}-{next(self._numbers)}", self._id)
        prefill, landmarks = None if continues else source, course.generation.landmarks
        route = self._router.enter(decode, prefill, len(request.tokens), landmarks)
        attempt = _Attempt(request.id, course, decode, route)
        self._attempts[request.id] = attempt
        course.attempts.append(attempt)
        endpoint = source.info.endpoint if source else None
        self._send(decode.id, Submit(request, endpoint, continues, course.crashes >= SUSPECT_AT))

    def _tokens_came(self, attempt: _Attempt, sender: str, tokens: Tokens) -> None:
        course = attempt.course
        new = course.generation.receive(tokens)
        if new is None:
            self._end_all(course)
            self._resume(course)
            return
        self._dequeue(attempt)
        self._totals.tokens_came(course.generation, new)
        attempt.made += new
        if tokens.finish_reason:
            self._end(attempt, abort=sender != attempt.decode.id)
            self._end_all(course)
        elif attempt.on_trial and attempt.made >= _TRIAL_TOKENS:
            attempt.on_trial, course.crashes, course.crashes_alone = False, 0, 0
            self._send(sender, Trial(attempt.id, begins=False))

    def _move(self, attempt: _Attempt, move: Move) -> None:
        course, generation = attempt.course, attempt.course.generation
        if move.target:
            target = self._router.loads.get(move.target)
        else:
            target = self._router.decode_for(generation.request.max_length, generation.landmarks)
        if (
            target not in self._router.serving["decode"]
            or target is attempt.decode
            or target.info.endpoint.pool_tokens < generation.request.max_length
            or len(course.attempts) > 1
            or course.crashes >= SUSPECT_AT
        ):
            return
        if move.is_running:
            self._submit(course, target, attempt.decode, attempt.id)
        else:
            self._end(attempt)
            prefill = self._router.prefill_for(generation.length, generation.landmarks)
            self._submit(course, target, prefill)

    def _resume(self, course: _Course) -> None:
        if not course.attempts:
            self._totals.replayed()
            self._place(course)

    def _fail(self, course: _Course, error: Refusal) -> None:
        self._end_all(course)
        self._parked.pop(course, None)
        course.generation.fail(error)

    def _dequeue(self, attempt: _Attempt) -> None:
        if attempt.route:
            self._router.leave(attempt.route)
            attempt.route = None

    def _end(self, attempt: _Attempt, abort: bool = True) -> None:
        self._dequeue(attempt)
        del self._attempts[attempt.id]
        attempt.course.attempts.remove(attempt)
        if abort and attempt.decode.id in self._router.loads:
            self._send(attempt.decode.id, Abort(attempt.id))

    def _end_all(self, course: _Course) -> None:
        while course.attempts:
            self._end(course.attempts[0])
