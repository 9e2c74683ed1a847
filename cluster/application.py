"""The Ray Serve application: an ingress and a controller."""

from typing import Any

from fastapi import FastAPI
from ray import serve

from tandem.cluster.api.routes import Api
from tandem.cluster.controller import Controller
from tandem.cluster.dispatcher import Dispatcher
from tandem.cluster.metrics import Metrics
from tandem.core.config import ServeConfig
from tandem.engine.setup import Blueprint

APPLICATION = "tandem"
CONTROLLER = "controller"


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, blueprint: Blueprint, controller: Any
    ) -> None:
        name = config.served_model_name or config.model
        metrics = Metrics(name)
        dispatcher = Dispatcher(controller.actors.remote, metrics)
        self._api = Api(name, blueprint.prompter(), dispatcher, metrics)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api.app


def application(config: ServeConfig, blueprint: Blueprint) -> Any:
    deployment: Any = serve.deployment
    options = {
        "ray_actor_options": {"num_cpus": 0},
        "logging_config": {"enable_access_log": False},
        "max_ongoing_requests": 100_000,  # the actors do the queueing
    }
    controller = deployment(Controller, name=CONTROLLER, **options).bind(config, blueprint)
    ingress = deployment(
        serve.ingress()(Ingress), name="ingress", num_replicas=config.api_server_count, **options
    )
    return ingress.bind(config, blueprint, controller)
