"""Writes the response of /v1/messages, whole or as its events."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from tandem.cluster.ingress.api.anthropic.errors import error_body
from tandem.cluster.ingress.api.anthropic.protocol import MessagesBody
from tandem.cluster.ingress.api.api_error import ApiError
from tandem.cluster.ingress.api.generate.blocks import Block, BlockBuilder, named_event
from tandem.cluster.ingress.api.generate.builder import PreparedRequest
from tandem.cluster.ingress.api.generate.choice import Choice
from tandem.cluster.ingress.api.json_encoding import EncodedJson, Json, encode_json

# The type of a block's deltas, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesBuilder(BlockBuilder):
    def __init__(self, prepared: PreparedRequest, body: MessagesBody) -> None:
        super().__init__(prepared, body)
        self._shows_reasoning &= not (body.thinking and body.thinking.display == "omitted")
        self._only_fills_cache = body.max_tokens == 0
        request = self._generation.request
        asked_length = request.prompt_length + (request.params.max_tokens or 0)
        self._is_lowered = asked_length > prepared.context_length
        self.fields = {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": prepared.model,
        }

    def add(self, choice: Choice) -> Iterator[bytes]:
        if not self._only_fills_cache:
            return super().add(choice)
        self._finish_reason = "length"
        return self._first_events() if self.stream else iter(())

    def full_response(self) -> Json:
        content = {"content": list(map(_content_block, self._blocks)), "usage": self._usage()}
        return self.fields | content | self._stop_fields() | self._token_ids()

    def last_events(self) -> Iterator[bytes]:
        end = {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()}
        yield from named_event(end | self._token_ids())
        yield from named_event({"type": "message_stop"})

    def error_events(self, error: ApiError) -> Iterator[bytes]:
        return named_event(error_body(error))

    def _first_events(self) -> Iterator[bytes]:
        # Some clients add this count to that of message_delta.
        usage = self._usage() | {"output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event({"type": "message_start", "message": self.fields | empty})

    def _open_events(self, block: Block) -> Iterator[bytes]:
        empty = _content_block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        start = {"type": "content_block_start", "index": block.index, "content_block": empty}
        return named_event(start)

    def _delta_event(self, block: Block, text: str, logprobs: list[Json]) -> bytes:
        kind, key = _DELTAS[block.kind]
        return _block_delta(block, {"type": kind, key: text})

    def _close_events(self, block: Block) -> Iterator[bytes]:
        if block.kind == "reasoning":
            yield _block_delta(block, {"type": "signature_delta", "signature": block.id})
        yield from named_event({"type": "content_block_stop", "index": block.index})

    def _stop_fields(self) -> Json:
        output, reason = self._generation.output, "end_turn"
        if self._finish_reason == "tool_calls":
            reason = "tool_use"
        elif self._finish_reason == "length":
            reason = "model_context_window_exceeded" if self._is_lowered else "max_tokens"
        elif output.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_string}
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Here the cached tokens are no part of the input tokens."""
        usage = self.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0 if self._only_fills_cache else usage.output,
        }


def _block_delta(block: Block, delta: Json) -> bytes:
    data = {"type": "content_block_delta", "index": block.index, "delta": delta}
    return b"event: content_block_delta\ndata: %s\n\n" % encode_json(data)


def _content_block(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        # Clients send a block back only if it has a signature. We do not check it.
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    call = {"id": f"toolu_{block.id}", "name": block.name, "input": _tool_input(block.text)}
    return {"type": "tool_use"} | call


def _tool_input(arguments: str) -> object:
    """It must be an object, even if the call was cut off or the model wrote no JSON."""
    with suppress(ValueError):
        if isinstance(from_json(arguments or "{}", allow_inf_nan=False), dict):
            return EncodedJson((arguments or "{}").encode())
    return {"INVALID_JSON": arguments}
