"""NEEDS A DOCSTRING."""

from dataclasses import replace
from typing import Any

from fastapi import FastAPI

from tandem.cluster.common.messages import ClusterState, IngressStatus, QueueStats
from tandem.cluster.common.metric_counts import CountsBySource
from tandem.cluster.ingress.api.request_log import open_journal
from tandem.cluster.ingress.api.routes import Api
from tandem.cluster.ingress.cluster_client import ClusterClient
from tandem.core.config import ServeConfig
from tandem.engine.setup import Blueprint


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, blueprint: Blueprint, prefix: str, controller: Any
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

        open_journal(config.enable_log_requests)
        prompter = blueprint.prompter()
        _ = prompter.vocabulary  # now, and not while it has streams
        cluster_client = ClusterClient(config, blueprint.limits.token_budget, exchange)
        self._api = Api(config, prompter, cluster_client, controller)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api.app
