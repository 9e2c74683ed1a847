"""Writes the responses of completions and chats, whole or as chunks of a stream."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator

from tandem.cluster.ingress.api.api_error import ApiError
from tandem.cluster.ingress.api.generate.builder import PreparedRequest, ResponseBuilder, Usage
from tandem.cluster.ingress.api.generate.choice import Choice, Event
from tandem.cluster.ingress.api.generate.logprobs import ScoredToken, TokenFormatter
from tandem.cluster.ingress.api.json_encoding import (
    EncodedJson,
    Json,
    append_part,
    encode_json,
    json_pieces,
)
from tandem.cluster.ingress.api.openai.errors import error_body
from tandem.cluster.ingress.api.openai.protocol import ChoicesBody
from tandem.cluster.ingress.generation import BATCH_TOKENS

_DONE = b"data: [DONE]\n\n"


class ChoicesBuilder(ResponseBuilder):
    """Where a response is not streamed, `append_part` makes each whole choice of its parts."""

    def __init__(
        self, prepared: PreparedRequest, body: ChoicesBody, id_prefix: str, kind: str
    ) -> None:
        super().__init__(prepared, body.stream)
        self._formatter = prepared.formatter
        if body.return_tokens_as_token_ids:
            self._formatter = TokenFormatter(None)
        self._options = body.stream_options
        self._returns_token_ids = body.return_token_ids
        self._prompt_ids = [  # which the choices of a prompt share
            EncodedJson.of(list(choice.generation.request.tokens))
            for choice in self.choices[:: self.n]
            if body.return_token_ids
        ]
        self._prompt_logprobs = body.prompt_logprobs
        self.fields = {
            "id": f"{id_prefix}-{self.id}",
            "object": kind,
            "created": int(time.time()),
            "model": prepared.model,
        }
        self._wholes: list[Json] = [] if self.stream else [{} for _ in self.choices]
        self._top_fields: Json = {}  # of the whole response, or of the next chunk alone

    @abstractmethod
    def _render(self, choice: Choice, event: Event) -> Json: ...

    @abstractmethod
    def _prompt_parts(self, choice: Choice, whole: Json) -> Iterator[tuple[Json, Json]]:
        """What the response says of the prompt: parts, each with the object that it extends."""

    def add(self, choice: Choice) -> Iterable[bytes]:
        event = choice.take()
        if self.stream and not event.is_first:
            return (_sse_event(self._chunk(choice, self._render(choice, event))),)
        return self._add_in_parts(choice, event)

    def last_events(self) -> Iterator[bytes]:
        if self._options.include_usage:
            usage = _usage_fields(self.usage())
            yield _sse_event(self.fields | {"choices": [], "usage": usage})
        yield _DONE

    def error_events(self, error: ApiError) -> Iterable[bytes]:
        return _sse_event(error_body(error)), _DONE

    def full_response(self) -> Json:
        usage = _usage_fields(self.usage())
        return self.fields | self._top_fields | {"usage": usage, "choices": self._wholes}

    def release(self) -> Iterator[None]:
        while self._wholes:
            self._wholes.pop()
            yield
        yield from super().release()

    def _add_in_parts(self, choice: Choice, event: Event) -> Iterator[bytes]:
        whole, has_prompt = {} if self.stream else self._wholes[choice.index], False
        for extended, part in self._prompt_parts(choice, whole) if event.is_first else ():
            append_part(extended, part)
            has_prompt = True
            yield b""
        if self.stream and not has_prompt:
            yield _sse_event(self._chunk(choice, self._render(choice, event)))
            return
        append_part(whole, self._render(choice, event))
        if self.stream:
            top_fields, self._top_fields = self._top_fields, {}
            yield b"data: "
            yield from json_pieces(self._chunk(choice, whole) | top_fields)
            yield b"\n\n"

    def _chunk(self, choice: Choice, rendered: Json) -> Json:
        chunk = self.fields | {"choices": [rendered]}
        if self._options.continuous_usage_stats:
            return chunk | {"usage": _usage_fields(self.usage(choice))}
        return chunk | {"usage": None} if self._options.include_usage else chunk

    def _prompt_fields(self, choice: Choice) -> Iterator[Json]:
        """prompt_token_ids and prompt_logprobs, in parts."""
        if self._returns_token_ids:
            yield {"prompt_token_ids": self._prompt_ids[choice.index // self.n]}
        if self._prompt_logprobs is not None:
            for entries in self._scored_prompt(choice, self._prompt_logprobs):
                yield {"prompt_logprobs": list(map(self._formatter.ranked_logprobs, entries))}

    def _scored_prompt(self, choice: Choice, top_count: int) -> Iterator[list[ScoredToken]]:
        """BATCH_TOKENS at a time. Only the first choice of a prompt gets the scores."""
        scorer = self.choices[choice.index - choice.index % self.n].generation
        prompt, scores = scorer.request.tokens, scorer.output.prompt.scores
        for start in range(0, len(prompt), BATCH_TOKENS):
            yield [
                ScoredToken(prompt[at], scores[at - 1][0], scores[at - 1][1][:top_count])
                if at
                else ScoredToken(prompt[0], None, ())
                for at in range(start, min(start + BATCH_TOKENS, len(prompt)))
            ]


def _usage_fields(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "total_tokens": usage.prompt + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }


def _sse_event(data: Json) -> bytes:
    return b"data: %s\n\n" % encode_json(data)
