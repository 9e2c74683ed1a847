"""The controller's side of /sleep and /wake_up.

To sleep is to have no actors. So weights, KV, CUDA contexts and Ray's reservations all go, and no
block can outlive the weights that it came from.
"""

import asyncio
import logging
import pickle
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put

from tandem.cluster.common.connection import NAMESPACE, SILENCE_SECONDS
from tandem.cluster.common.errors import Conflict, LoadFailed, Refusal, TimedOut
from tandem.cluster.common.messages import Origin, Phase, Presence
from tandem.cluster.controller.reload import BadCheckpoint, blueprint_for, locate
from tandem.cluster.controller.worker_manager import Fleet
from tandem.core.errors import RequestError, TandemError, brief
from tandem.engine.setup import Blueprint

logger = logging.getLogger("ray.serve.tandem")

_ABSENT_SECONDS = SILENCE_SECONDS + 2  # by then a replica has given up a call and made the next

Outcome = Phase | Refusal | RequestError  # an error is returned, or Serve would log it as ours


class Roll:
    """The ingress replicas, as they last reported."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._began = time.monotonic()
        self._heard: dict[str, tuple[float, Presence]] = {}

    def note(self, presence: Presence) -> None:
        self._heard[presence.id] = time.monotonic(), presence

    def all_say(self, holds: Callable[[Presence], bool]) -> bool:
        since = time.monotonic() - _ABSENT_SECONDS
        self._heard = {name: last for name, last in self._heard.items() if last[0] > since}
        is_full = len(self._heard) >= self._expected or self._began < since
        return is_full and all(holds(presence) for _, presence in self._heard.values())


class Sleeper:
    """Calls take turns, and each runs to its end whatever becomes of its caller.

    Only `awake` and `asleep` are saved, so after a crash a call has happened wholly or not at all.
    """

    def __init__(self, fleet: Fleet, launch: Blueprint, prefix: str, replicas: int) -> None:
        saved = _internal_kv_get(prefix, namespace=NAMESPACE)
        self.phase: Phase = pickle.loads(saved) if saved else Phase(prefix)
        self.roll = Roll(replicas)
        self._fleet = fleet
        self._launch = launch
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[Outcome]] = set()
        fleet.renew(blueprint_for(self.phase.origin, launch), self.phase.digest)

    async def resume(self) -> None:
        """Takes over from an earlier controller, if there was one."""
        async with self._turn:
            await self._fleet.adopt()
            if not self.phase.has_actors:
                self._fleet.dismiss()

    def save_digest(self) -> None:
        """Of the launch's weights, which is known once an actor has loaded them."""
        if self.phase.name == "awake" and self.phase.digest != self._fleet.digest:
            self._enter(replace(self.phase, digest=self._fleet.digest))

    def forget(self) -> None:
        _internal_kv_del(self.phase.launch, namespace=NAMESPACE)

    async def sleep(self, seconds: float) -> Outcome:
        """Running requests have so long to finish."""
        return await self._in_turn(self._sleep(seconds))

    async def wake_up(self, name: str | None, seconds: float) -> Outcome:
        return await self._in_turn(self._wake_up(name, seconds))

    async def _in_turn(self, work: Coroutine[Any, Any, None]) -> Outcome:
        async def run() -> Outcome:
            async with self._turn:
                try:
                    await work
                except (Refusal, RequestError) as error:
                    logger.warning("%r", str(error))
                    return error
                return self.phase

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)

    async def _sleep(self, seconds: float) -> None:
        if self.phase.has_actors:
            self.phase = replace(self.phase, name="falling_asleep")
            await self._until_replicas(lambda replica: not replica.requests, seconds)
            pools = [actor.info.endpoint.pool_tokens for actor in self._fleet.actors.values()]
            self._enter(replace(self.phase, name="asleep", pool_tokens=min(pools, default=None)))
            await self._until_replicas()  # or they would take the actors' end for crashes
        self._fleet.dismiss()
        if left := await self._fleet.survivors():
            raise TimedOut(
                f"the server is asleep, but {len(left)} of its processes may still hold memory, "
                "among them {1} on Ray's node {0}; call /sleep again to wait on".format(*min(left))
            )

    async def _wake_up(self, name: str | None, seconds: float) -> None:
        before, fleet = self.phase, self._fleet
        if before.has_actors:
            known = before.origin or Origin(self._launch.config.model, self._launch.source)
            if name not in (None, known.name, known.source):
                raise Conflict(f"the server is awake; call /sleep before it loads {brief(name)}")
            return
        origin = await self._origin(name)
        fleet.renew(blueprint_for(origin, self._launch), None)
        self.phase = replace(before, name="waking_up")  # the controller starts the actors
        try:
            await self._until_loaded(seconds)
            version, digest = before.version + 1, fleet.digest
            self._enter(
                replace(before, name="awake", version=version, origin=origin, digest=digest)
            )
        except Exception:
            self.phase = before
            fleet.dismiss()
            await fleet.survivors()  # the next try needs their memory
            raise
        await self._until_replicas(lambda replica: replica.is_linked)

    async def _origin(self, name: str | None) -> Origin | None:
        """A hub name is looked up again, since it may have a new revision."""
        last, launch = self.phase.origin, self._launch
        if name is None and last is None and launch.config.load_format == "dummy":
            return None
        try:
            return await asyncio.to_thread(locate, name or (last.name if last else launch.source))
        except (TandemError, OSError) as error:
            raise RequestError("model_path", f"{error}; the server stays asleep") from None

    async def _until_loaded(self, seconds: float) -> None:
        fleet = self._fleet
        await _until(lambda: bool(fleet.failure or (fleet.actors and not fleet.starting)), seconds)
        if isinstance(fleet.failure, BadCheckpoint):
            raise RequestError("model_path", f"{fleet.failure}; the server stays asleep")
        if fleet.failure:
            raise LoadFailed(f"{fleet.failure}; the server stays asleep")
        if fleet.starting or not fleet.actors:
            raise TimedOut(
                f"only {len(fleet.actors)} of the actors were ready after {seconds:g} s, so the "
                "server stays asleep; see `ray status` for any that have no node, or raise timeout"
            )

    async def _until_replicas(
        self, holds: Callable[[Presence], bool] = bool, seconds: float = 2 * _ABSENT_SECONDS
    ) -> None:
        """Until each has heard of the phase, and `holds` for it."""
        await _until(lambda: self.roll.all_say(lambda r: r.knows(self.phase) and holds(r)), seconds)

    def _enter(self, phase: Phase) -> None:
        _internal_kv_put(phase.launch, pickle.dumps(phase), namespace=NAMESPACE)
        self.phase = phase
        logger.info("%s, with version %d of the weights", phase.name, phase.version)


async def _until(holds: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not holds() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
