"""Takes a request of any dialect from its body to its response. Bad ones reach no actor."""

from collections.abc import Callable
from contextlib import ExitStack

from fastapi import Request, Response

from tandem.cluster.ingress.api.async_preprocessor import (
    AsyncPreprocessor,
    LoadHistory,
    PromptBodyT,
)
from tandem.cluster.ingress.api.client_address import client_address
from tandem.cluster.ingress.api.generate.builder import PreparedRequest, ResponseBuilder
from tandem.cluster.ingress.api.generate.request import GenerateRequest
from tandem.cluster.ingress.api.generation_response import GenerationResponse
from tandem.cluster.ingress.api.json_encoding import Json, json_response
from tandem.cluster.ingress.api.preprocessor import Preprocessor
from tandem.cluster.ingress.api.request_log import get_request_id
from tandem.cluster.ingress.cluster_client import ClusterClient
from tandem.core.config import ServeConfig
from tandem.core.request import RequestLimits
from tandem.media.connector import MediaContext
from tandem.text.renderer import Renderer


class RequestHandler:
    def __init__(
        self,
        config: ServeConfig,
        renderer: Renderer,
        cluster_client: ClusterClient,
        load_history: LoadHistory,
    ) -> None:
        self._renderer = renderer
        self._cluster_client = cluster_client
        self.preprocessor = Preprocessor(config, renderer, cluster_client.models)
        self.async_preprocessor = AsyncPreprocessor(config, self.preprocessor, load_history)

    async def limits(self) -> RequestLimits:
        return self._renderer.limits(await self._cluster_client.pool_tokens())

    async def generate(
        self,
        request: Request,
        body_type: type[PromptBodyT],
        make_builder: Callable[[PreparedRequest, PromptBodyT], ResponseBuilder],
    ) -> Response:
        self._cluster_client.require_awake()
        request_id, limits = get_request_id(request), await self.limits()
        address, dispatcher = client_address(request), self._cluster_client.dispatcher

        def work(
            body: PromptBodyT, asked: GenerateRequest, media: MediaContext
        ) -> tuple[PreparedRequest, ResponseBuilder]:
            prepared = self.preprocessor.prepare(
                asked, media, request_id, limits, address, body.model
            )
            return prepared, make_builder(prepared, body)

        dispatcher.require_room(1, address)  # so that no body is read in vain
        with ExitStack() as resources:
            resources.enter_context(self._cluster_client.models.holding())
            with ExitStack() as preparing:

                def admit() -> None:
                    """Not before the body is whole, or stalled uploads could take all the room."""
                    self._cluster_client.require_awake()
                    preparing.enter_context(dispatcher.preparing(address))

                prepared, builder = await self.async_preprocessor.process(
                    request, body_type, work, resources, admit
                )
                await self.async_preprocessor.check_grammar(prepared)
                builder.fields["weight_version"] = await self._cluster_client.weight_version()
            generations = [choice.generation for choice in builder.choices]
            resources.enter_context(dispatcher.reserving(generations))
            return GenerationResponse(dispatcher, builder, resources.pop_all())

    async def tokenize(
        self,
        request: Request,
        body_type: type[PromptBodyT],
        describe: Callable[[PromptBodyT, list[int]], Json],
    ) -> Response:
        """`describe` makes the response of the prompt's tokens, in a thread."""

        def work(body: PromptBodyT, asked: GenerateRequest, media: MediaContext) -> Response:
            return json_response(describe(body, self.preprocessor.tokenize(asked, media)))

        with ExitStack() as resources:
            return await self.async_preprocessor.process(request, body_type, work, resources)
