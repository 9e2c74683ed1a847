"""The HTTP response, streamed or not, that runs generations for as long as its client listens."""

import asyncio
from contextlib import ExitStack

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tandem.cluster.common.errors import ServingError
from tandem.cluster.ingress.api.json_encoding import Json, encode_json
from tandem.cluster.ingress.api.openai.choices import Choice
from tandem.cluster.ingress.api.openai.errors import serving_error_body, serving_error_response
from tandem.cluster.ingress.api.openai.response_builder import ResponseBuilder
from tandem.cluster.ingress.api.request_log import log_response
from tandem.cluster.ingress.dispatcher import Dispatcher
from tandem.cluster.ingress.generation import Delta

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
_DONE = b"data: [DONE]\n\n"


class GenerationResponse(Response):
    """Nothing is sent before the first token, so a failure until then has its own status."""

    def __init__(
        self, dispatcher: Dispatcher, builder: ResponseBuilder, resources: ExitStack
    ) -> None:
        """`resources` is closed when the response has ended."""
        super().__init__()
        self._resources = resources
        self._dispatcher = dispatcher
        self._builder = builder
        self._running: dict[Choice, ExitStack] = {}
        self._unfinished = len(builder.choices)
        self._send_lock = asyncio.Lock()
        self._is_streaming = False
        self._outcome = "ended early"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.create_task(self._respond(scope, receive, send))
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            for first in self._builder.choices[:: self._builder.body.n]:
                self._start(first)
            await asyncio.wait([responding, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()
        finally:
            self._unfinished = 0
            self._resources.close()
            responding.cancel()
            disconnect.cancel()
            # Last first: a choice that is still queued must leave before others make room for it.
            for running in reversed(self._running.values()):
                running.close()
            usage = self._builder.usage()
            counts = (usage["prompt_tokens"], usage["completion_tokens"])
            log_response(self._builder.id, self._outcome, *counts)

    def _start(self, choice: Choice) -> None:
        self._running[choice] = ExitStack()
        self._running[choice].enter_context(self._dispatcher.running(choice.generation))

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = None
        try:
            async with asyncio.TaskGroup() as tasks:
                for first in self._running:
                    tasks.create_task(self._run_choice(first, tasks, send))
        except* ServingError as errors:
            error = errors.exceptions[0]
        if isinstance(error, ServingError):
            self._outcome = f"failed with {error.status}"
            if self._is_streaming:
                await self._send(send, _sse_event(serving_error_body(error)) + _DONE)
            else:
                await serving_error_response(error)(scope, receive, send)
        elif not self._is_streaming:
            await (await self._full_response())(scope, receive, send)

    async def _run_choice(self, choice: Choice, tasks: asyncio.TaskGroup, send: Send) -> None:
        builder, generation = self._builder, choice.generation
        await generation.advance()
        if choice.index % builder.body.n == 0 and self._unfinished:
            # The prompt is in the prefix cache now, so its other choices can start.
            for other in builder.choices[choice.index + 1 : choice.index + builder.body.n]:
                self._start(other)
                tasks.create_task(self._run_choice(other, tasks, send))
        # Only a choice's first chunk has the prompt's logprobs.
        is_large = builder.choices[0].generation.request.params.prompt_logprobs is not None
        while not generation.output.finish_reason:
            if builder.body.stream:
                event = await self._encode_chunk(choice, generation.take(), is_large)
                await self._send(send, event, more=True)
                is_large = False
            await generation.advance()
        self._running[choice].close()
        event = b""
        if builder.body.stream:
            event = await self._encode_chunk(choice, generation.take(), is_large)
        self._unfinished -= 1
        if not self._unfinished:
            self._outcome = "finished"
            if event and builder.body.stream_options.include_usage:
                event += _sse_event(builder.usage_chunk())
        if event:
            more = self._unfinished > 0
            await self._send(send, event if more else event + _DONE, more)

    async def _encode_chunk(self, choice: Choice, delta: Delta, is_large: bool) -> bytes:
        if is_large:
            return await asyncio.to_thread(lambda: _sse_event(self._builder.chunk(choice, delta)))
        return _sse_event(self._builder.chunk(choice, delta))

    async def _full_response(self) -> Response:
        """Logprobs are encoded in a thread, since thousands of them would stall other streams."""
        builder = self._builder
        if builder.choices[0].generation.request.params.logprobs is None:
            body = builder.encode_full_response()
        else:
            body = await asyncio.to_thread(builder.encode_full_response)
        return Response(body, media_type="application/json")

    async def _send(self, send: Send, events: bytes, more: bool = False) -> None:
        async with self._send_lock:
            if not self._is_streaming:
                self._is_streaming = True
                start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                await send(start)
            await send({"type": "http.response.body", "body": events, "more_body": more})


def _sse_event(data: Json) -> bytes:
    return b"data: %s\n\n" % encode_json(data)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
