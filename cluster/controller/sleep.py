"""The controller's side of /sleep and /wake_up.

A sleeping cluster has no actors. So weights, KV, CUDA contexts and Ray's reservations all go, and
no block can outlive the weights that it came from.
"""

import asyncio
import logging
import pickle
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from typing import Any

from tandem.cluster.common import ray_compat
from tandem.cluster.common.background_tasks import BackgroundTasks
from tandem.cluster.common.errors import BadCheckpoint, Conflict, LoadFailed, ServingError, TimedOut
from tandem.cluster.common.events import ClusterEvent
from tandem.cluster.common.messages import (
    IngressStatus,
    SleepOutcome,
    SleepState,
)
from tandem.cluster.common.names import NAMESPACE
from tandem.cluster.controller.expert_totals import ExpertTotals
from tandem.cluster.controller.ingress_tracker import ABSENT_SECONDS, IngressTracker, wait_until
from tandem.cluster.controller.launch import Launch
from tandem.cluster.controller.worker_manager import WorkerManager
from tandem.core.config import RoleName
from tandem.core.errors import RequestError, TandemError, short_repr
from tandem.engine.reload import CheckpointLocation, locate_checkpoint, spec_for

logger = logging.getLogger(__name__)


class SleepManager:
    """Calls run one at a time, and each runs to its end whatever becomes of its caller.

    Only `awake` and `asleep` are saved, so after a crash a call has happened wholly or not at all.
    """

    def __init__(
        self,
        launch: Launch,
        workers: WorkerManager,
        experts: ExpertTotals,
        ingresses: IngressTracker,
        tasks: BackgroundTasks,
        on_event: Callable[[ClusterEvent], None],
    ) -> None:
        saved = ray_compat.kv_get(launch.id, NAMESPACE)
        self.state: SleepState = pickle.loads(saved) if saved else SleepState(launch.id)
        self._launch = launch.spec
        self._workers = workers
        self._experts = experts
        self._ingresses = ingresses
        self._tasks = tasks
        self._on_event = on_event
        self._lock = asyncio.Lock()
        workers.set_weights(spec_for(self.state.checkpoint, launch.spec), self.state.digest)

    async def resume(self, was_ready: Mapping[str, RoleName]) -> None:
        """Takes over from an earlier controller, if there was one."""
        async with self._lock:
            await self._workers.adopt(was_ready if self.state.has_actors else {})
            if not self.state.has_actors:
                self._workers.stop_all_and_track_exits()

    def save_digest(self) -> None:
        """The digest of the launch's weights is known only once an actor has loaded them."""
        if self.state.name == "awake" and self.state.digest != self._workers.digest:
            self._save(replace(self.state, digest=self._workers.digest))

    def delete_saved_state(self) -> None:
        ray_compat.kv_delete(self.state.launch, NAMESPACE)

    async def sleep(self, seconds: float) -> SleepOutcome:
        """Running requests have so long to finish."""
        return await self._run_exclusively(self._sleep(seconds))

    async def wake_up(self, name: str | None, seconds: float) -> SleepOutcome:
        return await self._run_exclusively(self._wake_up(name, seconds))

    async def _run_exclusively(self, work: Coroutine[Any, Any, None]) -> SleepOutcome:
        async def run() -> SleepOutcome:
            async with self._lock:
                try:
                    await work
                except (ServingError, RequestError) as error:
                    logger.warning("%r", str(error))
                    return error
                return self.state

        return await asyncio.shield(self._tasks.start(run()))

    async def _sleep(self, seconds: float) -> None:
        if self.state.has_actors:
            self.state = replace(self.state, name="falling_asleep")
            await self._wait_for_ingresses(lambda ingress: not ingress.requests, seconds)
            await self._experts.collect()
            pools = [actor.info.endpoint.longest_request for actor in self._workers.actors.values()]
            self._save(replace(self.state, name="asleep", pool_tokens=min(pools, default=None)))
            self._on_event(ClusterEvent("sleep", "all actors are stopped"))
            await self._wait_for_ingresses()  # or they would take the actors' end for crashes
        self._workers.stop_all_and_track_exits()
        if late := await self._workers.wait_for_exits():
            raise TimedOut(
                f"the server is asleep, but {len(late)} of its processes may still hold memory, "
                "among them {1} on Ray's node {0}; call /sleep again to wait on".format(*min(late))
            )

    async def _wake_up(self, name: str | None, seconds: float) -> None:
        before, workers, launch = self.state, self._workers, self._launch
        if before.has_actors:
            loaded = before.checkpoint or CheckpointLocation(launch.config.model, launch.source)
            if name not in (None, loaded.name, loaded.source):
                raise Conflict(
                    f"the server is awake; call /sleep before it loads {short_repr(name)}"
                )
            return
        checkpoint = await self._find_checkpoint(name)
        workers.set_weights(spec_for(checkpoint, launch), None)
        self.state = replace(before, name="waking_up")  # the controller starts the actors
        try:
            await self._wait_for_workers(seconds)
            awake = replace(before, name="awake", version=before.version + 1)
            self._save(replace(awake, checkpoint=checkpoint, digest=workers.digest))
        except Exception as error:
            self.state = before
            self._on_event(ClusterEvent("wake_up", f"it failed: {error}"))
            workers.stop_all_and_track_exits()
            await workers.wait_for_exits()  # the next try needs their memory
            raise
        self._on_event(ClusterEvent("wake_up", f"with version {awake.version} of the weights"))
        await self._wait_for_ingresses(lambda ingress: ingress.is_connected)

    async def _find_checkpoint(self, name: str | None) -> CheckpointLocation | None:
        """A hub name is looked up again, since it may have a new revision."""
        last, launch = self.state.checkpoint, self._launch
        if name is None and last is None and launch.config.load_format == "dummy":
            return None
        name = name or (last.name if last else launch.source)
        try:
            return await asyncio.to_thread(locate_checkpoint, name, launch)
        except (TandemError, OSError) as error:
            raise RequestError("model_path", f"{error}; the server stays asleep") from None

    async def _wait_for_workers(self, seconds: float) -> None:
        workers = self._workers
        await wait_until(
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

    async def _wait_for_ingresses(
        self,
        condition: Callable[[IngressStatus], bool] = bool,
        seconds: float = 2 * ABSENT_SECONDS,
    ) -> None:
        """Until each replica has heard of the present state, and meets the condition."""

        def is_ready(ingress: IngressStatus) -> bool:
            return ingress.knows(self.state) and condition(ingress)

        await wait_until(lambda: self._ingresses.all_satisfy(is_ready), seconds)

    def _save(self, state: SleepState) -> None:
        ray_compat.kv_put(state.launch, pickle.dumps(state), NAMESPACE)
        self.state = state
