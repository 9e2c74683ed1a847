"""The requests that a decode actor answers for, and its ways of ending them."""

from collections import defaultdict
from collections.abc import Iterable

from tandem.core.messages import IngressSender, MigrationRequest, StepMessage
from tandem.engine.engine import GeneratedTokens, send_tokens
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.engine.sequence import Sequence


class ActiveRequests(dict[str, Sequence]):
    def __init__(self, scheduler: Scheduler, mailbox: IngressSender) -> None:
        self._scheduler = scheduler
        self._mailbox = mailbox

    def send(self, made: GeneratedTokens) -> None:
        send_tokens(self._mailbox, made)
        for _, tokens in made:
            if tokens.finish_reason:
                self.end(tokens.request_id)

    def end(self, request_id: str) -> None:
        if sequence := self.pop(request_id, None):
            self._scheduler.end(sequence)

    def drop(self, sequence: Sequence) -> None:
        """Leaves a request to its ingress, which sees that it goes on somewhere."""
        request = sequence.request
        self.end(request.id)
        self._mailbox.to_ingress(request.ingress, StepMessage(dropped=(request.id,)))

    def request_migrations(self, moves: Iterable[MigrationRequest]) -> None:
        by_ingress: defaultdict[str, list[MigrationRequest]] = defaultdict(list)
        for move in moves:
            by_ingress[self[move.request_id].request.ingress].append(move)
        for ingress, batch in by_ingress.items():
            self._mailbox.to_ingress(ingress, StepMessage(moves=tuple(batch)))
