"""The Ray Serve application: ingress replicas, which start a controller, which starts workers."""

import json
import os
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray import serve

from tandem.cluster.common import ray_compat
from tandem.cluster.common.controller_client import ControllerFactory
from tandem.cluster.controller.controller import find_controller
from tandem.cluster.controller.launch import Launch
from tandem.cluster.controller.launch_registry import launch_id_for
from tandem.cluster.controller.resources import RankResources
from tandem.cluster.ingress.ingress import Ingress
from tandem.cluster.worker.worker import Worker
from tandem.core.config import ServeConfig
from tandem.core.default_roles import with_default_roles
from tandem.core.errors import TandemError
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.spec_resolution import resolve_spec

_LONGEST_STREAM_SECONDS = 3600  # that a replica may still send after an update has replaced it

_KEYS = {"api_key": "TANDEM_API_KEY", "admin_api_key": "TANDEM_ADMIN_API_KEY"}
_NOT_IN_ARGS = {
    **{key: f"Serve logs them, so set {name} on the nodes" for key, name in _KEYS.items()},
    **dict.fromkeys(("host", "port"), "set it in http_options"),
    **dict.fromkeys(("address", "detach", "replace"), "it is for `tandem serve`"),
}


def application(
    config: ServeConfig, spec: EngineSpec, resources: RankResources, is_private: bool = False
) -> Any:
    deployment: Any = serve.deployment
    ingress = deployment(
        serve.ingress()(Ingress),
        name="ingress",
        num_replicas=config.api_server_count,
        ray_actor_options={"num_cpus": 0, "resources": {ray_compat.HEAD_NODE_RESOURCE: 0.001}},
        logging_config={"enable_access_log": False},
        max_ongoing_requests=100_000,  # the dispatcher has its own limit
        health_check_period_s=2,
        health_check_timeout_s=10,
        # In an update the old replicas stay until the new ones run, and then all leave together.
        max_surge_percent=100,
        rolling_update_percentage=1.0,
        graceful_shutdown_timeout_s=max(config.shutdown_timeout + 30, _LONGEST_STREAM_SECONDS),
    )
    return ingress.bind(config, spec, controller_factory(config, spec, resources, is_private))


def controller_factory(
    config: ServeConfig, spec: EngineSpec, resources: RankResources, is_private: bool
) -> ControllerFactory:
    return partial(find_controller, Launch(Worker, config, spec, resources, is_private))


def build(args: dict[str, Any]) -> Any:
    """The `import_path` of a Serve config. It runs on some node, once Serve has started."""
    for key in args:
        if reason := _NOT_IN_ARGS.get(str(key).replace("-", "_")):
            raise TandemError(f"{key} cannot be among the args; {reason}")
    keys = {key: os.environ.get(name) or None for key, name in _KEYS.items()}
    # The host decides whether administrative routes are open, so it must be the true one.
    host, port = ray_compat.serve_http_address() or ("0.0.0.0", None)
    config = ServeConfig.from_mapping(args | keys | {"host": host, "port": port})
    config, spec = fit_to_cluster(config)
    resources = RankResources.of(config, spec)
    deployment = json.dumps(
        [args, ray.get_runtime_context().runtime_env], sort_keys=True, default=str
    )
    resources = replace(resources, prefix=launch_id_for(deployment, resources.prefix))
    return application(config, spec, resources)


def fit_to_cluster(config: ServeConfig) -> tuple[ServeConfig, EngineSpec]:
    """This machine may have no GPU and no weights, and the nodes that will may not be there yet."""
    has_gpus = ray_compat.cluster_has_gpus()
    if not (config.device or has_gpus):
        raise TandemError(
            "no node of the cluster has a GPU; set the device to cuda to wait for one, or to cpu"
        )
    device = config.device or "cuda"
    if device == "cuda" and not has_gpus:
        config = config.model_copy(update={"actors_per_device": config.actors_per_device or 1})
    if device == "cuda":
        gpus = int(sum(node.num_gpus for node in ray_compat.alive_nodes()))
        config, notice = with_default_roles(config, gpus)
        if notice:
            print(notice, file=sys.stderr, flush=True)
    spec = resolve_spec(config, device)
    assert isinstance(spec.config, ServeConfig)
    return spec.config, spec
