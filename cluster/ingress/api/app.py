"""Builds the FastAPI app from the groups of routes.

A route's function name and docstring are its operation id and description in /openapi.json.
"""

from fastapi_offline import FastAPIOffline

from tandem.cluster.common.controller_client import ControllerClient
from tandem.cluster.ingress.api.auth import add_access_checks
from tandem.cluster.ingress.api.cluster_routes import ClusterRoutes
from tandem.cluster.ingress.api.error_handlers import add_error_handlers
from tandem.cluster.ingress.api.openai_routes import BODY_TYPES, OpenAIRoutes
from tandem.cluster.ingress.api.openapi_schema import complete_openapi_schema, example_bodies
from tandem.cluster.ingress.api.sleep_routes import SleepRoutes
from tandem.cluster.ingress.cluster_client import ClusterClient
from tandem.cluster.ingress.page.routes import add_page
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
    ) -> None:
        # Plain FastAPI has the browser fetch Swagger UI from a CDN.
        self.app = app = FastAPIOffline(title="Tandem", version=VERSION, redoc_url=None)
        openai_routes = OpenAIRoutes(config, renderer, cluster_client)
        openai_routes.add_to(app)
        ClusterRoutes(config, openai_routes.model_name, cluster_client).add_to(app)
        SleepRoutes(config, cluster_client, controller).add_to(app)
        add_page(app, config.metrics_prefix)

        complete_openapi_schema(app, BODY_TYPES, example_bodies(openai_routes.model_name, renderer))
        add_error_handlers(app)
        add_access_checks(app, config)
