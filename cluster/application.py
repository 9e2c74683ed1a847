"""The Ray Serve application: an ingress and a controller."""

import os
from dataclasses import replace
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.context import _get_global_client

from tandem.cluster.common.messages import Presence
from tandem.cluster.controller.controller import Board, Controller
from tandem.cluster.controller.policy.bounds import Held
from tandem.cluster.controller.worker_manager import Share
from tandem.cluster.ingress.api.request_log import open_journal
from tandem.cluster.ingress.api.routes import Api
from tandem.cluster.ingress.cluster_client import Outpost
from tandem.cluster.ingress.request_stats import Ledger
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tandem.engine.setup import Blueprint, sketch

CONTROLLER = "controller"

_KEYS = {"api_key": "TANDEM_API_KEY", "admin_api_key": "TANDEM_ADMIN_API_KEY"}
_NOT_IN_ARGS = {
    **{key: f"Serve logs them, so set {name} on the nodes" for key, name in _KEYS.items()},
    **dict.fromkeys(("host", "port"), "set it in http_options"),
    **dict.fromkeys(("address", "detach"), "it is for `tandem serve`"),
}


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, blueprint: Blueprint, prefix: str, controller: Any
    ) -> None:
        async def exchange(ledger: Ledger, held: Held, presence: Presence) -> Board:
            """During an update, the controller of another model may answer."""
            board: Board = await controller.exchange.remote(ledger, held, presence)
            if board.phase and board.phase.launch == prefix:
                return board
            return replace(board, actors=[], is_complete=False, phase=None)

        open_journal(config.enable_log_requests)
        prompter = blueprint.prompter()
        _ = prompter.vocabulary  # now, and not while it has streams
        outpost = Outpost(config, blueprint.limits.token_budget, exchange)
        self._api = Api(config, prompter, outpost, controller)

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
    return ingress.bind(config, blueprint, share.prefix, controller.bind(config, blueprint, share))


def build(args: dict[str, Any]) -> Any:
    """The `import_path` of a Serve config. It runs on some node, once Serve has started."""
    for key in args:
        if reason := _NOT_IN_ARGS.get(str(key).replace("-", "_")):
            raise TandemError(f"{key} cannot be among the args; {reason}")
    keys = {key: os.environ.get(name) or None for key, name in _KEYS.items()}
    # The host decides whether administrative routes are open, so it must be the true one.
    host, port = listening_address() or ("0.0.0.0", None)
    config = ServeConfig.from_mapping(args | keys | {"host": host, "port": port})
    config, blueprint = fit_to_cluster(config)
    return application(config, blueprint, Share.of(config, blueprint))


def listening_address() -> tuple[str, int] | None:
    """Serve's, if it runs. It keeps the one that it started with, whatever it is told later."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return (client.http_config.host or "0.0.0.0", client.http_config.port) if client else None


def fit_to_cluster(config: ServeConfig) -> tuple[ServeConfig, Blueprint]:
    """This machine may have no GPU and no weights, and the nodes that will may not be there yet."""
    has_gpus = bool(ray.cluster_resources().get("GPU"))
    if not (config.device or has_gpus):
        raise TandemError(
            "no node of the cluster has a GPU; set the device to cuda to wait for one, or to cpu"
        )
    device = config.device or "cuda"
    if device == "cuda" and not has_gpus:
        config = config.model_copy(update={"actors_per_device": config.actors_per_device or 1})
    return config, sketch(config, device)
