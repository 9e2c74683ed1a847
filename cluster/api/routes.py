"""The routes. A generation request is checked and tokenized here, before any actor sees it."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from tandem.cluster.api.replies import ChatReply, CompletionReply, Json, Reply, error_body
from tandem.cluster.api.requests import ChatBody, CompletionBody
from tandem.cluster.api.response import GenerationResponse, refusal_response
from tandem.cluster.generation import Generation
from tandem.cluster.metrics import render
from tandem.cluster.outpost import Outpost
from tandem.cluster.refusals import Refusal
from tandem.cluster.router import Load
from tandem.core.blocks import landmarks
from tandem.core.config import ServeConfig
from tandem.core.errors import RequestError, brief
from tandem.core.request import Limits
from tandem.text.prompter import Prompter

MAX_BODY_BYTES = 16 << 20


class UnknownModel(RequestError):
    pass


class Api:
    def __init__(self, config: ServeConfig, prompter: Prompter, outpost: Outpost) -> None:
        self._model_name = config.served_model_name or config.model
        self._block_size = config.block_size
        self._prompter = prompter
        self._outpost = outpost
        self._threads = ThreadPoolExecutor()  # so that a long prompt holds up no stream and no link
        self._created = int(time.time())

        self.app = FastAPI(title="Tandem", openapi_url=None)
        self.app.post("/v1/chat/completions")(self.chat)
        self.app.post("/v1/completions")(self.complete)
        self.app.get("/v1/models")(self.models)
        self.app.get("/health")(self.health)
        self.app.get("/cluster")(self.cluster)
        self.app.post("/cluster/actors/{actor}/drain")(self.drain)
        self.app.get("/metrics")(self.metrics)
        for kind in (RequestError, Refusal, HTTPException):
            self.app.add_exception_handler(kind, _error_response)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody)

    async def models(self) -> Json:
        limits = self._limits()
        model = {
            "id": self._model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "tandem",
            "max_model_len": min(limits.max_model_len, limits.pool_tokens),
        }
        return {"object": "list", "data": [model]}

    async def health(self) -> Json:
        self._outpost.require_health()
        return {"status": "ok"}

    async def cluster(self) -> Json:
        loads = sorted(
            self._outpost.router.loads.values(), key=lambda x: (x.status.role == "decode", x.id)
        )
        return {"actors": [_described(load) for load in loads]}

    async def drain(self, actor: str) -> Json:
        if actor not in self._outpost.router.loads:
            raise HTTPException(404, f"no live actor has the id {brief(actor)}; see /cluster")
        self._outpost.drain(actor)
        return _described(self._outpost.router.loads[actor])

    async def metrics(self) -> Response:
        text = render(self._model_name, *self._outpost.counts())
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _limits(self) -> Limits:
        return self._prompter.limits(self._outpost.pool_tokens())

    async def _generate(self, request: Request, kind: type[ChatBody | CompletionBody]) -> Response:
        with self._outpost.dispatcher.preparing():
            prepare = partial(self._prepare, kind, await _read_body(request), self._limits())
            reply = await asyncio.get_running_loop().run_in_executor(self._threads, prepare)
        return GenerationResponse(self._outpost.dispatcher, reply)

    def _prepare(self, kind: type[ChatBody | CompletionBody], data: bytes, limits: Limits) -> Reply:
        body, params = kind.parse(data)
        if body.model and body.model != self._model_name:
            raise UnknownModel(
                "model", f"model {brief(body.model)} is not served here; {self._model_name!r} is"
            )
        prompter = self._prompter
        if isinstance(body, ChatBody):
            request = limits.make_request(prompter.encode_chat(body.messages), params, "messages")
        else:
            request = limits.make_request(prompter.encode(body.prompt, params), params)
        reply = ChatReply if isinstance(body, ChatBody) else CompletionReply
        marks = landmarks(request.tokens, self._block_size)
        generation = Generation(request, prompter.tokenizer, marks)
        return reply(body, generation, self._model_name, prompter.tokenizer)


def _described(load: Load) -> Json:
    report = load.status.report
    return {
        "id": load.id,
        "role": load.status.role,
        "state": load.status.state,
        "node": load.info.node,
        "pid": load.info.pid,
        "running": report.running,
        "waiting": report.waiting,
        "blocks": asdict(report.blocks),
    }


async def _read_body(request: Request) -> bytes:
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    return bytes(data)


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case UnknownModel():
            return JSONResponse(error_body(404, str(error), error.field, "model_not_found"), 404)
        case RequestError():
            return JSONResponse(error_body(400, str(error), error.field), 400)
        case HTTPException(status_code=status):
            return JSONResponse(error_body(status, error.detail), status, error.headers)
        case _:
            assert isinstance(error, Refusal)
            return refusal_response(error)
