"""Starts the prefill and decode actors, and knows which of them are alive."""

import asyncio
import math
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from tandem.cluster.link import NAMESPACE, until_death
from tandem.cluster.worker import ActorInfo, Worker
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tandem.core.messages import RoleName
from tandem.engine.setup import Blueprint


class Controller:
    """The actors are detached and named, so a restarted controller finds them again."""

    def __init__(self, config: ServeConfig, blueprint: Blueprint) -> None:
        roles: list[RoleName] = ["prefill"] * config.prefill
        roles += ["decode"] * config.decode
        cards = (
            int(ray.cluster_resources().get("GPU", 0)) if blueprint.backend.device == "cuda" else 0
        )
        sharers = math.ceil(len(roles) / max(cards, 1))
        self._handles: dict[str, Any] = {}
        for index, role in enumerate(roles):
            name = f"actor-{index}"
            worker: Any = ray.remote(Worker).options(
                name=name,
                namespace=NAMESPACE,
                lifetime="detached",
                get_if_exists=True,
                num_cpus=0,
                num_gpus=math.floor(1e4 / sharers) / 1e4 if cards else 0,
                max_concurrency=100_000,  # each peer keeps a call waiting
            )
            self._handles[name] = worker.remote(
                name, role, blueprint, sharers, config.min_remote_prefill
            )
        self._live: dict[str, ActorInfo] = {}
        self._watchers: set[asyncio.Task[None]] = set()
        self._started = asyncio.gather(*map(self._await_start, self._handles))

    async def start_fault(self) -> str | None:
        """Waits until every actor has loaded the model, or failed to."""
        return next(filter(None, await asyncio.shield(self._started)), None)

    async def actors(self) -> list[ActorInfo]:
        await self.start_fault()
        return [self._live[name] for name in self._handles if name in self._live]

    async def _await_start(self, name: str) -> str | None:
        try:
            self._live[name] = await self._handles[name].info.remote()
        except RayTaskError as error:
            if isinstance(error.cause, TandemError):
                return str(error.cause)
            return f"{name} could not load the model: {error.cause!r}"
        except RayActorError:
            return f"{name} died while it loaded the model, perhaps for lack of memory"
        self._watchers.add(asyncio.create_task(self._watch(name)))
        return None

    async def _watch(self, name: str) -> None:
        with suppress(RayActorError):
            await until_death(self._handles[name])
        del self._live[name]

    def __del__(self) -> None:
        """Serve calls this when the application is deleted."""
        for handle in self._handles.values():
            ray.kill(handle)
