"""Owns requests from their arrival to their last token."""

import logging

from tandem.core.messages import (
    Abort,
    ActorReport,
    Endpoint,
    PeerLost,
    Post,
    StepMessage,
    Submit,
)
from tandem.decode_actor.handoffs import Handoffs, Pulled
from tandem.engine.engine import Engine, send_tokens
from tandem.engine.sequence import Phase, Sequence
from tandem.kvtransfer.messages import Confirmed, Offer, Refused
from tandem.kvtransfer.transport import Transfers

logger = logging.getLogger(__name__)


class DecodeRole:
    def __init__(
        self,
        actor_id: str,
        engine: Engine,
        post: Post,
        transfers: Transfers,
        min_remote_prefill: int = 0,
    ) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._post = post
        self._min_remote_prefill = min_remote_prefill
        self._handoffs = Handoffs(actor_id, engine, post, transfers)
        self._sequences: dict[str, Sequence] = {}
        self._prefill_of: dict[str, Endpoint] = {}  # until a request's first admission

    def handle(self, message: object) -> None:
        match message:
            case Submit(request, prefill):
                self._sequences[request.id] = self._scheduler.add(request)
                if prefill:
                    self._prefill_of[request.id] = prefill
            case Abort(request_id):
                self._abort(request_id)
            case Offer() | Pulled() | Confirmed() | Refused():
                self._handoffs.handle(message)
                sequence = self._sequences.get(message.request_id)
                if sequence and sequence.phase is Phase.DONE:  # at its first token
                    del self._sequences[message.request_id]
            case PeerLost(peer):
                self._peer_lost(peer)
            case _:
                logger.warning("a decode actor has no use for %s", type(message).__name__)

    def step(self) -> bool:
        for sequence in self._scheduler.admit():
            prefill = self._prefill_of.pop(sequence.request.id, None)
            uncached = len(sequence.tokens) - sequence.computed
            if prefill and uncached >= self._min_remote_prefill:
                self._handoffs.begin(sequence, prefill)
            else:
                self._scheduler.start(sequence)
        made = self._engine.step()
        send_tokens(self._post, made or [])
        for _, tokens in made or []:
            if tokens.finish_reason:
                del self._sequences[tokens.request_id]
        return made is not None

    def report(self) -> ActorReport:
        return self._engine.report(self._handoffs.bytes_received)

    def _abort(self, request_id: str) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self._prefill_of.pop(request_id, None)
            self._scheduler.end(sequence)
            self._handoffs.cancel(request_id)

    def _peer_lost(self, peer: str) -> None:
        self._handoffs.peer_lost(peer)
        self._prefill_of = {i: there for i, there in self._prefill_of.items() if there.id != peer}
        orphans = tuple(i for i, s in self._sequences.items() if s.request.ingress == peer)
        for request_id in orphans:
            self._abort(request_id)
        if orphans:
            self._post.to_ingress(peer, StepMessage(dropped=orphans))
