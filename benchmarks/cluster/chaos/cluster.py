"""Starts the cluster under test: on one machine, or on nodes in network namespaces."""

import os
import secrets
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.cluster.chaos.nodes import ACTORS_PER_NODE, RayNodes
from benchmarks.common.server import serve_command, start_server

INGRESS_REPLICAS = 2


@dataclass(frozen=True)
class Cluster:
    url: str
    root: psutil.Process  # the ancestor of all its processes
    actors: int
    nodes: RayNodes | None = None
    admin_key: str | None = None


def _command(folder: str, actors: int, flags: str) -> list[str]:
    prefill = max(actors // 3, 1)
    flags += f" --prefill {prefill} --decode {actors - prefill} --min-remote-prefill 0"
    flags += " --deterministic --max-num-seqs 32 --num-threads 1 --num-blocks 512"
    flags += " --kv-offloading-size 0.125"
    return serve_command(folder, f"{flags} --api-server-count {INGRESS_REPLICAS}")


@asynccontextmanager
async def on_one_machine(folder: str, actors: int, flags: str) -> AsyncIterator[Cluster]:
    with start_server(_command(folder, actors, flags)) as server:
        yield Cluster(server.url, server.process, actors)


@asynccontextmanager
async def on_nodes(folder: str, actors: int, flags: str, scratch: Path) -> AsyncIterator[Cluster]:
    """Call it in the outer namespace, whose end stops the cluster. There is one spare node."""
    nodes, key = RayNodes(scratch), secrets.token_hex(16)
    for _ in range(-(-actors // ACTORS_PER_NODE) + 1):
        await nodes.add()
    flags += f" --address {nodes.address} --detach --actors-per-device {ACTORS_PER_NODE}"
    flags += " --host 0.0.0.0 --port 8000"  # HAProxy reaches the replicas at the head's address
    variables = os.environ | {"TANDEM_ADMIN_API_KEY": key}
    subprocess.run(_command(folder, actors, flags), check=True, env=variables)

    from tandem.cluster.common import ray_compat

    ray_compat.mute_error_reports()
    ray_compat.connect_to_cluster(nodes.address)
    yield Cluster("http://127.0.0.1:8000", psutil.Process(1), actors, nodes, key)
