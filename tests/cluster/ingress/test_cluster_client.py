"""An ingress replica that has not found the actors yet, with a scripted controller."""

import asyncio

import pytest

from tandem.cluster.common.errors import Unavailable
from tandem.cluster.common.messages import ClusterState, QueueStats
from tandem.cluster.ingress import cluster_client
from tandem.core.config import ServeConfig
from tests.cluster.snapshots import actor_snapshot


def new_replica(replicas, states):
    config = ServeConfig(model="m", api_server_count=replicas)
    return cluster_client.ClusterClient(config, 100, lambda *_: states.get())


def test_a_request_waits_for_a_replica_that_is_behind_the_others(monkeypatch):
    monkeypatch.setattr(cluster_client, "Connection", lambda *_: None)

    async def scenario():
        states, actor = asyncio.Queue(), actor_snapshot("d", blocks=100)
        replica = new_replica(2, states)
        request = asyncio.create_task(replica.pool_tokens())
        await asyncio.sleep(0.05)
        assert not request.done()
        with pytest.raises(Unavailable, match="loaded the model"):
            replica.require_health()

        replica.router.add(actor.info, actor.status)
        states.put_nowait(ClusterState([actor], True, None, {}, QueueStats()))
        assert await asyncio.wait_for(request, 1) == 1600

    asyncio.run(scenario())


@pytest.mark.parametrize(("replicas", "patience"), [(2, 0.01), (1, 60)])
def test_a_request_is_refused_while_the_model_loads_and_at_once_by_a_lone_replica(
    replicas, patience, monkeypatch
):
    monkeypatch.setattr(cluster_client, "_CATCH_UP_SECONDS", patience)

    async def scenario():
        await asyncio.wait_for(new_replica(replicas, asyncio.Queue()).pool_tokens(), 1)

    with pytest.raises(Unavailable, match="loaded the model"):
        asyncio.run(scenario())
