"""The HTTP response that runs a reply's generations, for exactly as long as its client listens."""

import asyncio
from contextlib import ExitStack

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tandem.cluster.common.errors import ServingError
from tandem.cluster.ingress.api.openai.choices import Choice
from tandem.cluster.ingress.api.openai.logprobs import Json
from tandem.cluster.ingress.api.openai.response_builder import Reply, encode, error_body
from tandem.cluster.ingress.api.request_log import log_reply
from tandem.cluster.ingress.dispatcher import Dispatcher
from tandem.cluster.ingress.generation import Delta

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
_DONE = b"data: [DONE]\n\n"


class GenerationResponse(Response):
    """Nothing is sent before the first token, so a failure until then has its own status."""

    def __init__(self, dispatcher: Dispatcher, reply: Reply, held: ExitStack) -> None:
        """`held` is closed when the response has ended."""
        super().__init__()
        self._held = held
        self._dispatcher = dispatcher
        self._reply = reply
        self._running: dict[Choice, ExitStack] = {}
        self._unfinished = len(reply.choices)
        self._one_sender = asyncio.Lock()
        self._is_streaming = False
        self._outcome = "ended early"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        hang_up = asyncio.create_task(_until_hang_up(receive))
        try:
            for first in self._reply.choices[:: self._reply.body.n]:
                self._start(first)
            await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            self._unfinished = 0
            self._held.close()
            answering.cancel()
            hang_up.cancel()
            for running in reversed(self._running.values()):  # those still in line leave it first
                running.close()
            log_reply(self._reply, self._outcome)

    def _start(self, choice: Choice) -> None:
        self._running[choice] = ExitStack()
        self._running[choice].enter_context(self._dispatcher.running(choice.generation))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        try:
            async with asyncio.TaskGroup() as tasks:
                for first in self._running:
                    tasks.create_task(self._follow(first, tasks, send))
        except* ServingError as errors:
            refusal = errors.exceptions[0]
        if isinstance(refusal, ServingError):
            self._outcome = f"failed with {refusal.status}"
            if self._is_streaming:
                await self._send(send, _event(_refusal_body(refusal)) + _DONE)
            else:
                await refusal_response(refusal)(scope, receive, send)
        elif not self._is_streaming:
            await (await self._whole())(scope, receive, send)

    async def _follow(self, choice: Choice, tasks: asyncio.TaskGroup, send: Send) -> None:
        reply, generation = self._reply, choice.generation
        await generation.advance()
        if choice.index % reply.body.n == 0 and self._unfinished:
            # The prompt's other choices find it in the cache now.
            for other in reply.choices[choice.index + 1 : choice.index + reply.body.n]:
                self._start(other)
                tasks.create_task(self._follow(other, tasks, send))
        is_heavy = reply.choices[0].generation.request.params.prompt_logprobs is not None
        while not generation.output.finish_reason:
            if reply.body.stream:
                event = await self._chunk(choice, generation.take(), is_heavy)
                await self._send(send, event, more=True)
                is_heavy = False
            await generation.advance()
        self._running[choice].close()
        event = await self._chunk(choice, generation.take(), is_heavy) if reply.body.stream else b""
        self._unfinished -= 1
        if not self._unfinished:
            self._outcome = "finished"
            if event and reply.body.stream_options.include_usage:
                event += _event(reply.usage_chunk())
        if event:
            more = self._unfinished > 0
            await self._send(send, event if more else event + _DONE, more)

    async def _chunk(self, choice: Choice, delta: Delta, is_heavy: bool) -> bytes:
        if is_heavy:
            return await asyncio.to_thread(lambda: _event(self._reply.chunk(choice, delta)))
        return _event(self._reply.chunk(choice, delta))

    async def _whole(self) -> Response:
        """Spelling out thousands of logprobs would hold up the streams."""
        reply = self._reply
        is_light = reply.choices[0].generation.request.params.logprobs is None
        body = reply.whole() if is_light else await asyncio.to_thread(reply.whole)
        return Response(body, media_type="application/json")

    async def _send(self, send: Send, events: bytes, more: bool = False) -> None:
        async with self._one_sender:
            if not self._is_streaming:
                self._is_streaming = True
                start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                await send(start)
            await send({"type": "http.response.body", "body": events, "more_body": more})


def refusal_response(error: ServingError) -> JSONResponse:
    return JSONResponse(_refusal_body(error), error.status, error.headers)


def _refusal_body(error: ServingError) -> Json:
    return error_body(error.status, str(error), code=error.code)


def _event(data: Json) -> bytes:
    return b"data: %s\n\n" % encode(data)


async def _until_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
