"""Builds the FastAPI app from the groups of routes.

A route's function name and docstring are its operation id and description in /openapi.json.
"""

from functools import partial

from fastapi_offline import FastAPIOffline

from tandem.cluster.common.controller_client import ControllerClient
from tandem.cluster.ingress.api.anthropic_routes import AnthropicRoutes
from tandem.cluster.ingress.api.auth import add_access_checks
from tandem.cluster.ingress.api.cluster_routes import ClusterRoutes
from tandem.cluster.ingress.api.error_handlers import add_error_handlers
from tandem.cluster.ingress.api.generate.body import Body
from tandem.cluster.ingress.api.lora_routes import LoraRoutes
from tandem.cluster.ingress.api.openai_routes import OpenAIRoutes
from tandem.cluster.ingress.api.openapi_schema import complete_openapi_schema, example_bodies
from tandem.cluster.ingress.api.request_handler import RequestHandler
from tandem.cluster.ingress.api.responses_routes import ResponsesRoutes, load_history
from tandem.cluster.ingress.api.sleep_routes import SleepRoutes
from tandem.cluster.ingress.api.unsupported_routes import add_unsupported_routes
from tandem.cluster.ingress.cluster_client import ClusterClient
from tandem.cluster.ingress.page.routes import add_page
from tandem.cluster.ingress.response_store_client import ResponseStoreClient
from tandem.core.config import ServeConfig
from tandem.core.version import VERSION
from tandem.text.renderer import Renderer


class Api:
    def __init__(
        self,
        config: ServeConfig,
        renderer: Renderer,
        cluster_client: ClusterClient,
        controller: ControllerClient,
        store: ResponseStoreClient,
    ) -> None:
        # Plain FastAPI has the browser fetch Swagger UI from a CDN.
        self.app = app = FastAPIOffline(title="Tandem", version=VERSION, redoc_url=None)
        model_name = config.served_model_names[0]
        handler = RequestHandler(config, renderer, cluster_client, partial(load_history, store))
        body_types: dict[str, type[Body]] = {}
        for routes in (
            OpenAIRoutes(handler),
            ResponsesRoutes(handler, store),
            AnthropicRoutes(handler),
        ):
            routes.add_to(app)
            body_types |= routes.body_types
        add_unsupported_routes(app)
        ClusterRoutes(config, model_name, cluster_client, controller).add_to(app)
        SleepRoutes(config, cluster_client, controller).add_to(app)
        LoraRoutes(config, controller).add_to(app)
        add_page(app, config.metrics_prefix)

        complete_openapi_schema(app, body_types, example_bodies(model_name, renderer))
        add_error_handlers(app)
        add_access_checks(app, config)
