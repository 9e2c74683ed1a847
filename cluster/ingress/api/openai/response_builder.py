"""Builds OpenAI's response objects, whole or as chunks of a stream."""

import time
from operator import add, sub

from tandem.cluster.ingress.api.json_encoding import Json
from tandem.cluster.ingress.api.openai.choices import Choice
from tandem.cluster.ingress.api.openai.protocol import ChatBody, GenerationBody

_Counts = tuple[int, ...]  # of cached, completion and reasoning tokens
_NO_COUNTS: _Counts = (0, 0, 0)


class ResponseBuilder:
    def __init__(
        self, request_id: str, model: str, body: GenerationBody, choices: list[Choice]
    ) -> None:
        self.id = request_id
        # Not the body: after a hang-up this stays in a reference cycle until a full collection.
        self.n, self.stream, self.stream_options = body.n, body.stream, body.stream_options
        self.choices = choices  # n for the first prompt, then n for the next
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * body.stream
        self._common_fields = {
            "id": f"{prefix}-{request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = sum(c.generation.request.prompt_length for c in choices[:: body.n])
        self._counted: dict[int, _Counts] = {}  # by choice, its share of the next
        self._totals = _NO_COUNTS

    def full_response(self, choices: list[Json]) -> Json:
        return self._common_fields | {"usage": self.usage(), "choices": choices}

    def chunk(self, choice: Choice, rendered: Json) -> Json:
        chunk, options = self._common_fields | {"choices": [rendered]}, self.stream_options
        if options.continuous_usage_stats:
            self._count(choice)  # counting all for each chunk would take quadratic time
            return chunk | {"usage": self._counted_usage()}
        return chunk | {"usage": None} if options.include_usage else chunk

    def usage_chunk(self) -> Json:
        return self._common_fields | {"choices": [], "usage": self.usage()}

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        for choice in self.choices:
            self._count(choice)
        return self._counted_usage()

    def _count(self, choice: Choice) -> None:
        output = choice.generation.output
        cached = 0 if choice.index % self.n else output.prompt.cached_tokens
        before = self._counted.get(choice.index, _NO_COUNTS)
        now = (cached, choice.completion_tokens, output.reasoning_tokens)
        self._counted[choice.index] = now
        self._totals = tuple(map(add, self._totals, map(sub, now, before)))

    def _counted_usage(self) -> Json:
        prompt, (cached, generated, reasoning) = self._prompt_tokens, self._totals
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
