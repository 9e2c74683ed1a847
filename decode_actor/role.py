"""Owns requests from their arrival to their last token, or until they move on."""

from tandem.core.messages import (
    Abort,
    Endpoint,
    IngressSender,
    MigrateRequests,
    PeerLost,
    SetQuarantine,
    StepMessage,
    Submit,
)
from tandem.decode_actor.active_requests import ActiveRequests
from tandem.decode_actor.kv_receiver import KVReceiver, Pulled
from tandem.decode_actor.migrations import Migrations
from tandem.decode_actor.quarantine import Quarantine
from tandem.engine.engine import Engine
from tandem.engine.sequence import Sequence
from tandem.kvtransfer.kv_sender import KVSender
from tandem.kvtransfer.messages import (
    Cancel,
    Confirm,
    Confirmed,
    Fetch,
    Offer,
    Refused,
    StillWaiting,
)
from tandem.kvtransfer.transports.base import Transfers


class DecodeRole:
    def __init__(
        self,
        actor_id: str,
        engine: Engine,
        mailbox: IngressSender,
        transfers: Transfers,
        kv_sender: KVSender,
        min_remote_prefill: int = 0,
    ) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._mailbox = mailbox
        self._kv_sender = kv_sender
        self._min_remote_prefill = min_remote_prefill
        self._prefill_of: dict[str, Endpoint] = {}  # until a request's first admission
        self.requests = ActiveRequests(engine.scheduler, mailbox)
        self.handoffs = KVReceiver(actor_id, engine, mailbox, transfers, self.requests)
        self._migrations = Migrations(engine.scheduler, kv_sender, self.requests)
        self._quarantine = Quarantine(engine.scheduler, mailbox)

    def handle(self, message: object) -> None:
        match message:
            case Submit(request) if request.id not in self.requests:
                self._submit(message)
            case Abort(request_id):
                self._abort(request_id)
            case Offer() | Pulled() | Confirmed() | Refused():
                self.handoffs.handle(message)
            case MigrateRequests():
                self._migrations.shed(message)
            case Fetch():
                self._migrations.fetch(message)
            case Confirm() | Cancel() | StillWaiting():
                self._kv_sender.handle(message)
            case SetQuarantine():
                self._quarantine.handle(message)
            case PeerLost(peer):
                self._kv_sender.handle(message)
                self._peer_lost(peer)

    def step(self) -> bool:
        self._kv_sender.leases.expire()
        self._migrations.step()
        self._quarantine.step()
        for sequence in self._scheduler.admit():
            prefill = self._prefill_of.pop(sequence.request.id, None)
            if sequence is self._quarantine.current:
                self._quarantine.announce()
            elif prefill and self._is_worth_sending(sequence):
                self.handoffs.begin(sequence, prefill)
            else:
                self._scheduler.start(sequence)
        made = self._engine.step()
        self.requests.send(self.handoffs.passing(made or []))
        return made is not None

    def resend(self) -> None:
        """Asks again for what it waits for, in case a link has failed."""
        self.handoffs.resend()
        self._quarantine.announce()

    def _is_worth_sending(self, sequence: Sequence) -> bool:
        """The tower takes long even for a picture of few tokens."""
        is_long = len(sequence.tokens) - sequence.computed >= self._min_remote_prefill
        return is_long or sequence.request.has_pictures_from(sequence.computed + 1)

    def _submit(self, order: Submit) -> None:
        request = order.request
        if order.suspect:
            self.requests[request.id] = self._quarantine.add(request)
        elif order.source and order.continues:
            if sequence := self._scheduler.admit_now(request):
                self.requests[request.id] = sequence
                self.handoffs.begin(sequence, order.source, order.continues)
            else:
                self._mailbox.to_ingress(request.ingress, StepMessage(dropped=(request.id,)))
        else:
            has_begun = len(request.tokens) > request.prompt_length
            self.requests[request.id] = self._scheduler.add(request, resumed=has_begun)
            if order.source:
                self._prefill_of[request.id] = order.source

    def _abort(self, request_id: str) -> None:
        self._prefill_of.pop(request_id, None)
        self.requests.end(request_id)
        self.handoffs.cancel(request_id)

    def _peer_lost(self, peer: str) -> None:
        self.handoffs.peer_lost(peer)
        self._prefill_of = {i: there for i, there in self._prefill_of.items() if there.id != peer}
        for orphan in [s for s in self.requests.values() if s.request.ingress == peer]:
            self._abort(orphan.request.id)
            self.requests.drop(orphan)
