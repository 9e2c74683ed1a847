"""The operator's routes: version, health, metrics, the cluster's state, and administration."""

import time
from dataclasses import asdict

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from tandem.cluster.common.adapter_table import AdapterTable
from tandem.cluster.common.controller_client import ControllerClient
from tandem.cluster.ingress.actor_load import ActorLoad
from tandem.cluster.ingress.api.auth import require_admin
from tandem.cluster.ingress.api.json_encoding import Json
from tandem.cluster.ingress.cluster_client import ClusterClient
from tandem.cluster.metrics.expert_metrics import ExpertMetrics
from tandem.cluster.metrics.exposition import Exposition
from tandem.core.config import ServeConfig
from tandem.core.errors import short_repr
from tandem.core.stats import TIERS
from tandem.core.version import VERSION


class ClusterRoutes:
    def __init__(
        self,
        config: ServeConfig,
        model_name: str,
        cluster_client: ClusterClient,
        controller: ControllerClient,
    ) -> None:
        self._config = config
        self._cluster_client = cluster_client
        self._exposition = Exposition(
            config.metrics_prefix,
            model_name,
            cluster_client.view,
            config.max_loras * config.enable_lora,
        )
        self._experts = ExpertMetrics(config.metrics_prefix, model_name, controller.expert_tokens)

    def add_to(self, app: FastAPI) -> None:
        app.get("/version")(self.version)
        app.get("/health")(self.health)
        app.get("/metrics", response_class=Response)(self.metrics)
        app.get("/cluster")(self.cluster)
        app.post("/cluster/actors/{actor}/drain")(self.drain)
        app.post("/reset_prefix_cache")(self.reset_prefix_cache)

    async def version(self) -> Json:
        return {"version": VERSION}

    async def health(self) -> Json:
        """Answers 200 while a decode actor serves."""
        self._cluster_client.require_health()
        return {"status": "ok"}

    async def metrics(self, experts: bool = True) -> Response:
        """Gives Prometheus text for the whole cluster. experts=false leaves out their tokens."""
        text = await self._exposition.text()
        if experts:
            text += await self._experts.text(self._cluster_client.expert_tokens)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def cluster(self) -> Json:
        """Lists each actor's attention groups, the latest events and the controller's decisions."""
        loads = sorted(
            self._cluster_client.router.loads.values(),
            key=lambda x: (x.status.role == "decode", x.info.actor_id, x.info.group),
        )
        decisions = [
            {"time": when, "kind": d.kind, "actor": d.subject, "reason": d.reason}
            for when, d in self._cluster_client.decisions
        ]
        client = self._cluster_client
        sleep_state, phase = client.sleep_state, client.gate.phase
        state = sleep_state.name if sleep_state else None
        return {
            "time": time.time(),
            "state": "shutting_down" if phase in ("shutting_down", "stopped") else state,
            "weight_version": sleep_state.version if sleep_state else None,
            "actors": [_describe_actor(load, client.models.table) for load in loads],
            "starting": [{"id": actor, "role": role} for actor, role in client.starting.items()],
            "decisions": decisions,
            "events": [asdict(event) for event in client.events.latest],
        }

    async def drain(self, request: Request, actor: str) -> Json:
        """Moves an actor's requests away, and replaces it. Administrative."""
        require_admin(self._config, request)
        if actor not in self._cluster_client.router.loads:
            raise HTTPException(404, f"no live actor has the id {short_repr(actor)}; see /cluster")
        self._cluster_client.drain(actor)
        client = self._cluster_client
        return _describe_actor(client.router.loads[actor], client.models.table)

    async def reset_prefix_cache(self, request: Request) -> Json:
        """Empties every actor's prefix cache. Running requests go on. Administrative."""
        require_admin(self._config, request)
        await self._cluster_client.reset_caches()
        return {"status": "ok"}


def _describe_actor(load: ActorLoad, adapters: AdapterTable) -> Json:
    report, names = load.status.report, adapters.names
    return {
        "id": load.id,
        "role": load.status.role,
        "state": load.status.state,
        "node": load.info.node,
        "pid": load.info.pid,
        "rank_pids": [rank.pid for rank in load.info.ranks],
        "rank_nodes": [rank.node for rank in load.info.ranks],
        "actor": load.info.actor_id,
        "group": load.info.group,
        "layout": load.info.layout.settings,
        "adapters": sorted(names[each] for each in report.adapters.resident if each in names),
        "running": report.running,
        "waiting": report.waiting,
        "blocks": asdict(report.blocks),
        "host_blocks": asdict(report.host_tier.blocks),
        "prefix_cache": {
            "queries": report.counters.prefix_cache_queries,
            "hits": {tier: report.counters.hits_in(tier) for tier in TIERS},
        },
    }
