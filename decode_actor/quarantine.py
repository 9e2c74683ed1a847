"""Runs requests that may be what crashes actors: one at a time, while all others pause.

The ingress is told before a request runs alone, so it knows whom to blame if this actor dies.
"""

from collections import deque

from tandem.core.event_sender import EventSender
from tandem.core.messages import SetQuarantine, StepMessage
from tandem.core.request import Request
from tandem.core.request_events import Scheduled
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.engine.sequence import Sequence, SequenceStatus


class Quarantine:
    def __init__(self, scheduler: Scheduler, outbox: EventSender) -> None:
        self._scheduler = scheduler
        self._outbox = outbox
        self._next: deque[Sequence] = deque()  # with no blocks, which the current one may need
        self.current: Sequence | None = None

    def add(self, request: Request) -> Sequence:
        self._next.append(Sequence(request, list(request.tokens), resumed=True))
        return self._next[-1]

    def step(self) -> None:
        while (self.current is None or self.current.status is SequenceStatus.DONE) and self._next:
            self.current = self._next.popleft()
            if self.current.status is SequenceStatus.WAITING:
                self._scheduler.waiting.add(self.current)

    def announce(self) -> None:
        """Tells the ingress if the current request has its blocks and is ready to run."""
        if self.current and self.current.status is SequenceStatus.RESERVED:
            request = self.current.request
            self._outbox.to_ingress(request.ingress, StepMessage(quarantined=request.id))

    def handle(self, message: SetQuarantine) -> None:
        sequence = self.current
        if sequence is None or sequence.request.id != message.request_id:
            return
        if not message.begins:
            self.current = self._scheduler.solo = None
        elif sequence.status is SequenceStatus.RESERVED:
            self._scheduler.solo = sequence
            self._scheduler.start(sequence)
            self._outbox.record(sequence.request.ingress, Scheduled(sequence.request.id))
