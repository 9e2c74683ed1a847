"""The receiving side of hand-offs: from reserved blocks to a sequence that can run.

Whatever goes wrong, the sequence keeps the blocks that were confirmed, and this actor computes the
rest of the prompt itself.
"""

import logging
from collections import Counter
from dataclasses import dataclass, field

from tandem.core.errors import TandemError
from tandem.core.messages import Endpoint, Post, Tokens
from tandem.engine.engine import Engine, send_tokens
from tandem.engine.sequence import Phase, Sequence
from tandem.kvtransfer.messages import Cancel, Confirm, Confirmed, Offer, Prefill, Refused
from tandem.kvtransfer.record import HandoffRecord
from tandem.kvtransfer.transport import Transfers, Transport

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pulled:
    """From this actor's transfer thread to its engine thread."""

    request_id: str
    lease: int
    error: str | None


@dataclass
class _Handoff:
    sequence: Sequence
    prefill: str
    transport: Transport
    offers: dict[int, Offer] = field(default_factory=dict)  # by lease, until they are confirmed
    pulls: int = 0  # under way; each pins the sequence
    given_up: bool = False


class Handoffs:
    def __init__(self, actor_id: str, engine: Engine, post: Post, transfers: Transfers) -> None:
        self._id = actor_id
        self._engine = engine
        self._scheduler = engine.scheduler
        self._post = post
        self._transfers = transfers
        self._open: dict[str, _Handoff] = {}
        self.bytes_received = Counter({transport.name: 0 for transport in transfers.transports})

    def begin(self, sequence: Sequence, prefill: Endpoint) -> None:
        """Asks a prefill actor to fill a reserved sequence's blocks."""
        request = sequence.request
        try:
            self._engine.fingerprint.require_same(prefill.fingerprint)
            transport = self._transfers.reaching(prefill)
            if transport is None:
                raise TandemError("no transport reaches it")
        except TandemError as error:
            self._note_failure(request.id, prefill.id, str(error))
            self._scheduler.start(sequence)
            return
        self._open[request.id] = _Handoff(sequence, prefill.id, transport)
        has_blocks = sequence.computed // self._scheduler.limits.block_size
        self._post.to_actor(prefill.id, Prefill(request, self._id, has_blocks, transport.name))

    def handle(self, message: Offer | Pulled | Confirmed | Refused) -> None:
        handoff = self._open.get(message.request_id)
        if handoff is None:
            return
        if isinstance(message, Pulled):
            self._pulled(handoff, message)
        elif handoff.given_up:
            return
        elif isinstance(message, Offer):
            self._offered(handoff, message)
        elif isinstance(message, Confirmed):
            self._confirmed(handoff, message)
        else:
            self._fail(handoff, message.reason)

    def cancel(self, request_id: str) -> None:
        """For a sequence that has ended."""
        if handoff := self._open.get(request_id):
            self._give_up(handoff)

    def peer_lost(self, peer: str) -> None:
        for handoff in [h for h in self._open.values() if h.prefill == peer]:
            self._fail(handoff, "it is gone")
        for transport in self._transfers.transports:
            transport.disconnect(peer)

    def _offered(self, handoff: _Handoff, offer: Offer) -> None:
        sequence = handoff.sequence
        if offer.record is not None:
            try:
                record = HandoffRecord.unpack(offer.record, self._engine.fingerprint)
            except TandemError as error:
                self._fail(handoff, str(error))
                return
            self._adopt(sequence, record)
            if record.finish_reason:
                self._scheduler.counters.handoffs += 1
                self._scheduler.end(sequence)
                self._give_up(handoff)
                return
        blocks = sequence.blocks[offer.blocks.start : offer.blocks.stop]

        def pull() -> None:
            fault = None
            try:
                handoff.transport.pull(handoff.prefill, offer.ticket, blocks)
            except Exception as error:  # the engine thread must hear of it, to drop the pin
                fault = f"the copy failed: {error}"
            self._post.to_actor(self._id, Pulled(offer.request_id, offer.lease, fault))

        handoff.offers[offer.lease] = offer
        handoff.pulls += 1
        self._scheduler.pin(sequence)
        self._transfers.in_background(pull)

    def _adopt(self, sequence: Sequence, record: HandoffRecord) -> None:
        """Takes over the sender's tokens. They go to the ingress again, in case the sender's own
        message comes after our next one, or never."""
        request = sequence.request
        index = len(sequence.tokens) - request.prompt_length
        ids = list(record.request.tokens[len(sequence.tokens) :])
        sequence.tokens += ids
        tokens = Tokens(request.id, index, ids, list(record.logprobs), record.finish_reason)
        send_tokens(self._post, [(sequence, tokens)])

    def _pulled(self, handoff: _Handoff, pulled: Pulled) -> None:
        handoff.pulls -= 1
        self._scheduler.unpin(handoff.sequence)
        if handoff.given_up:
            self._close_when_quiet(handoff)
        elif pulled.error:
            self._fail(handoff, pulled.error)
        else:
            size = len(handoff.offers[pulled.lease].blocks) * self._engine.pool.layout.block_bytes
            self.bytes_received[handoff.transport.name] += size
            self._post.to_actor(handoff.prefill, Confirm(pulled.request_id, pulled.lease, self._id))

    def _confirmed(self, handoff: _Handoff, confirmed: Confirmed) -> None:
        if not confirmed.held:
            self._fail(handoff, "its lease ran out")
            return
        offer = handoff.offers.pop(confirmed.lease)
        self._scheduler.advance(handoff.sequence, offer.computed)
        if offer.record is not None:
            self._scheduler.counters.handoffs += 1
            self._close_when_quiet(handoff)

    def _fail(self, handoff: _Handoff, reason: str) -> None:
        if not handoff.given_up:
            self._note_failure(handoff.sequence.request.id, handoff.prefill, reason)
            self._give_up(handoff)

    def _note_failure(self, request_id: str, prefill: str, reason: str) -> None:
        self._scheduler.counters.handoff_failures += 1
        logger.warning("no hand-off of %s from %s: %s", request_id, prefill, reason)

    def _give_up(self, handoff: _Handoff) -> None:
        if not handoff.given_up:
            handoff.given_up = True
            self._post.to_actor(handoff.prefill, Cancel(handoff.sequence.request.id))
            self._close_when_quiet(handoff)

    def _close_when_quiet(self, handoff: _Handoff) -> None:
        """A block has one writer, so no step may run on it while a pull could."""
        if handoff.pulls == 0:
            del self._open[handoff.sequence.request.id]
            if handoff.sequence.phase is Phase.RESERVED:
                self._scheduler.start(handoff.sequence)
