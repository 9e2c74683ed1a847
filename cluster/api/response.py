"""The HTTP response that runs a generation, for exactly as long as its client listens."""

import asyncio
import json

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tandem.cluster.api.replies import Json, Reply, error_body
from tandem.cluster.dispatcher import Dispatcher
from tandem.cluster.generation import Delta
from tandem.cluster.refusals import Refusal

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class GenerationResponse(Response):
    def __init__(self, dispatcher: Dispatcher, reply: Reply) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._dispatcher.running(self._reply.generation):
            answering = asyncio.create_task(self._answer(scope, receive, send))
            hang_up = asyncio.create_task(_until_hang_up(receive))
            try:
                await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
                if answering.done():
                    answering.result()
            finally:
                answering.cancel()
                hang_up.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._reply.generation
        try:
            # Nothing is sent before the first token, so a failure until then has its own status.
            delta = await generation.next()
            if self._reply.body.stream:
                await self._stream(delta, send)
                return
            texts = [delta.text]
            while not delta.finish_reason:
                delta = await generation.next()
                texts.append(delta.text)
            output = generation.output
            whole = Delta("".join(texts), output.token_ids, output.logprobs, delta.finish_reason)
            response = JSONResponse(self._reply.whole(whole))
        except Refusal as error:
            response = refusal_response(error)
        await response(scope, receive, send)

    async def _stream(self, delta: Delta, send: Send) -> None:
        reply = self._reply
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not delta.finish_reason:
                event = _event(reply.chunk(delta))
                await send({"type": "http.response.body", "body": event, "more_body": True})
                delta = await reply.generation.next()
            ending = _event(reply.chunk(delta))
            if reply.body.stream_options.include_usage:
                ending += _event(reply.usage_chunk())
        except Refusal as error:
            ending = _event(error_body(error.status, str(error)))
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})


def refusal_response(error: Refusal) -> JSONResponse:
    return JSONResponse(error_body(error.status, str(error)), error.status, error.headers)


def _event(data: Json) -> bytes:
    # ASCII only: some clients split lines at U+2028 and its like.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


async def _until_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
