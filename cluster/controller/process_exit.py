"""Waits for the processes of killed actors. Ray counts one as dead before its memory is free."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_PATIENCE_SECONDS = 30

Process = tuple[str, int]  # a node's id, and a pid there


def process_of(handle: Any) -> Process | None:
    entry = ray._private.state.actors(handle._actor_id.hex())
    return (entry["Address"]["NodeID"], entry["Pid"]) if entry.get("Pid") else None


async def survivors(processes: set[Process]) -> set[Process]:
    """Those that are not known to have gone in time. Only a task on their node can see them."""
    by_node: dict[str, list[int]] = {}
    for node, pid in processes:
        by_node.setdefault(node, []).append(pid)
    left = await asyncio.gather(*(_left_on(node, pids) for node, pids in by_node.items()))
    return {(node, pid) for node, pids in zip(by_node, left, strict=True) for pid in pids}


async def _left_on(node: str, pids: list[int]) -> Iterable[int]:
    there: Any = NodeAffinitySchedulingStrategy(node, soft=False)
    task: Any = ray.remote(num_cpus=0, scheduling_strategy=there)(_wait_here)
    try:
        return await asyncio.wait_for(task.remote(pids), 2 * _PATIENCE_SECONDS)
    except (RayError, TimeoutError):
        nodes = await asyncio.to_thread(ray.nodes)
        return pids if any(n["NodeID"] == node and n["Alive"] for n in nodes) else ()


def _wait_here(pids: list[int]) -> list[int]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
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
