"""OpenAI's routes, with /tokenize and /detokenize. Bad requests end here, and reach no actor."""

import time
from contextlib import ExitStack
from functools import partial

from fastapi import FastAPI, Request, Response

from tandem.cluster.ingress.api.async_preprocessor import AsyncPreprocessor
from tandem.cluster.ingress.api.body_reader import BodyReader
from tandem.cluster.ingress.api.client_address import client_address
from tandem.cluster.ingress.api.json_encoding import Json, json_response
from tandem.cluster.ingress.api.memory_budget import MemoryBudget
from tandem.cluster.ingress.api.openai.protocol import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from tandem.cluster.ingress.api.openai.streaming import GenerationResponse
from tandem.cluster.ingress.api.preprocessor import ParsedBody, Preprocessor
from tandem.cluster.ingress.api.request_log import get_request_id
from tandem.cluster.ingress.cluster_client import ClusterClient
from tandem.core.config import ServeConfig
from tandem.core.request import RequestLimits
from tandem.media.connector import MediaContext
from tandem.text.renderer import Renderer

BODY_TYPES: dict[str, type[Body]] = {  # by path, for /openapi.json
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


class OpenAIRoutes:
    def __init__(
        self, config: ServeConfig, renderer: Renderer, cluster_client: ClusterClient
    ) -> None:
        self._renderer = renderer
        self._cluster_client = cluster_client
        self._preprocessor = Preprocessor(config, renderer)
        media_budget = MemoryBudget(
            config.max_media_memory << 20, "images and videos", "--max-media-memory"
        )
        self._async_preprocessor = AsyncPreprocessor(
            self._preprocessor,
            BodyReader(config.max_body_memory << 20),
            media_budget if renderer.processor else None,
        )
        self._created = int(time.time())
        self.model_name = self._preprocessor.model_name

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.complete)
        app.get("/v1/models")(self.models)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)

    async def chat(self, request: Request) -> Response:
        """Answers a conversation, whole or as server-sent events."""
        return await self._generate(request, ChatBody)

    async def complete(self, request: Request) -> Response:
        """Continues one prompt or several, whole or as server-sent events."""
        return await self._generate(request, CompletionBody)

    async def models(self) -> Json:
        limits = await self._limits()
        model = {
            "id": self.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "tandem",
            "max_model_len": limits.max_length,
        }
        return {"object": "list", "data": [model]}

    async def tokenize(self, request: Request) -> Response:
        """Gives the token ids of a prompt, or of messages in the chat template."""
        limits = await self._limits()

        def work(parsed: ParsedBody[TokenizeBody], media_context: MediaContext) -> Response:
            return json_response(self._preprocessor.tokenize(parsed, media_context, limits))

        with ExitStack() as resources:
            return await self._async_preprocessor.process(request, TokenizeBody, work, resources)

    async def detokenize(self, request: Request) -> Response:
        """Gives the text of token ids, special ones included."""
        limits = await self._limits()

        def work(parsed: ParsedBody[DetokenizeBody], _: MediaContext) -> Response:
            return json_response(self._preprocessor.detokenize(parsed, limits))

        return await self._async_preprocessor.process(request, DetokenizeBody, work, ExitStack())

    async def _limits(self) -> RequestLimits:
        return self._renderer.limits(await self._cluster_client.pool_tokens())

    async def _generate(
        self, request: Request, body_type: type[ChatBody | CompletionBody]
    ) -> Response:
        self._cluster_client.require_awake()
        request_id, limits = get_request_id(request), await self._limits()
        address, prepare = client_address(request), self._preprocessor.prepare_response
        work = partial(prepare, request_id=request_id, limits=limits, address=address)
        preprocessor, dispatcher = self._async_preprocessor, self._cluster_client.dispatcher
        dispatcher.require_room(1, address)  # so that no body is read in vain
        with ExitStack() as resources:
            with ExitStack() as preparing:

                def admit() -> None:
                    """Not before the body is whole, or stalled uploads could take all the room."""
                    self._cluster_client.require_awake()
                    preparing.enter_context(dispatcher.preparing(address))

                builder, field = await preprocessor.process(
                    request, body_type, work, resources, admit
                )
                await preprocessor.check_grammar(builder, field)
            generations = [choice.generation for choice in builder.choices]
            resources.enter_context(dispatcher.reserving(generations))
            return GenerationResponse(dispatcher, builder, resources.pop_all())
