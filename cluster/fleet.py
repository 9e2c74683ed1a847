"""The controller's hold on the workers: it starts, watches and kills them.

They are detached and named, so they outlive a controller, and the next one finds them again.
"""

import asyncio
import logging
import math
import secrets
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from tandem.cluster.link import NAMESPACE, answer
from tandem.cluster.policy.decide import TICK_SECONDS
from tandem.cluster.policy.terms import Seen
from tandem.cluster.worker import Worker
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tandem.core.messages import Drain, RoleName, Switch
from tandem.engine.setup import Blueprint

logger = logging.getLogger("ray.serve.tandem")

_LONGEST_BACK_OFF_SECONDS = 60


@dataclass(frozen=True)
class Share:
    """What an actor asks of Ray. One that fits on no node makes Ray's autoscaler add a node."""

    sharers: int
    resources: dict[str, float]

    @classmethod
    def of(cls, config: ServeConfig, blueprint: Blueprint) -> "Share":
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        on_gpu = blueprint.backend.device == "cuda"
        devices = sum(node.get("GPU", 0) if on_gpu else 1 for node in nodes)
        most = config.max_actors or config.prefill + config.decode
        sharers = config.actors_per_device or math.ceil(most / max(devices, 1))
        card = int(bool(devices or config.actors_per_device))  # or else Ray sees none, now or later
        whole = card if on_gpu else min(node.get("CPU", 0) for node in nodes)
        part = whole // sharers or math.floor(1e4 * whole / sharers) / 1e4  # as Ray wants it
        return cls(sharers, {"num_cpus": 0, "num_gpus": part} if on_gpu else {"num_cpus": part})


class Fleet:
    def __init__(self, config: ServeConfig, blueprint: Blueprint, share: Share) -> None:
        self.actors: dict[str, Seen] = {}
        self.starting: dict[str, RoleName] = {}
        self.fault: str | None = None  # why the latest start failed, if it did
        self.losses = 0
        self._arguments = (config, blueprint, share.sharers)
        self._resources = share.resources
        self._handles: dict[str, Any] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._failures = 0  # in a row
        self._any_loaded = False

    async def adopt(self) -> None:
        """Finds an earlier controller's actors, and waits for those that can answer."""
        named = await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True)
        names = [actor["name"] for actor in named if actor["namespace"] == NAMESPACE]
        await asyncio.gather(*map(self._adopt, names))

    def start(self, role: RoleName) -> None:
        name = f"actor-{secrets.token_hex(4)}"  # never one that peers have seen die
        worker: Any = ray.remote(Worker).options(
            name=name,
            namespace=NAMESPACE,
            lifetime="detached",
            max_concurrency=100_000,  # each peer keeps a call waiting
            **self._resources,
        )
        self._follow(name, role, worker.remote(name, role, *self._arguments))

    def send(self, name: str, message: object) -> None:
        if isinstance(message, Drain | Switch):  # or the next tick might pick another actor too
            seen = self.actors[name]
            status = replace(seen.status, state="draining" if message == Drain() else "switching")
            self.actors[name] = replace(seen, status=status)
        self._handles[name].deliver.remote(None, [message])

    def stop(self, name: str) -> None:
        self.actors.pop(name, None)
        self.starting.pop(name, None)
        if handle := self._handles.pop(name, None):
            ray.kill(handle)

    def stop_all(self) -> None:
        for name in list(self._handles):
            self.stop(name)

    async def _adopt(self, name: str) -> None:
        role: RoleName = "decode"  # a guess for one that waits for a node
        with suppress(ValueError, RayActorError):
            handle = await asyncio.to_thread(ray.get_actor, name, NAMESPACE)
            with suppress(TimeoutError):
                role = await asyncio.wait_for(_call(handle.first_role), 2)
                info = await asyncio.wait_for(_call(handle.info), 2)
                self.actors[name] = Seen(info, await answer(handle.status.remote()))
            self._follow(name, role, handle)

    def _follow(self, name: str, role: RoleName, handle: Any) -> None:
        self._handles[name] = handle
        if name not in self.actors:
            self.starting[name] = role
        task = asyncio.create_task(self._watch(name, handle))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _watch(self, name: str, handle: Any) -> None:
        try:
            info = await handle.info.remote()
        except Exception as error:
            if name in self._handles:
                await self._back_off(name, error)
            return
        self.fault, self._failures, self._any_loaded = None, 0, True
        try:
            while True:
                before, status = self.actors.get(name), await answer(handle.status.remote())
                if name not in self._handles:
                    return
                if self.actors.get(name) is before:  # else it is older than what `send` noted
                    self.actors[name] = Seen(info, status)
                self.starting.pop(name, None)
                await asyncio.sleep(TICK_SECONDS)
        except Exception as error:
            if name in self._handles:
                logger.warning(
                    "%s is %s", name, "silent" if type(error) is TimeoutError else "dead"
                )
                self.losses += 1
                self.stop(name)

    async def _back_off(self, name: str, error: Exception) -> None:
        """It counts as starting for a while, which delays the next try."""
        cause = error.cause if isinstance(error, RayTaskError) else None
        if isinstance(cause, TandemError):
            self.fault = str(cause)
        elif cause:
            self.fault = f"{name} could not load the model: {cause!r}"
        logger.error(self.fault if cause else f"{name} died while it loaded the model")
        self._failures += 1
        if not cause and (self._failures > 2 or not self._any_loaded):
            self.fault = f"{name} died while it loaded the model, perhaps for lack of memory"
        ray.kill(self._handles[name])
        await asyncio.sleep(min(2**self._failures, _LONGEST_BACK_OFF_SECONDS))
        self.stop(name)


async def _call(method: Any) -> Any:
    return await method.remote()
