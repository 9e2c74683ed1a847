"""OpenAI's answers, whole and in chunks."""

import json
import time
from collections.abc import Sequence

from tandem.cluster.ingress.api.openai.choices import Choice
from tandem.cluster.ingress.api.openai.logprobs import Json
from tandem.cluster.ingress.api.openai.protocol import ChatBody, GenerationBody
from tandem.cluster.ingress.generation import Delta


def encode(data: Json) -> bytes:
    # ASCII only: some clients split lines at U+2028 and its like.
    return json.dumps(data, separators=(",", ":")).encode()


def error_body(
    status: int, message: str, field: str | None = None, code: str | None = None
) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, kind)
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


class Reply:
    def __init__(
        self, request_id: str, model: str, body: GenerationBody, choices: Sequence[Choice]
    ) -> None:
        self.id = request_id
        self.body = body
        self.choices = choices  # n for the first prompt, then n for the next
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * body.stream
        self._head = {
            "id": f"{prefix}-{request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> bytes:
        """Choice by choice, since the encoder holds the GIL."""
        choices = b",".join(encode(c.render(c.generation.take())) for c in self.choices)
        return b'%s,"choices":[%s]}' % (encode(self._head | {"usage": self.usage()})[:-1], choices)

    def chunk(self, choice: Choice, delta: Delta) -> Json:
        chunk, options = self._head | {"choices": [choice.render(delta)]}, self.body.stream_options
        if options.continuous_usage_stats:
            return chunk | {"usage": self.usage()}
        return chunk | {"usage": None} if options.include_usage else chunk

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self.usage()}

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [choice.generation for choice in self.choices[:: self.body.n]]
        prompt = sum(first.request.prompt_length for first in firsts)
        cached = sum(first.output.prompt.cached_tokens for first in firsts)
        made = sum(choice.made for choice in self.choices)
        reasoning = sum(choice.generation.output.reasoning_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
