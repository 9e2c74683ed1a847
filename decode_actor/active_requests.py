"""The requests that a decode actor runs, by id, and the ways in which they leave it."""

from collections import defaultdict
from collections.abc import Iterable

from tandem.core.event_sender import EventSender
from tandem.core.messages import MigrationRequest, StepMessage
from tandem.engine.engine import GeneratedTokens, send_tokens
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.engine.sequence import Sequence


class ActiveRequests(dict[str, Sequence]):
    def __init__(self, scheduler: Scheduler, outbox: EventSender) -> None:
        self._scheduler = scheduler
        self._outbox = outbox

    def send(self, generated: GeneratedTokens) -> None:
        send_tokens(self._outbox, generated)
        for _, tokens in generated:
            if tokens.finish_reason:
                self.end(tokens.request_id)

    def end(self, request_id: str) -> None:
        if sequence := self.pop(request_id, None):
            self._scheduler.end(sequence)

    def drop(self, sequence: Sequence) -> None:
        """Gives a request back to its ingress, which resumes it on some actor."""
        request = sequence.request
        self.end(request.id)
        self._outbox.to_ingress(request.ingress, StepMessage(dropped=(request.id,)))

    def request_migrations(self, migrations: Iterable[MigrationRequest]) -> None:
        by_ingress: defaultdict[str, list[MigrationRequest]] = defaultdict(list)
        for migration in migrations:
            by_ingress[self[migration.request_id].request.ingress].append(migration)
        for ingress, batch in by_ingress.items():
            self._outbox.to_ingress(ingress, StepMessage(migrations=tuple(batch)))
