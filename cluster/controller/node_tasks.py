"""Work that only a task on a certain node can do, such as waiting for a process there."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tandem.cluster.common import ray_compat

_TIMEOUT_SECONDS = 30

Process = tuple[str, int]  # a node's id, and a pid there
Argument = TypeVar("Argument")
Result = TypeVar("Result")


async def run_on_node(
    node: str, function: Callable[[Argument], Result], argument: Argument
) -> Result:
    on_node: Any = NodeAffinitySchedulingStrategy(node, soft=False)
    task: Any = ray.remote(num_cpus=0, scheduling_strategy=on_node)(function)
    return await task.remote(argument)


async def wait_for_exits(processes: set[Process]) -> set[Process]:
    """Ray counts a killed actor as dead before its memory is free. Returns the processes that are
    not known to have gone in time."""
    by_node: dict[str, list[int]] = {}
    for node, pid in processes:
        by_node.setdefault(node, []).append(pid)
    late = await asyncio.gather(*(_wait_on_node(node, pids) for node, pids in by_node.items()))
    return {(node, pid) for node, pids in zip(by_node, late, strict=True) for pid in pids}


async def _wait_on_node(node: str, pids: list[int]) -> Iterable[int]:
    try:
        return await asyncio.wait_for(run_on_node(node, _wait_locally, pids), 2 * _TIMEOUT_SECONDS)
    except (RayError, TimeoutError):
        alive = await asyncio.to_thread(ray_compat.alive_nodes)
        return pids if any(each.id == node for each in alive) else ()


def _wait_locally(pids: list[int]) -> list[int]:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (pids := list(filter(_holds_memory, pids))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return pids


def _holds_memory(pid: int) -> bool:
    """A process shows as a zombie once its first thread has ended. The last frees the memory."""
    try:
        process = psutil.Process(pid)
        return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
