"""The decode role: it owns a request from its arrival to its last token, or until it migrates."""

from typing import assert_never

from tandem.core.event_sender import EventSender
from tandem.core.messages import (
    Abort,
    Endpoint,
    MigrateRequests,
    PeerLost,
    SetQuarantine,
    StepMessage,
    Submit,
)
from tandem.core.request_events import Preempted, Scheduled
from tandem.decode_actor.active_requests import ActiveRequests
from tandem.decode_actor.kv_receiver import KVReceiver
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
    Outbox,
    PullDone,
    Refused,
    RoleMessage,
    StillWaiting,
)
from tandem.kvtransfer.peer_tier import PeerTier, PrefixPuller
from tandem.kvtransfer.transports.base import Transfers


class DecodeRole:
    def __init__(
        self,
        actor_id: str,
        engine: Engine,
        outbox: Outbox,
        transfers: Transfers,
        kv_sender: KVSender,
        min_remote_prefill: int = 0,
        puller: PrefixPuller | None = None,
    ) -> None:
        self._puller = puller
        self._engine = engine
        self._scheduler = engine.scheduler
        self._events = events = EventSender(outbox, kv_sender.clock)
        self._kv_sender = kv_sender
        self._min_remote_prefill = min_remote_prefill
        self._prefill_of: dict[str, Endpoint] = {}  # until a request's first admission
        self.requests = ActiveRequests(engine.scheduler, events)
        self.kv_receiver = KVReceiver(actor_id, engine, outbox, transfers, self.requests, events)
        self._migrations = Migrations(engine.scheduler, kv_sender, self.requests)
        self._quarantine = Quarantine(engine.scheduler, events)
        engine.scheduler.on_preempt = lambda sequence: events.record(
            sequence.request.ingress, Preempted(sequence.request.id)
        )

    def handle(self, message: RoleMessage) -> None:
        match message:
            case Submit():
                self._submit(message)
            case Abort(request_id):
                self._abort(request_id)
            case Offer() | PullDone() | Confirmed() | Refused():
                self.kv_receiver.handle(message)
            case MigrateRequests():
                self._migrations.request(message)
            case Fetch():
                self._migrations.fetch(message)
            case Confirm() | Cancel() | StillWaiting():
                self._kv_sender.handle(message)
            case SetQuarantine():
                self._quarantine.handle(message)
            case PeerLost(peer):
                self._kv_sender.handle(message)
                self._peer_lost(peer)
            case _:
                assert_never(message)

    def step(self) -> bool:
        self._kv_sender.leases.expire()
        self._migrations.step()
        self._quarantine.step()
        for sequence in self._scheduler.admit():
            prefill = self._prefill_of.pop(sequence.request.id, None)
            if sequence is self._quarantine.current:
                self._quarantine.announce()
            elif prefill and self._should_prefill_remotely(sequence):
                own = self._puller.endpoint if self._puller else None
                self.kv_receiver.begin(sequence, prefill, own=own)
            else:
                self._scheduler.start(sequence)
                self._events.record(sequence.request.ingress, Scheduled(sequence.request.id))
        generated = self._engine.step()
        self.requests.send(self.kv_receiver.filter_confirmed(generated or []))
        self._events.send_overdue()
        return generated is not None

    def resend(self) -> None:
        """Asks again for what it waits for, in case a connection has failed."""
        self.kv_receiver.resend()
        self._quarantine.announce()

    def _should_prefill_remotely(self, sequence: Sequence) -> bool:
        """The vision tower takes long even for a picture of few tokens."""
        is_long = len(sequence.tokens) - sequence.computed >= self._min_remote_prefill
        return is_long or sequence.request.has_pictures_from(sequence.computed + 1)

    def _submit(self, submit: Submit) -> None:
        request = submit.request
        if request.id in self.requests:
            return  # a repeat
        if submit.suspect:
            self.requests[request.id] = self._quarantine.add(request)
        elif submit.source and submit.continues:
            if sequence := self._scheduler.admit_now(request):
                self.requests[request.id] = sequence
                self.kv_receiver.begin(sequence, submit.source, submit.continues)
            else:
                self._events.to_ingress(request.ingress, StepMessage(dropped=(request.id,)))
        else:
            has_begun = len(request.tokens) > request.prompt_length
            sequence = self.requests[request.id] = self._scheduler.add(request, resumed=has_begun)
            if self._puller and submit.cached_on:
                sequence.peer = PeerTier(self._puller, submit.cached_on)
            if submit.source:
                self._prefill_of[request.id] = submit.source

    def _abort(self, request_id: str) -> None:
        self._prefill_of.pop(request_id, None)
        self.requests.end(request_id)
        self.kv_receiver.cancel(request_id)

    def _peer_lost(self, peer: str) -> None:
        self.kv_receiver.peer_lost(peer)
        self._prefill_of = {r: actor for r, actor in self._prefill_of.items() if actor.id != peer}
        for orphan in [s for s in self.requests.values() if s.request.ingress == peer]:
            self._abort(orphan.request.id)
            self.requests.drop(orphan)
