"""Runs requests that may be what crashes actors: one at a time, while all others pause.

The ingress hears of a trial before it begins, so it knows whom to blame if this actor dies.
"""

from collections import deque

from tandem.core.messages import IngressSender, SetQuarantine, StepMessage
from tandem.core.request import Request
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.engine.sequence import Sequence, SequenceStatus


class Quarantine:
    def __init__(self, scheduler: Scheduler, mailbox: IngressSender) -> None:
        self._scheduler = scheduler
        self._mailbox = mailbox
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
        """If the current one has its blocks and waits for the word."""
        if self.current and self.current.status is SequenceStatus.RESERVED:
            request = self.current.request
            self._mailbox.to_ingress(request.ingress, StepMessage(quarantined=request.id))

    def handle(self, trial: SetQuarantine) -> None:
        sequence = self.current
        if sequence is None or sequence.request.id != trial.request_id:
            return
        if not trial.begins:
            self.current = self._scheduler.solo = None
        elif sequence.status is SequenceStatus.RESERVED:
            self._scheduler.solo = sequence
            self._scheduler.start(sequence)
