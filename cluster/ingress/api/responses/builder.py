"""Writes the response of /v1/responses, whole or as its events, and stores it."""

import asyncio
import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence

from tandem.cluster.ingress.api.api_error import ApiError
from tandem.cluster.ingress.api.generate.blocks import Block, BlockBuilder, named_event
from tandem.cluster.ingress.api.generate.builder import PreparedRequest
from tandem.cluster.ingress.api.generate.logprobs import ScoredToken
from tandem.cluster.ingress.api.json_encoding import (
    EncodedJson,
    Json,
    append_part,
    encode_json,
)
from tandem.cluster.ingress.api.openai.errors import error_body
from tandem.cluster.ingress.api.responses.protocol import ResponsesBody
from tandem.cluster.ingress.response_store import StoredResponse

Save = Callable[[StoredResponse], Awaitable[bool]]

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponsesBuilder(BlockBuilder):
    def __init__(self, prepared: PreparedRequest, body: ResponsesBody, save: Save | None) -> None:
        super().__init__(prepared, body)
        self._formatter = prepared.formatter if body.has_logprobs else None
        self._logprobs: defaultdict[Block, Json] = defaultdict(dict)  # each has only "logprobs"
        self._sequence_numbers = itertools.count()
        self._save = save if body.store else None
        self._input = EncodedJson.of(body.items) if self._save else None
        params = self._generation.request.params
        text_format = body.text.format and body.text.format.model_dump(
            by_alias=True, exclude_none=True
        )
        if text_format and text_format["type"] == "json_schema":
            text_format.setdefault("name", "response")
        self._namespaced = {
            flat.tool.function.name: {"namespace": flat.namespace, "name": flat.name}
            for flat in body.flat_tools
            if flat.namespace
        }
        self.fields: Json = {
            # Whoever knows it can read the response, so it is not the request's id.
            "id": f"resp_{secrets.token_hex(24)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": prepared.model,
            "previous_response_id": body.previous_id,
            "store": self._save is not None,
            "instructions": EncodedJson.of(body.instructions),
            "tools": EncodedJson.of(body.tools),
            "tool_choice": EncodedJson.of(body.tool_choice),
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": EncodedJson.of({"format": text_format or {"type": "text"}}),
            "reasoning": EncodedJson.of({"effort": body.reasoning.effort, "summary": None}),
            "max_output_tokens": body.max_output_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": body.top_logprobs,
            "truncation": "disabled",
            "metadata": body.metadata,
            "error": None,
            "incomplete_details": None,
        }

    async def finish(self) -> None:
        """Before the last event, or the client's next request could come first."""
        if self._save:
            self.fields["store"] = await self._save(await asyncio.to_thread(self._to_store))

    def full_response(self) -> Json:
        usage, is_cut_off = self.usage(), self._finish_reason == "length"
        outcome = {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": list(map(self._item, self._blocks)),
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }
        return self.fields | outcome | self._token_ids()

    def last_events(self) -> Iterator[bytes]:
        response = self.full_response()
        return self._event(f"response.{response['status']}", response=response)

    def error_events(self, error: ApiError) -> Iterator[bytes]:
        """The openai client raises at an event that has `error`; others look for the rest."""
        body = error_body(error)
        yield from self._event("error", code=error.code, message=error.message, param=None, **body)
        if self._blocks:
            self._blocks[-1].is_cut_off = True
        reason = {"code": "server_error", "message": error.message}
        response = self.full_response() | {"status": "failed", "error": reason, "store": False}
        yield from self._event("response.failed", response=response)

    def _first_events(self) -> Iterator[bytes]:
        response: Json = self.fields | {"status": "in_progress", "output": [], "usage": None}
        yield from self._event("response.created", response=response)
        yield from self._event("response.in_progress", response=response)

    def _open_events(self, block: Block) -> Iterator[bytes]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield from self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            part = self._part(block)
            yield from self._event("response.content_part.added", **_place(block), part=part)

    def _add_logprobs(self, block: Block, tokens: Sequence[ScoredToken]) -> list[Json]:
        if self._formatter is None:
            return []
        entries = self._formatter.chat_logprobs(tokens)
        append_part(self._logprobs[block], {"logprobs": entries})
        return entries

    def _delta_event(self, block: Block, text: str, logprobs: list[Json]) -> bytes:
        kind, number = f"{_EVENT_STEMS[block.kind]}.delta", next(self._sequence_numbers)
        data = {"type": kind, "sequence_number": number, **_place(block), "delta": text}
        if block.kind == "text":
            data["logprobs"] = logprobs
        return b"event: %s\ndata: %s\n\n" % (kind.encode(), encode_json(data))

    def _close_events(self, block: Block) -> Iterator[bytes]:
        done, place = f"{_EVENT_STEMS[block.kind]}.done", _place(block)
        if block.kind == "call":
            name = self._item(block)["name"]
            yield from self._event(done, **place, name=name, arguments=block.text)
        else:
            part = self._part(block)
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield from self._event(done, **place, **whole)
            yield from self._event("response.content_part.done", **place, part=part)
        item = self._item(block)
        yield from self._event("response.output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, **fields: object) -> Iterator[bytes]:
        return named_event({"type": kind, "sequence_number": next(self._sequence_numbers)} | fields)

    def _item(self, block: Block, with_logprobs: bool = True) -> Json:
        item: Json = {"id": _item_id(block)}
        item["status"] = "incomplete" if block.is_cut_off else "completed"
        if block.kind == "call":
            call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
            return {"type": "function_call"} | item | call | self._namespaced.get(block.name, {})
        item["content"] = [self._part(block, with_logprobs)]
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": []} | item
        return {"type": "message", "role": "assistant"} | item

    def _part(self, block: Block, with_logprobs: bool = True) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return part | self._logprobs.get(block, {}) if with_logprobs else part

    def _to_store(self) -> StoredResponse:
        assert self._input
        output = [self._item(block, with_logprobs=False) for block in self._blocks]
        return StoredResponse(
            self.fields["id"],
            self.fields["previous_response_id"],
            EncodedJson.of(self.full_response()).data,
            (self._input.data, EncodedJson.of(output).data),
        )


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _place(block: Block) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}
