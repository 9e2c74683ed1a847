"""What a dialect implements to write a response: whole, or as server-sent events."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import add, sub
from typing import NamedTuple

from tandem.cluster.ingress.api.api_error import ApiError
from tandem.cluster.ingress.api.generate.choice import Choice
from tandem.cluster.ingress.api.generate.logprobs import TokenFormatter
from tandem.cluster.ingress.api.json_encoding import Json
from tandem.text.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class PreparedRequest:
    """A request's choices, not yet started: n for the first prompt, then n for the next."""

    id: str
    model: str
    context_length: int
    n: int
    choices: list[Choice]
    tokenizer: Tokenizer | None
    formatter: TokenFormatter
    grammar_field: str  # to blame if the grammar cannot be enforced


class Usage(NamedTuple):
    """In tokens. A prompt counts once, however many choices it has."""

    prompt: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0


class ResponseBuilder(ABC):
    """Its methods give a stream's bytes in pieces, and the event loop is shared between pieces, so
    long work gives empty ones. It must not keep the request's body: after a hang-up a builder
    stays in a reference cycle until a full collection."""

    fields: Json  # at the top of the response, wherever a stream gives that

    def __init__(self, prepared: PreparedRequest, stream: bool) -> None:
        self.id, self.n, self.choices = prepared.id, prepared.n, prepared.choices
        self.stream = stream
        firsts = self.choices[:: self.n]
        self._total = Usage(sum(choice.generation.request.prompt_length for choice in firsts))
        self._counted: dict[int, Usage] = {}  # by choice, its share of the total

    @abstractmethod
    def add(self, choice: Choice) -> Iterable[bytes]:
        """Takes the choice's next event."""

    async def finish(self) -> None:  # noqa: B027
        """Called when all choices have ended, before the client learns of it."""

    @abstractmethod
    def last_events(self) -> Iterable[bytes]: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> Iterable[bytes]:
        """They end a stream that has begun."""

    @abstractmethod
    def full_response(self) -> Json: ...

    def release(self) -> Iterator[None]:
        """Frees what it holds step by step, since that can take long for all the choices."""
        while self.choices:
            self.choices.pop()
            yield

    def usage(self, changed: Choice | None = None) -> Usage:
        """With `changed` it counts that choice alone anew; all, each time, would be quadratic."""
        for choice in [changed] if changed else self.choices:
            output = choice.generation.output
            cached = 0 if choice.index % self.n else output.prompt.cached_tokens
            now = Usage(0, cached, len(output.ids), output.reasoning_tokens)
            before, self._counted[choice.index] = self._counted.get(choice.index, Usage()), now
            self._total = Usage(*map(add, self._total, map(sub, now, before)))
        return self._total
