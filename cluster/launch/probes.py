"""The Ray side of `tandem doctor --address`: actors on chosen nodes, and calls with a deadline.

The actors belong to the command, so they end with it, however it ends.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tandem.cluster.common import ray_compat
from tandem.cluster.common.clients import ActorClient, start_actor
from tandem.cluster.launch.deploy import last_line
from tandem.core.errors import TandemError

Api = TypeVar("Api")

_MAX_CONCURRENT_CALLS = 1000  # so that one that hangs holds up no other


class ProbeTimeout(TandemError):
    pass


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    has_cpus: bool  # a head often offers none, and then runs no actor
    gpus: int
    free_gpus: int  # that Ray has given to nobody, even in part


def list_nodes() -> list[Node]:
    free = ray_compat.free_resources()
    nodes = [
        Node(
            node.id,
            node.ip_address,
            bool(node.num_cpus),
            int(node.num_gpus),
            int(free.get(node.id, {}).get("GPU", 0)),
        )
        for node in ray_compat.alive_nodes()
    ]
    return sorted(nodes, key=lambda node: _sort_key(node.address))


def start_probe(probe_class: Callable[[str], Api], node: Node, on_gpu: bool) -> ActorClient[Api]:
    """The class takes its node's address."""
    options = {
        "num_cpus": 0,
        "num_gpus": int(on_gpu),
        "max_concurrency": _MAX_CONCURRENT_CALLS,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=False),
    }
    return start_actor(probe_class, options, node.address)


def stop_probe(probe: ActorClient[Any]) -> None:
    ray.kill(probe.handle)


def assigned_gpus() -> list[str]:
    """A probe's own, in the form of CUDA_VISIBLE_DEVICES."""
    return ray.get_runtime_context().get_accelerator_ids()["GPU"]


def wait_for_all(calls: Sequence[tuple[Node, Any]], seconds: float) -> list[Any]:
    """The results of calls to probes on those nodes. Raises at the first failure, since the others
    may be waiting for the one that failed."""
    deadline, pending = time.monotonic() + seconds, {call: node for node, call in calls}
    while pending:
        done, _ = ray.wait(list(pending), timeout=max(deadline - time.monotonic(), 0))
        if not done:
            silent = ", ".join(dict.fromkeys(node.address for node in pending.values()))
            raise ProbeTimeout(f"{silent} did not finish in {seconds:g} s")
        node = pending.pop(done[0])
        try:
            ray.get(done[0], timeout=seconds)
        except RayError as error:
            raise TandemError(f"on {node.address}, {_describe(error)}") from None
    return ray.get([call for _, call in calls])


def _describe(error: RayError) -> str:
    if isinstance(error, RayTaskError):
        return str(error.cause) if isinstance(error.cause, TandemError) else repr(error.cause)
    if isinstance(error, RayActorError):
        return f"the probe's process ended or could not start ({last_line(error)})"
    return last_line(error)


def _sort_key(address: str) -> bytes:
    try:
        return ip_address(address).packed
    except ValueError:  # a name
        return address.encode()
