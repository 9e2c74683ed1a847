"""OpenAI's answers, whole and in chunks."""

import time
from abc import ABC, abstractmethod
from typing import Any

from tandem.cluster.api.requests import ChatBody, CompletionBody
from tandem.cluster.generation import Delta, Generation
from tandem.text.tokenizer import Tokenizer

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has neither infinity nor NaN


def error_body(
    status: int, message: str, field: str | None = None, code: str | None = None
) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


class Reply(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(
        self,
        body: ChatBody | CompletionBody,
        generation: Generation,
        model: str,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.body = body
        self.generation = generation
        self._tokenizer = tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{generation.request.id}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, delta: Delta) -> Json:
        return self._message(self.whole_kind, [self._choice(delta)]) | self._usage()

    def chunk(self, delta: Delta) -> Json:
        chunk = self._message(self.chunk_kind, [self._choice(delta)])
        options = self.body.stream_options
        if options.continuous_usage_stats:
            return chunk | self._usage()
        return chunk | {"usage": None} if options.include_usage else chunk

    def usage_chunk(self) -> Json:
        return self._message(self.chunk_kind, []) | self._usage()

    def _message(self, kind: str, choices: list[Json]) -> Json:
        return self._head | {"object": kind, "choices": choices}

    def _choice(self, delta: Delta) -> Json:
        choice = {"index": 0, **self._content(delta), "finish_reason": delta.finish_reason}
        return choice | {"token_ids": delta.token_ids} if self.body.return_token_ids else choice

    def _usage(self) -> Json:
        prompt, made = self.generation.request.prompt_length, len(self.generation.output.token_ids)
        usage = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        return {"usage": usage}

    def _scored(self, delta: Delta) -> list[tuple[str, float]]:
        tokenizer = self._tokenizer
        return [
            (
                tokenizer.decode([token]) if tokenizer else f"token_id:{token}",
                logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB,
            )
            for token, logprob in zip(delta.token_ids, delta.logprobs, strict=True)
        ]

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"

    def _content(self, delta: Delta) -> Json:
        logprobs = None
        if self.body.logprobs is not None:
            tokens, values = zip(*self._scored(delta), strict=True)
            logprobs = {"tokens": tokens, "token_logprobs": values, "top_logprobs": None}
        return {"text": delta.text, "logprobs": logprobs}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def _content(self, delta: Delta) -> Json:
        is_first = len(delta.token_ids) == len(self.generation.output.token_ids)
        message = ({"role": "assistant"} if is_first else {}) | {"content": delta.text}
        logprobs = None
        if self.body.logprobs:
            entries: list[Json] = [
                {"token": token, "logprob": value, "bytes": None, "top_logprobs": []}
                for token, value in self._scored(delta)
            ]
            logprobs = {"content": entries}
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}
