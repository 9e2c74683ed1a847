"""Places an ingress's requests on actors, and brings their tokens back.

Whenever a request has no attempt left, it is submitted again with its tokens so far. No threads,
sockets or Ray.
"""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tandem.cluster.common.errors import (
    CrashesActors,
    NonFiniteLogits,
    Overloaded,
    ServingError,
    Unavailable,
)
from tandem.cluster.common.messages import SILENCE_SECONDS
from tandem.cluster.ingress.actor_load import ActorLoad
from tandem.cluster.ingress.generation import Generation
from tandem.cluster.ingress.request_limit import RequestLimit
from tandem.cluster.ingress.request_queue import RequestQueue
from tandem.cluster.ingress.request_state import Attempt, RequestState
from tandem.cluster.ingress.request_stats import RequestStats
from tandem.cluster.ingress.router import Router
from tandem.core.messages import (
    Abort,
    IngressMessage,
    LossCause,
    MigrationRequest,
    SetQuarantine,
    StepMessage,
    Submit,
)
from tandem.core.output_tokens import Tokens

logger = logging.getLogger(__name__)

DECODE_WAIT_SECONDS = 300.0  # for a decode actor to come; a large model takes minutes to load
OUTDATED = "the weights or the adapter were replaced before the request finished; send it again"


class Dispatcher:
    def __init__(
        self,
        ingress_id: str,
        router: Router,
        send: Callable[[str, IngressMessage], None],
        stats: RequestStats,
        max_requests: int,
        clock: Callable[[], float],
    ) -> None:
        self._id = ingress_id
        self._router = router
        self._send = send
        self._stats = stats
        self._limit = RequestLimit(max_requests)
        self._clock = clock

        self._preparing = 0  # requests that are being parsed or tokenized
        self._reserved: set[Generation] = set()  # choices that have room, and are yet to start
        self._requests: dict[Generation, RequestState] = {}
        # A request that has not ended is in one of the next three.
        self.queue: RequestQueue[RequestState] = RequestQueue(router)
        self._unplaced: dict[RequestState, float] = {}  # no decode actor has served since that time
        self._attempts: dict[str, Attempt] = {}
        self._attempt_numbers = itertools.count()
        self._closed: ServingError | None = None
        self.weight_version = 0  # of every request that has room, and has not failed

    # For the HTTP routes.

    def require_room(self, choices: int, address: str = "", user: str | None = None) -> None:
        """Each choice counts as a request."""
        if not self._limit.has_room(address, user, choices):
            self._stats.record_rejection()
            raise Overloaded(
                f"{self._limit.in_flight:,} requests are in flight, and {choices:,} more would "
                f"pass the {self._limit.limit:,} of --max-num-queued-reqs; try again later"
            )

    @contextmanager
    def preparing(self, address: str = "") -> Iterator[None]:
        """A request counts as in flight while it is parsed and tokenized."""
        self.require_room(1, address)
        self._preparing += 1
        self._limit.add(address, None, 1)
        try:
            yield
        finally:
            self._preparing -= 1
            self._limit.add(address, None, -1)

    @contextmanager
    def reserving(self, generations: Sequence[Generation]) -> Iterator[None]:
        """Keeps room for each of a request's choices until it runs, or until the block ends."""
        client = generations[0].request.client
        self.require_room(len(generations), *client)
        self._reserved.update(generations)
        self._limit.add(*client, len(generations))
        for generation in generations if self._closed else ():
            generation.error = self._closed
        try:
            yield
        finally:
            self._limit.add(*client, -len(self._reserved.intersection(generations)))
            self._reserved.difference_update(generations)

    @contextmanager
    def running(self, generation: Generation) -> Iterator[None]:
        """Runs a request for the length of the block. However that ends, its KV is released."""
        request, hashes = generation.request, generation.prefix_hashes
        self._limit.add(*request.client, generation not in self._reserved)
        self._reserved.discard(generation)
        state = self._requests[generation] = RequestState(generation)
        self._stats.record_start(generation)
        try:
            if error := generation.error or self._closed:
                generation.fail(error)
            elif self.queue.enqueue_if_busy(state, request, generation.length, hashes):
                self.place_queued()
            else:
                self._place(state)
            yield
        finally:
            self.queue.remove(state)
            self._end_attempts(state)
            self._unplaced.pop(self._requests.pop(generation), None)
            self._limit.add(*request.client, -1)
            self._stats.record_finish(generation)
            self.place_queued()

    # For the cluster client.

    @property
    def unfinished(self) -> int:
        """Requests that still need an actor. One that only waits for its client does not."""
        return self._preparing + self.generating

    @property
    def generating(self) -> int:
        running = sum(not generation.finish_reason for generation in self._requests)
        return len(self._reserved) + running

    def close(self, reason: ServingError) -> None:
        """Ends every request, and those that come until `reopen`."""
        self._closed = reason
        for generation in self._reserved:  # or a reply's later choices would have other weights
            generation.error = reason
        for state in self._requests.values():
            self.queue.remove(state)
            self._fail(state, reason)

    def reopen(self, weight_version: int) -> None:
        self._closed, self.weight_version = None, weight_version

    def place_queued(self) -> None:
        """Call it whenever a prefill actor may have room again."""
        for state in self.queue.dequeue_ready():
            self._place(state)

    def retry_unplaced(self, start_error: str | None = None) -> None:
        """Call it now and then. `start_error` is why no actor can be started."""
        for state, since in list(self._unplaced.items()):
            self._place(state)
            is_hopeless = start_error or self._clock() - since > DECODE_WAIT_SECONDS
            if state in self._unplaced and is_hopeless:
                reason = start_error or "none came"
                self._fail(state, Unavailable(f"no decode actor is available: {reason}"))

    def receive(self, sender: str, message: StepMessage) -> None:
        for event in message.events:
            if attempt := self._attempts.get(event.request_id):
                self._stats.record_event(attempt.state.generation, sender, event)
        for tokens in message.tokens:
            if attempt := self._attempts.get(tokens.request_id):
                self._on_message_tokens(attempt, sender, tokens)
            elif not tokens.finish_reason:  # perhaps our Abort was lost with a connection
                self._send(sender, Abort(tokens.request_id))
        for request_id in message.dropped:
            if attempt := self._attempts.get(request_id):
                self._end_attempt(attempt, abort=False)
                self._replay(attempt.state)
        for request_id in message.outdated:
            if attempt := self._attempts.get(request_id):
                self._fail(attempt.state, Unavailable(OUTDATED))
        for migration in message.migrations:
            if attempt := self._attempts.get(migration.request_id):
                self._migrate(attempt, migration)
        if message.quarantined in self._attempts:
            self._attempts[message.quarantined].is_quarantined = True
            self._send(sender, SetQuarantine(message.quarantined, begins=True))
        elif message.quarantined:
            self._send(sender, Abort(message.quarantined))

    def actor_lost(self, actor: str, cause: LossCause) -> int:
        """An attention group takes the others of its actor with it, but a crash counts only
        against its own requests. Returns the number of requests that are replayed."""
        load, replays = self._router.loads[actor], 0
        lost = [load, *load.siblings]
        for group in lost:
            self._router.remove(group.id)
        busy = [group for group in lost if group.requests or group.attempts]
        # A request that came to an actor that was silent already cannot be to blame.
        lost_at = self._clock() - (SILENCE_SECONDS - 1) * (cause == "silence")
        affected = {each.state: each for each in self._attempts.values() if each.depends_on(lost)}
        for state, attempt in affected.items():
            was_suspect = state.is_suspect
            if attempt.began <= lost_at:
                attempt.record_loss(cause == "crash" and attempt.depends_on([load]), busy)
            if state.is_guilty:
                self._fail(state, CrashesActors("the request crashed actors while it ran alone"))
            elif state.is_suspect and not was_suspect:
                self._end_attempts(state)
                replays += self._replay(state)
            elif ended := [each for each in state.attempts if each.decode in lost]:
                for each in ended:  # two, if it was migrating between the groups
                    self._end_attempt(each)
                replays += self._replay(state)
        self.place_queued()
        return replays

    # Starting attempts.

    def _place(self, state: RequestState) -> None:
        generation, router = state.generation, self._router
        hashes, max_length = generation.prefix_hashes, generation.request.max_length
        adapter = generation.request.adapter
        try:
            if state.is_suspect:
                decode, prefill = router.pick_for_quarantine(max_length, hashes), None
            else:
                decode, prefill = router.place(generation.length, max_length, hashes, adapter)
        except Exception:
            logger.exception("the router failed")
            self._fail(state, Unavailable("the request could not be routed"))
            return
        if decode is None and any(not load.info.group for load in router.serving["decode"]):
            self._fail(state, Unavailable("no decode actor has a pool that large any more"))
        elif decode is None:
            self._unplaced.setdefault(state, self._clock())
        else:
            self._unplaced.pop(state, None)
            self._submit(state, decode, prefill)

    def _replay(self, state: RequestState) -> bool:
        """Returns False if the request still has another attempt, and so needs no replay."""
        if state.attempts:
            return False
        self._stats.record_replay(state.generation)
        self._place(state)
        return True

    def _migrate(self, attempt: Attempt, migration: MigrationRequest) -> None:
        state, generation, router = attempt.state, attempt.state.generation, self._router
        request = generation.request
        if migration.target:
            target = router.loads.get(migration.target)
        else:
            target = router.pick_decode(
                request.max_length, generation.prefix_hashes, request.adapter
            )
        if (
            target not in router.serving["decode"]
            or target is attempt.decode
            or target.info.endpoint.longest_request < request.max_length
            or len(state.attempts) > 1
            or state.is_suspect
        ):
            return
        if migration.is_running and target.shares_kv_with(attempt.decode):
            self._submit(state, target, attempt.decode, attempt.id)
        else:  # the target computes all its KV
            self._end_attempt(attempt)
            prefill = router.pick_prefill(
                generation.length, generation.prefix_hashes, target, request.adapter
            )
            self._submit(state, target, prefill)

    def _submit(
        self,
        state: RequestState,
        decode: ActorLoad,
        source: ActorLoad | None,  # of its KV: a prefill actor, or the decode actor that it leaves
        continues: str | None = None,  # in a migration, the attempt that runs there
    ) -> None:
        generation, prefill = state.generation, None if continues else source
        request = generation.next_attempt(f"{self._id}-{next(self._attempt_numbers)}", self._id)
        route = self._router.add_route(
            decode, prefill, len(request.tokens), generation.prefix_hashes, request.adapter
        )
        attempt = Attempt(request.id, state, decode, route, self._clock())
        is_new = len(request.tokens) == request.prompt_length
        attempt.holds_first_token = bool(prefill) and is_new and self._router.places_by_cost
        self._attempts[request.id] = attempt
        state.attempts.append(attempt)
        decode.attempts += 1
        endpoint = source.info.endpoint if source else None
        cached_on = self._router.find_prefix_source(generation.prefix_hashes, decode, prefill)
        submit = Submit(
            request, endpoint, continues, state.is_suspect, cached_on, self.weight_version
        )
        self._stats.record_submit(generation, decode.id, submit)
        self._send(decode.id, submit)

    # Following and ending them.

    def _on_message_tokens(self, attempt: Attempt, sender: str, tokens: Tokens) -> None:
        """A hand-off to an actor that runs prompts takes up to two of its long steps. So that this
        is no gap in the stream, the first token waits for the second."""
        if attempt.holds_first_token and not tokens.index and not tokens.finish_reason:
            self._remove_route(attempt)
            if sender == attempt.decode.id:  # whose copy the later tokens are sure to follow from
                attempt.first_token = tokens
            return
        first, attempt.first_token, attempt.holds_first_token = attempt.first_token, None, False
        if first:
            self._on_tokens(attempt, sender, first)
        if attempt.id in self._attempts:
            self._on_tokens(attempt, sender, tokens)

    def _on_tokens(self, attempt: Attempt, sender: str, tokens: Tokens) -> None:
        if tokens.finish_reason == "non_finite":
            self._on_non_finite(attempt, tokens)
            return
        state = attempt.state
        new = state.generation.receive(tokens)
        if new is None:  # they contradict what the client has
            self._end_attempts(state)
            self._replay(state)
            return
        self._remove_route(attempt)
        self._stats.record_tokens(state.generation, new)
        attempt.record_tokens(new)
        if tokens.finish_reason:
            self._end_attempt(attempt, abort=sender != attempt.decode.id)
            self._end_attempts(state)
        elif attempt.is_quarantined and attempt.leave_quarantine_if_due():
            self._send(sender, SetQuarantine(attempt.id, begins=False))

    def _on_non_finite(self, attempt: Attempt, tokens: Tokens) -> None:
        """The client gets the tokens before the placeholder, and then the error."""
        generation, count = attempt.state.generation, len(tokens.ids) - 1
        kept = replace(tokens, ids=tokens.ids[:count], logprobs=tokens.logprobs[:count])
        new = generation.receive(replace(kept, tops=tokens.tops[:count], finish_reason=None))
        self._stats.record_tokens(generation, new or 0)
        self._stats.record_non_finite()
        error = NonFiniteLogits(
            f"the model's logits were not finite at output token {tokens.index + count + 1:,}; "
            "its activations may have overflowed"
        )
        self._fail(attempt.state, error)

    def _fail(self, state: RequestState, error: ServingError) -> None:
        self._end_attempts(state)
        self._unplaced.pop(state, None)
        state.generation.fail(error)

    def _end_attempts(self, state: RequestState) -> None:
        while state.attempts:
            self._end_attempt(state.attempts[0])

    def _end_attempt(self, attempt: Attempt, abort: bool = True) -> None:
        self._remove_route(attempt)
        del self._attempts[attempt.id]
        attempt.state.attempts.remove(attempt)
        attempt.decode.attempts -= 1
        if abort and attempt.decode.id in self._router.loads:
            self._send(attempt.decode.id, Abort(attempt.id))

    def _remove_route(self, attempt: Attempt) -> None:
        if attempt.route:
            self._router.remove_route(attempt.route)
            attempt.route = None
