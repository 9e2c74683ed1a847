"""Runs prompts for decode actors, and offers each chunk's blocks while the next one computes."""

from typing import assert_never

from tandem.core.event_sender import EventSender
from tandem.core.messages import (
    Abort,
    MigrateRequests,
    PeerLost,
    SetQuarantine,
    StepMessage,
    Submit,
)
from tandem.core.request_events import Scheduled
from tandem.engine.engine import Engine, send_tokens
from tandem.kvtransfer.kv_sender import KVSender, SendJob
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


class PrefillRole:
    def __init__(
        self,
        engine: Engine,
        outbox: Outbox,
        kv_sender: KVSender,
        puller: PrefixPuller | None = None,
    ) -> None:
        self._puller = puller
        self._engine = engine
        self._scheduler = engine.scheduler
        self._events = EventSender(outbox, kv_sender.clock)
        self._kv_sender = kv_sender
        self._admitted: dict[str, SendJob] = {}  # each pins its sequence until its last offer

    def handle(self, message: RoleMessage) -> None:
        """Some messages were meant for the decode role, which this actor had until just now."""
        match message:
            case Fetch():
                self._fetch(message)
            case Confirm() | Cancel() | StillWaiting() | PeerLost():
                for job in self._kv_sender.handle(message):
                    self._end(job)
            case Submit(request):
                self._events.to_ingress(request.ingress, StepMessage(dropped=(request.id,)))
            case Abort() | SetQuarantine() | MigrateRequests():
                pass  # it has no request that decodes
            case Offer() | Confirmed() | Refused() | PullDone():
                pass  # nor one that receives blocks
            case _:
                assert_never(message)

    def step(self) -> bool:
        self._kv_sender.leases.expire()
        for sequence in self._scheduler.admit():
            request = sequence.request
            job = self._admitted[request.id] = self._kv_sender.jobs[request.id]
            job.scheduled_at = self._events.clock()
            self._events.record(request.ingress, Scheduled(request.id, on_prefill_actor=True))
            self._scheduler.pin(sequence)
            self._scheduler.start(sequence)
        generated = self._engine.step()
        send_tokens(self._events, generated or [])
        self._events.send_overdue()
        for _, first in generated or []:
            job = self._admitted[first.request_id]
            self._kv_sender.hand_off(job, first.finish_reason)
            self._end(job)
        for job in self._admitted.values():
            self._kv_sender.offer_full_blocks(job, job.sequence.computed)
        return generated is not None

    def _fetch(self, fetch: Fetch) -> None:
        if fetch.request.id in self._kv_sender.jobs:
            return  # a repeat
        if fetch.continues is None:
            sequence = self._scheduler.add(fetch.request, prefill_only=True)
            if self._puller and fetch.cached_on:
                sequence.peer = PeerTier(self._puller, fetch.cached_on)
            self._kv_sender.open(fetch, sequence)
        else:
            self._kv_sender.refuse(fetch, "it is a prefill actor now")

    def _end(self, job: SendJob) -> None:
        self._scheduler.end(job.sequence)
        if self._admitted.pop(job.fetch.request.id, None):
            self._scheduler.unpin(job.sequence)
