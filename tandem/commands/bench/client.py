"""Sends one streamed request and times its response, using only OpenAI's protocol."""

import asyncio
import json
import time
from array import array
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from pydantic import BaseModel, Field

from tandem.commands.bench.flags import BenchFlags
from tandem.commands.bench.workload import Prompt
from tandem.commands.remote_server import (
    NETWORK_ERRORS,
    describe_network_error,
    extract_error_message,
    read_body,
)
from tandem.commands.terminal import printable

_OUTPUT_KEYS = ("content", "reasoning_content", "reasoning", "tool_calls", "refusal")


@dataclass
class RequestOutcome:
    """Filled in as the answer comes. Times are from `time.perf_counter`."""

    due: float
    sent: float
    asked_tokens: int
    arrivals: "array[float]" = field(default_factory=lambda: array("d"))  # of chunks with output
    ended: float | None = None  # stays None if Ctrl-C cuts it off
    status: int | None = None
    error: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None  # these three are the server's own counts
    cached_tokens: int | None = None
    completion_tokens: int | None = None

    @property
    def succeeded(self) -> bool:
        return self.ended is not None and self.error is None

    @property
    def output_tokens(self) -> int:
        """The server's count, or else an estimate: the number asked for if the length limit
        ended the answer (a chunk may hold several tokens), and otherwise one for each chunk."""
        if self.completion_tokens is not None:
            return self.completion_tokens
        return self.asked_tokens if self.finish_reason == "length" else len(self.arrivals)


class _PromptDetails(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Choice(BaseModel):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        return bool(self.text) or any(map((self.delta or {}).get, _OUTPUT_KEYS))


class _Chunk(BaseModel):
    kind: str | None = Field(None, alias="object")
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _BadResponse(Exception):
    """The server answered, but not with a whole stream."""


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    api: str
    model: str
    flags: BenchFlags
    extra_body: dict[str, Any]

    def body(self, prompt: Prompt, tokens: int) -> bytes:
        fields: dict[str, Any] = {"model": self.model, self.flags.length_field: tokens}
        if self.flags.endpoint == "completions":
            fields["prompt"] = prompt
        else:
            is_text = isinstance(prompt, str)
            fields["messages"] = [{"role": "user", "content": prompt}] if is_text else prompt
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        fields |= {"ignore_eos": self.flags.ignore_eos or None} | self.extra_body
        return json.dumps({k: value for k, value in fields.items() if value is not None}).encode()

    async def send(self, body: bytes, outcome: RequestOutcome) -> None:
        """Fills in `outcome`. A failure is recorded there, not raised."""
        route = "chat/completions" if self.flags.endpoint == "chat" else "completions"
        try:
            async with (
                asyncio.timeout(self.flags.timeout),
                self.session.post(
                    f"{self.api}/{route}",
                    data=aiohttp.BytesPayload(body, content_type="application/json"),
                    timeout=aiohttp.ClientTimeout(),  # none, in place of aiohttp's five minutes
                    allow_redirects=False,
                ) as response,
            ):
                await _read_response(response, outcome)
        except _BadResponse as error:
            outcome.error = str(error)
        except NETWORK_ERRORS as error:
            outcome.error = describe_network_error(error)
        outcome.ended = time.perf_counter()


async def _read_response(response: aiohttp.ClientResponse, outcome: RequestOutcome) -> None:
    outcome.status = response.status
    if response.status != 200:
        raise _BadResponse(
            f"HTTP {response.status}: {extract_error_message(await read_body(response))}"
        )
    is_stream = is_done = False
    async for when, data in _read_events(response.content):
        is_stream = True
        if data == b"[DONE]":
            is_done = True
        elif data:
            _record_chunk(data, when, outcome)
    if not is_stream:
        raise _BadResponse(f"the answer is {printable(response.content_type)} with no events")
    if not (is_done or outcome.finish_reason):
        raise _BadResponse("the stream ended before the answer did")
    if not (outcome.finish_reason or outcome.output_tokens):
        raise _BadResponse("the stream had no answer")


def _record_chunk(data: bytes, when: float, outcome: RequestOutcome) -> None:
    try:
        # Unlike pydantic, json.loads accepts the lone surrogates that some servers send.
        chunk = _Chunk.model_validate(json.loads(data.decode(errors="replace")))
    except (ValueError, RecursionError):
        raise _BadResponse(
            f"an event is not a completion chunk: {extract_error_message(data)}"
        ) from None
    if chunk.error or chunk.kind == "error":
        raise _BadResponse(f"error in the stream: {extract_error_message(data)}")
    for choice in chunk.choices or ():
        if choice.has_output:
            outcome.arrivals.append(when)
        if choice.finish_reason in ("error", "abort"):
            raise _BadResponse(f"the answer ended with finish_reason {choice.finish_reason!r}")
        outcome.finish_reason = choice.finish_reason or outcome.finish_reason
    if usage := chunk.usage:  # some servers put zeros where they do not count
        outcome.prompt_tokens = usage.prompt_tokens or outcome.prompt_tokens
        outcome.completion_tokens = usage.completion_tokens or outcome.completion_tokens
        if usage.prompt_tokens_details:
            outcome.cached_tokens = usage.prompt_tokens_details.cached_tokens


async def _read_events(stream: aiohttp.StreamReader) -> AsyncIterator[tuple[float, bytes]]:
    """The data of each server-sent event, with the time at which its last byte came."""
    rest, data = b"", list[bytes]()
    while not stream.at_eof() or rest or data:
        # The end of the stream also ends its last event.
        received = await stream.readany() or b"\n\n"
        when = time.perf_counter()
        *lines, rest = (rest + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line.removeprefix(b"data:").strip())
            elif data and not line.strip():
                yield when, b"\n".join(data)
                data = []
