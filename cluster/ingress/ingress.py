"""The Serve deployment of an ingress replica: the HTTP API in front of a cluster client."""

from dataclasses import replace
from typing import Any

from fastapi import FastAPI

from tandem.cluster.common import ray_compat
from tandem.cluster.common.clients import ControllerClient
from tandem.cluster.common.messages import ClusterState, IngressStatus, QueueStats
from tandem.cluster.common.metric_counts import CountsBySource
from tandem.cluster.ingress.api.app import Api
from tandem.cluster.ingress.api.request_log import configure_request_log
from tandem.cluster.ingress.cluster_client import ClusterClient
from tandem.core.config import ServeConfig
from tandem.engine.engine_spec import EngineSpec


class Ingress(ray_compat.AsgiIngress):
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, spec: EngineSpec, launch: str, controller_handle: Any
    ) -> None:
        self._launch = launch  # the prefix of its actors' names
        self._controller = ControllerClient(controller_handle)
        configure_request_log(config.enable_log_requests)
        renderer = spec.renderer()
        _ = renderer.vocabulary  # it holds the GIL for up to seconds, so before there are streams
        cluster_client = ClusterClient(config, spec.limits.token_budget, self._exchange)
        self._api = Api(config, renderer, cluster_client, self._controller)

    def asgi_app(self) -> FastAPI:
        return self._api.app

    async def _exchange(
        self, counts: CountsBySource, queued: QueueStats, status: IngressStatus
    ) -> ClusterState:
        """During an update, the controller of another launch may answer. Its actors are ignored."""
        state = await self._controller.exchange(counts, queued, status)
        if state.sleep_state and state.sleep_state.launch == self._launch:
            return state
        return replace(state, actors=[], is_complete=False, sleep_state=None)
