"""Builds OpenAI's response objects, whole or as chunks of a stream."""

import time
from collections.abc import Sequence

from tandem.cluster.ingress.api.json_encoding import Json, encode_json
from tandem.cluster.ingress.api.openai.choices import Choice
from tandem.cluster.ingress.api.openai.protocol import ChatBody, GenerationBody
from tandem.cluster.ingress.generation import Delta


class ResponseBuilder:
    def __init__(
        self, request_id: str, model: str, body: GenerationBody, choices: Sequence[Choice]
    ) -> None:
        self.id = request_id
        self.body = body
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

    def encode_full_response(self) -> bytes:
        """Encodes one choice at a time, since the JSON encoder holds the GIL."""
        choices = b",".join(encode_json(c.render(c.generation.take())) for c in self.choices)
        return b'%s,"choices":[%s]}' % (
            encode_json(self._common_fields | {"usage": self.usage()})[:-1],
            choices,
        )

    def chunk(self, choice: Choice, delta: Delta) -> Json:
        chunk, options = (
            self._common_fields | {"choices": [choice.render(delta)]},
            self.body.stream_options,
        )
        if options.continuous_usage_stats:
            return chunk | {"usage": self.usage()}
        return chunk | {"usage": None} if options.include_usage else chunk

    def usage_chunk(self) -> Json:
        return self._common_fields | {"choices": [], "usage": self.usage()}

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        first_choices = [choice.generation for choice in self.choices[:: self.body.n]]
        prompt = sum(first.request.prompt_length for first in first_choices)
        cached = sum(first.output.prompt.cached_tokens for first in first_choices)
        generated = sum(choice.completion_tokens for choice in self.choices)
        reasoning = sum(choice.generation.output.reasoning_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
