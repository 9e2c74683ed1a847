"""The routes. A generation request is checked and tokenized here, before any actor sees it."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tandem.cluster.common.errors import ServingError
from tandem.cluster.ingress.api.auth import KeyGuard, require_admin
from tandem.cluster.ingress.api.body_limits import MAX_BODY_BYTES, read_body
from tandem.cluster.ingress.api.media_budget import MediaRoom
from tandem.cluster.ingress.api.openai.logprobs import Json
from tandem.cluster.ingress.api.openai.protocol import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from tandem.cluster.ingress.api.openai.response_builder import error_body
from tandem.cluster.ingress.api.openai.streaming import GenerationResponse, refusal_response
from tandem.cluster.ingress.api.openapi_schema import describe
from tandem.cluster.ingress.api.preprocessor import Desk, Kind, Order, UnknownModel
from tandem.cluster.ingress.api.request_log import log_body, log_refusal, request_id
from tandem.cluster.ingress.api.sleep_routes import SleepRoutes
from tandem.cluster.ingress.cluster_client import ClusterClient
from tandem.cluster.ingress.page.routes import add_page
from tandem.cluster.ingress.router import ActorLoad
from tandem.cluster.metrics.exposition import Exposition
from tandem.core.config import ServeConfig
from tandem.core.errors import RequestError, short_repr
from tandem.core.request import RequestLimits
from tandem.core.version import VERSION
from tandem.media.connector import MediaContext
from tandem.text.renderer import Renderer

Result = TypeVar("Result")

_LARGE_BODY_BYTES = 256 << 10
_MOST_MEDIA_THREADS = 8
_BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


class Api:
    def __init__(
        self,
        config: ServeConfig,
        renderer: Renderer,
        cluster_client: ClusterClient,
        controller: Any,
    ) -> None:
        self._config = config
        self._renderer = renderer
        self._desk = Desk(config, renderer)
        self._cluster_client = cluster_client
        self._exposition = Exposition(
            config.metrics_prefix, self._desk.model_name, cluster_client.view
        )
        self._created = int(time.time())
        # Threads keep text work off the event loop. No ordinary request queues behind slow ones.
        self._threads = ThreadPoolExecutor()
        self._for_large_bodies = ThreadPoolExecutor()
        self._for_grammars = ThreadPoolExecutor()
        decoders = min(max(os.cpu_count() or 0, 2), _MOST_MEDIA_THREADS)
        self._for_images = ThreadPoolExecutor(decoders)
        self._for_videos = ThreadPoolExecutor(decoders // 2)
        self._media_room = MediaRoom(config.max_media_memory << 20)

        self.app = app = FastAPI(title="Tandem", version=VERSION, redoc_url=None)
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.complete)
        app.get("/v1/models")(self.models)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)
        app.get("/version")(self.version)
        app.get("/health")(self.health)
        app.get("/metrics", response_class=Response)(self.metrics)
        app.get("/cluster")(self.cluster)
        app.post("/cluster/actors/{actor}/drain")(self.drain)
        app.post("/reset_prefix_cache")(self.reset_prefix_cache)
        SleepRoutes(config, cluster_client, controller).add_to(app)
        add_page(app, config.metrics_prefix)
        describe(app, _BODIES)
        for kind in (RequestError, ServingError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _error_response)
        if config.api_key:
            app.add_middleware(KeyGuard, config)

    async def chat(self, request: Request) -> Response:
        """Answers a conversation, whole or as server-sent events."""
        return await self._generate(request, ChatBody)

    async def complete(self, request: Request) -> Response:
        """Continues one prompt or several, whole or as server-sent events."""
        return await self._generate(request, CompletionBody)

    async def models(self) -> Json:
        model = {
            "id": self._desk.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "tandem",
            "max_model_len": self._limits().max_length,
        }
        return {"object": "list", "data": [model]}

    async def tokenize(self, request: Request) -> Response:
        """Gives the token ids of a prompt, or of messages in the chat template."""
        limits, work = self._limits(), self._desk.tokenize
        with ExitStack() as held:
            return await self._on_body(
                request,
                TokenizeBody,
                lambda o, media_context: JSONResponse(work(o, media_context, limits)),
                held,
            )

    async def detokenize(self, request: Request) -> Response:
        """Gives the text of token ids, special ones included."""
        limits, work = self._limits(), self._desk.detokenize
        return await self._on_body(
            request, DetokenizeBody, lambda order, _: JSONResponse(work(order, limits)), ExitStack()
        )

    async def version(self) -> Json:
        return {"version": VERSION}

    async def health(self) -> Json:
        """Answers 200 while a decode actor serves."""
        self._cluster_client.require_health()
        return {"status": "ok"}

    async def metrics(self) -> Response:
        """Gives Prometheus text for the whole cluster."""
        return Response(await self._exposition.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def cluster(self) -> Json:
        """Lists the live actors, and the controller's latest decisions."""
        loads = sorted(
            self._cluster_client.router.loads.values(),
            key=lambda x: (x.status.role == "decode", x.id),
        )
        decisions = [
            {"time": when, "kind": d.kind, "actor": d.subject, "reason": d.reason}
            for when, d in self._cluster_client.decisions
        ]
        sleep_state = self._cluster_client.sleep_state
        return {
            "state": sleep_state.name if sleep_state else None,
            "weight_version": sleep_state.version if sleep_state else None,
            "actors": [_described(load) for load in loads],
            "decisions": decisions,
        }

    async def drain(self, request: Request, actor: str) -> Json:
        """Moves an actor's requests away, and replaces it. Administrative."""
        require_admin(self._config, request)
        if actor not in self._cluster_client.router.loads:
            raise HTTPException(404, f"no live actor has the id {short_repr(actor)}; see /cluster")
        self._cluster_client.drain(actor)
        return _described(self._cluster_client.router.loads[actor])

    async def reset_prefix_cache(self, request: Request) -> Json:
        """Empties every actor's prefix cache. Running requests go on. Administrative."""
        require_admin(self._config, request)
        await self._cluster_client.reset_caches()
        return {"status": "ok"}

    def _limits(self) -> RequestLimits:
        return self._renderer.limits(self._cluster_client.pool_tokens())

    async def _generate(self, request: Request, kind: type[ChatBody | CompletionBody]) -> Response:
        self._cluster_client.require_awake()
        name, limits, desk = request_id(request), self._limits(), self._desk
        dispatcher, work = (
            self._cluster_client.dispatcher,
            partial(desk.reply, name=name, limits=limits),
        )
        with ExitStack() as held:
            with dispatcher.preparing():
                reply, field = await self._on_body(request, kind, work, held)
                first, choices = reply.choices[0].generation.request, len(reply.choices)
                if first.grammar:  # all have the same
                    check = partial(desk.input_processor.check, first, field, choices)
                    await asyncio.get_running_loop().run_in_executor(self._for_grammars, check)
            if choices > 1:
                dispatcher.require_room(choices)
            return GenerationResponse(dispatcher, reply, held.pop_all())

    async def _on_body(
        self,
        request: Request,
        kind: type[Kind],
        work: Callable[[Order[Kind], MediaContext], Result],
        held: ExitStack,
    ) -> Result:
        """The memory of any images and videos counts as taken until `held` is closed."""
        may_have_media = self._renderer.processor and kind in (ChatBody, TokenizeBody)
        reserve = held.enter_context(self._media_room.share()) if may_have_media else None
        data = await read_body(request, reserve)
        name, run = request_id(request), asyncio.get_running_loop().run_in_executor

        def begin() -> Order[Kind] | Result:
            log_body(name, data)
            order = self._desk.order(kind, data)
            return order if order.attachments else work(order, MediaContext())

        threads = self._for_large_bodies if len(data) > _LARGE_BODY_BYTES else self._threads
        outcome = await run(threads, begin)
        if not isinstance(outcome, Order):
            return outcome
        assert reserve
        reserve(min(len(data), MAX_BODY_BYTES))  # the rest counts already
        media_context = await self._desk.input_processor.media.download(
            outcome.attachments, reserve
        )
        has_video = any(attachment.kind == "video" for attachment in outcome.attachments)
        return await run(
            self._for_videos if has_video else self._for_images, work, outcome, media_context
        )


def _described(load: ActorLoad) -> Json:
    report = load.status.report
    return {
        "id": load.id,
        "role": load.status.role,
        "state": load.status.state,
        "node": load.info.node,
        "pid": load.info.pid,
        "rank_pids": [load.info.pid, *load.info.follower_pids],
        "running": report.running,
        "waiting": report.waiting,
        "blocks": asdict(report.blocks),
    }


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case UnknownModel():
            body = error_body(404, str(error), error.field, "model_not_found")
            response = JSONResponse(body, 404)
        case RequestError():
            response = JSONResponse(error_body(400, str(error), error.field), 400)
        case HTTPException(status_code=status):
            response = JSONResponse(error_body(status, error.detail), status, error.headers)
        case ServingError():
            response = refusal_response(error)
        case _:
            response = JSONResponse(error_body(400, "the body did not arrive whole"), 400)
    log_refusal(request_id(request), response.status_code, getattr(error, "field", None))
    return response
