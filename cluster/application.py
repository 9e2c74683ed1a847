"""The Ray Serve application: an ingress and a controller."""

from typing import Any

from fastapi import FastAPI
from ray import serve

from tandem.cluster.api.journal import open_journal
from tandem.cluster.api.routes import Api
from tandem.cluster.controller import Controller
from tandem.cluster.fleet import Share
from tandem.cluster.outpost import Outpost
from tandem.core.config import ServeConfig
from tandem.engine.setup import Blueprint

APPLICATION = "tandem"
CONTROLLER = "controller"


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, blueprint: Blueprint, controller: Any
    ) -> None:
        open_journal(config.enable_log_requests)
        prompter = blueprint.prompter()
        _ = prompter.vocabulary  # now, and not while it has streams
        outpost = Outpost(config, blueprint.limits.token_budget, controller.exchange.remote)
        self._api = Api(config, prompter, outpost)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api.app


def application(config: ServeConfig, blueprint: Blueprint, share: Share) -> Any:
    deployment: Any = serve.deployment
    options = {
        "ray_actor_options": {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
        "logging_config": {"enable_access_log": False},
        "max_ongoing_requests": 100_000,  # the dispatcher has its own limit
        "health_check_period_s": 2,
        "health_check_timeout_s": 10,
    }
    controller = deployment(Controller, name=CONTROLLER, **options)
    ingress = deployment(
        serve.ingress()(Ingress), name="ingress", num_replicas=config.api_server_count, **options
    )
    return ingress.bind(config, blueprint, controller.bind(config, blueprint, share))
