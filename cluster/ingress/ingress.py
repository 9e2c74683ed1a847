"""NEEDS A DOCSTRING."""

from dataclasses import replace
from typing import Any

from fastapi import FastAPI

from tandem.cluster.common.messages import ClusterState, IngressStatus, QueueStats
from tandem.cluster.common.metric_counts import CountsBySource
from tandem.cluster.ingress.api.request_log import configure_request_log
from tandem.cluster.ingress.api.routes import Api
from tandem.cluster.ingress.cluster_client import ClusterClient
from tandem.core.config import ServeConfig
from tandem.engine.spec import EngineSpec


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, spec: EngineSpec, prefix: str, controller: Any
    ) -> None:
        async def exchange(
            counts_by_source: CountsBySource, queued: QueueStats, ingress_status: IngressStatus
        ) -> ClusterState:
            """During an update, the controller of another model may answer."""
            cluster_state: ClusterState = await controller.exchange.remote(
                counts_by_source, queued, ingress_status
            )
            if cluster_state.sleep_state and cluster_state.sleep_state.launch == prefix:
                return cluster_state
            return replace(cluster_state, actors=[], is_complete=False, sleep_state=None)

        configure_request_log(config.enable_log_requests)
        renderer = spec.renderer()
        _ = renderer.vocabulary  # now, and not while it has streams
        cluster_client = ClusterClient(config, spec.limits.token_budget, exchange)
        self._api = Api(config, renderer, cluster_client, controller)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api.app
