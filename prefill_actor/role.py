"""Runs prompts for decode actors, and offers each chunk's blocks while the next one computes."""

from tandem.core.messages import IngressSender, PeerLost, StepMessage, Submit
from tandem.engine.engine import Engine, send_tokens
from tandem.kvtransfer.kv_sender import KVSender, SendJob
from tandem.kvtransfer.messages import Cancel, Confirm, Fetch, StillWaiting


class PrefillRole:
    def __init__(self, engine: Engine, mailbox: IngressSender, kv_sender: KVSender) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._mailbox = mailbox
        self._kv_sender = kv_sender
        self._admitted: dict[str, SendJob] = {}  # each pins its sequence until its last offer

    def handle(self, message: object) -> None:
        """Some messages were meant for the decode role, which this actor had until just now."""
        match message:
            case Fetch(request=request) if request.id in self._kv_sender.jobs:
                pass
            case Fetch(request=request, continues=None):
                self._kv_sender.open(message, self._scheduler.add(request, prefill_only=True))
            case Fetch():
                self._kv_sender.refuse(message, "it is a prefill actor now")
            case Submit(request):
                self._mailbox.to_ingress(request.ingress, StepMessage(dropped=(request.id,)))
            case Confirm() | Cancel() | StillWaiting() | PeerLost():
                for job in self._kv_sender.handle(message):
                    self._end(job)

    def step(self) -> bool:
        self._kv_sender.leases.expire()
        for sequence in self._scheduler.admit():
            self._admitted[sequence.request.id] = self._kv_sender.jobs[sequence.request.id]
            self._scheduler.pin(sequence)
            self._scheduler.start(sequence)
        made = self._engine.step()
        send_tokens(self._mailbox, made or [])
        for _, first in made or []:
            job = self._admitted[first.request_id]
            self._kv_sender.hand_off(job, first.finish_reason)
            self._end(job)
        for job in self._admitted.values():
            self._kv_sender.offer_full_blocks(job, job.sequence.computed)
        return made is not None

    def _end(self, job: SendJob) -> None:
        self._scheduler.end(job.sequence)
        if self._admitted.pop(job.order.request.id, None):
            self._scheduler.unpin(job.sequence)
