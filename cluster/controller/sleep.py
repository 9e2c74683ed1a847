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
from tandem.cluster.common.errors import BadCheckpoint, Conflict, LoadFailed, ServingError, TimedOut
from tandem.cluster.common.messages import CheckpointLocation, IngressStatus, SleepState
from tandem.cluster.controller.reload import locate_checkpoint, spec_for
from tandem.cluster.controller.worker_manager import WorkerManager
from tandem.core.errors import RequestError, TandemError, short_repr
from tandem.engine.spec import EngineSpec

logger = logging.getLogger("ray.serve.tandem")

_ABSENT_SECONDS = SILENCE_SECONDS + 2  # by then a replica has given up a call and made the next

SleepOutcome = (
    SleepState | ServingError | RequestError
)  # an error is returned, or Serve would log it as ours


class IngressTracker:
    """The ingress replicas, as they last reported."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._began = time.monotonic()
        self._heard: dict[str, tuple[float, IngressStatus]] = {}

    def note(self, ingress_status: IngressStatus) -> None:
        self._heard[ingress_status.id] = time.monotonic(), ingress_status

    def all_say(self, holds: Callable[[IngressStatus], bool]) -> bool:
        since = time.monotonic() - _ABSENT_SECONDS
        self._heard = {name: last for name, last in self._heard.items() if last[0] > since}
        is_full = len(self._heard) >= self._expected or self._began < since
        return is_full and all(holds(ingress_status) for _, ingress_status in self._heard.values())


class SleepManager:
    """Calls take turns, and each runs to its end whatever becomes of its caller.

    Only `awake` and `asleep` are saved, so after a crash a call has happened wholly or not at all.
    """

    def __init__(
        self, workers: WorkerManager, launch: EngineSpec, prefix: str, replicas: int
    ) -> None:
        saved = _internal_kv_get(prefix, namespace=NAMESPACE)
        self.sleep_state: SleepState = pickle.loads(saved) if saved else SleepState(prefix)
        self.roll = IngressTracker(replicas)
        self._workers = workers
        self._launch = launch
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[SleepOutcome]] = set()
        workers.renew(spec_for(self.sleep_state.origin, launch), self.sleep_state.digest)

    async def resume(self) -> None:
        """Takes over from an earlier controller, if there was one."""
        async with self._turn:
            await self._workers.adopt()
            if not self.sleep_state.has_actors:
                self._workers.dismiss()

    def save_digest(self) -> None:
        """Of the launch's weights, which is known once an actor has loaded them."""
        if self.sleep_state.name == "awake" and self.sleep_state.digest != self._workers.digest:
            self._enter(replace(self.sleep_state, digest=self._workers.digest))

    def forget(self) -> None:
        _internal_kv_del(self.sleep_state.launch, namespace=NAMESPACE)

    async def sleep(self, seconds: float) -> SleepOutcome:
        """Running requests have so long to finish."""
        return await self._in_turn(self._sleep(seconds))

    async def wake_up(self, name: str | None, seconds: float) -> SleepOutcome:
        return await self._in_turn(self._wake_up(name, seconds))

    async def _in_turn(self, work: Coroutine[Any, Any, None]) -> SleepOutcome:
        async def run() -> SleepOutcome:
            async with self._turn:
                try:
                    await work
                except (ServingError, RequestError) as error:
                    logger.warning("%r", str(error))
                    return error
                return self.sleep_state

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)

    async def _sleep(self, seconds: float) -> None:
        if self.sleep_state.has_actors:
            self.sleep_state = replace(self.sleep_state, name="falling_asleep")
            await self._until_replicas(lambda replica: not replica.requests, seconds)
            pools = [actor.info.endpoint.pool_tokens for actor in self._workers.actors.values()]
            self._enter(
                replace(self.sleep_state, name="asleep", pool_tokens=min(pools, default=None))
            )
            await self._until_replicas()  # or they would take the actors' end for crashes
        self._workers.dismiss()
        if left := await self._workers.survivors():
            raise TimedOut(
                f"the server is asleep, but {len(left)} of its processes may still hold memory, "
                "among them {1} on Ray's node {0}; call /sleep again to wait on".format(*min(left))
            )

    async def _wake_up(self, name: str | None, seconds: float) -> None:
        before, workers = self.sleep_state, self._workers
        if before.has_actors:
            known = before.origin or CheckpointLocation(
                self._launch.config.model, self._launch.source
            )
            if name not in (None, known.name, known.source):
                raise Conflict(
                    f"the server is awake; call /sleep before it loads {short_repr(name)}"
                )
            return
        origin = await self._origin(name)
        workers.renew(spec_for(origin, self._launch), None)
        self.sleep_state = replace(before, name="waking_up")  # the controller starts the actors
        try:
            await self._until_loaded(seconds)
            version, digest = before.version + 1, workers.digest
            self._enter(
                replace(before, name="awake", version=version, origin=origin, digest=digest)
            )
        except Exception:
            self.sleep_state = before
            workers.dismiss()
            await workers.survivors()  # the next try needs their memory
            raise
        await self._until_replicas(lambda replica: replica.is_connected)

    async def _origin(self, name: str | None) -> CheckpointLocation | None:
        """A hub name is looked up again, since it may have a new revision."""
        last, launch = self.sleep_state.origin, self._launch
        if name is None and last is None and launch.config.load_format == "dummy":
            return None
        try:
            return await asyncio.to_thread(
                locate_checkpoint, name or (last.name if last else launch.source)
            )
        except (TandemError, OSError) as error:
            raise RequestError("model_path", f"{error}; the server stays asleep") from None

    async def _until_loaded(self, seconds: float) -> None:
        workers = self._workers
        await _until(
            lambda: bool(workers.failure or (workers.actors and not workers.starting)), seconds
        )
        if isinstance(workers.failure, BadCheckpoint):
            raise RequestError("model_path", f"{workers.failure}; the server stays asleep")
        if workers.failure:
            raise LoadFailed(f"{workers.failure}; the server stays asleep")
        if workers.starting or not workers.actors:
            raise TimedOut(
                f"only {len(workers.actors)} of the actors were ready after {seconds:g} s, so the "
                "server stays asleep; see `ray status` for any that have no node, or raise timeout"
            )

    async def _until_replicas(
        self, holds: Callable[[IngressStatus], bool] = bool, seconds: float = 2 * _ABSENT_SECONDS
    ) -> None:
        """Until each has heard of the phase, and `holds` for it."""
        await _until(
            lambda: self.roll.all_say(lambda r: r.knows(self.sleep_state) and holds(r)), seconds
        )

    def _enter(self, sleep_state: SleepState) -> None:
        _internal_kv_put(sleep_state.launch, pickle.dumps(sleep_state), namespace=NAMESPACE)
        self.sleep_state = sleep_state
        logger.info("%s, with version %d of the weights", sleep_state.name, sleep_state.version)


async def _until(holds: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not holds() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
