"""Sends requests' events with the next tokens, so that they seldom cost a message of their own."""

from collections.abc import Callable
from dataclasses import replace

from tandem.core.messages import IngressSender, StepMessage
from tandem.core.request_events import RequestEvent

_MAX_DELAY_SECONDS = 0.1


class EventSender:
    """An IngressSender that adds the events so far to each message."""

    def __init__(self, outbox: IngressSender, clock: Callable[[], float]) -> None:
        self.clock = clock
        self._outbox = outbox
        self._unsent: dict[str, list[tuple[float, RequestEvent]]] = {}  # with times, by ingress

    def record(self, ingress: str, event: RequestEvent) -> None:
        self._unsent.setdefault(ingress, []).append((self.clock(), event))

    def to_ingress(self, ingress: str, message: StepMessage) -> None:
        if unsent := self._unsent.pop(ingress, None):
            now = self.clock()
            events = tuple(replace(event, age=event.age + now - at) for at, event in unsent)
            message = replace(message, events=events)
        self._outbox.to_ingress(ingress, message)

    def send_overdue(self) -> None:
        """Call it after each step. A request that has no tokens to send may be aborted any time."""
        for ingress, unsent in list(self._unsent.items()):
            if self.clock() - unsent[0][0] >= _MAX_DELAY_SECONDS:
                self.to_ingress(ingress, StepMessage())
