"""The controller's side of /sleep, /wake_up and /update_weights.

A sleeping cluster has no actors, unless it keeps them for a quick wake-up. So weights, KV, CUDA
contexts and Ray's reservations all go. Actors that stay empty their caches, so either way no block
outlives the weights that it came from.
"""

import asyncio
import math
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from tandem.cluster.common import ray_compat
from tandem.cluster.common.errors import (
    BadCheckpoint,
    Conflict,
    LoadFailed,
    ServingError,
    TimedOut,
    Unavailable,
)
from tandem.cluster.common.events import ClusterEvent
from tandem.cluster.common.messages import IngressStatus, SleepState
from tandem.cluster.common.names import NAMESPACE
from tandem.cluster.controller.actor_calls import ActorWeights
from tandem.cluster.controller.expert_totals import ExpertTotals
from tandem.cluster.controller.ingress_tracker import wait_until
from tandem.cluster.controller.launch import Launch
from tandem.cluster.controller.orders import Orders
from tandem.cluster.controller.worker_manager import WorkerManager
from tandem.core.config import RoleName
from tandem.core.errors import RequestError, TandemError, short_repr
from tandem.engine.reload import CheckpointLocation, locate_checkpoint, spec_for
from tandem.models.loader.checkpoint import UnreadableWeights

_STAYS_ASLEEP, _SERVES_ON = "the server stays asleep", "the old weights go on serving"


class SleepManager:
    """Only `awake` and `asleep` are saved, so after a crash an order has happened wholly or not at
    all."""

    def __init__(
        self,
        launch: Launch,
        workers: WorkerManager,
        experts: ExpertTotals,
        orders: Orders,
        on_event: Callable[[ClusterEvent], None],
    ) -> None:
        saved = ray_compat.kv_get(launch.id, NAMESPACE)
        state: SleepState = pickle.loads(saved) if saved else SleepState(launch.id)
        self.state = state
        self._launch = launch.spec
        self._workers = workers
        self._actors = ActorWeights(workers)
        self._experts = experts
        self._orders = orders
        self._on_event = on_event
        workers.set_weights(spec_for(state.checkpoint, launch.spec), state.digest, state.version)

    async def resume(self, was_ready: Mapping[str, RoleName]) -> None:
        """Takes over from an earlier controller, if there was one."""
        has_actors = self.state.has_actors or self.state.keeps_actors
        await self._workers.adopt(was_ready if has_actors else {})
        if not has_actors:
            self._workers.stop_all_and_track_exits()

    def save_digest(self) -> None:
        """The digest of the launch's weights is known only once an actor has loaded them."""
        if self.state.name == "awake" and self.state.digest != self._workers.digest:
            self.state = self._save(replace(self.state, digest=self._workers.digest))

    def delete_saved_state(self) -> None:
        ray_compat.kv_delete(self.state.launch, NAMESPACE)

    async def sleep(self, seconds: float, keeps_actors: bool) -> SleepState:
        """Running requests have so long to finish."""
        if self.state.has_actors:
            if keeps_actors:
                await self._actors.let_starts_finish()
            self.state = replace(self.state, name="falling_asleep")
            await self._wait_for_requests(lambda ingress: not ingress.requests, seconds)
            await self._experts.collect()
            pools = [actor.info.endpoint.longest_request for actor in self._workers.actors.values()]
            asleep = replace(self.state, name="asleep", keeps_actors=keeps_actors)
            self.state = self._save(replace(asleep, pool_tokens=min(pools, default=None)))
            what = "keep their weights on the host" if keeps_actors else "are stopped"
            self._on_event(ClusterEvent("sleep", f"all actors {what}"))
            await self._tell_ingresses()  # or they would take the actors' end for crashes
        if self.state.keeps_actors and keeps_actors:
            try:
                await self._actors.pause()
                await self._actors.sleep()
            except TandemError as error:
                keeps_actors = False
                self._on_event(ClusterEvent("sleep", f"all actors are stopped, since {error}"))
        if not (self.state.keeps_actors and keeps_actors):
            self.state = self._save(replace(self.state, keeps_actors=False))
            self._workers.stop_all_and_track_exits()
        if late := await self._workers.wait_for_exits():
            raise TimedOut(
                f"the server is asleep, but {len(late)} of its processes may still hold memory, "
                "among them {1} on Ray's node {0}; call /sleep again to wait on".format(*min(late))
            )
        return self.state

    async def wake_up(self, name: str | None, seconds: float) -> SleepState:
        before, launch = self.state, self._launch
        if before.has_actors:
            loaded = before.checkpoint or CheckpointLocation(launch.config.model, launch.source)
            if name not in (None, loaded.name, loaded.source):
                raise Conflict(
                    f"the server is awake; call /update_weights for it to load {short_repr(name)}"
                )
            return before
        checkpoint = await self._find_checkpoint(name, _STAYS_ASLEEP)
        try:
            if before.keeps_actors and self._workers.actors:
                self.state = replace(before, name="waking_up")
                await self._load_in_place(before, checkpoint, seconds, _STAYS_ASLEEP)
            else:
                await self._start_actors(replace(before, keeps_actors=False), checkpoint, seconds)
        except (ServingError, RequestError) as error:
            self._on_event(ClusterEvent("wake_up", f"it failed: {error}"))
            raise
        self._on_event(ClusterEvent("wake_up", f"with version {self.state.version} of the weights"))
        await self._tell_ingresses(lambda ingress: ingress.is_connected)
        return self.state

    async def update_weights(self, name: str, seconds: float, load_seconds: float) -> SleepState:
        """Running requests have `seconds` to finish. A sleeping server wakes up."""
        if not self.state.has_actors:
            return await self.wake_up(name, load_seconds)
        checkpoint = await self._find_checkpoint(name, _SERVES_ON)
        if not self._workers.actors:
            raise Unavailable("no actor has loaded the model; call /sleep first, or wait for one")
        with _explaining(_SERVES_ON):
            await self._actors.check(spec_for(checkpoint, self._launch), load_seconds)
        await self._actors.let_starts_finish()
        self.state = replace(before := self.state, name="pausing")
        await self._wait_for_requests(lambda ingress: not ingress.generating, seconds)
        self.state = replace(before, name="updating_weights")
        await self._tell_ingresses()
        try:
            await self._load_in_place(before, checkpoint, load_seconds, _SERVES_ON)
            self._on_event(ClusterEvent("weights", f"version {self.state.version} is from {name}"))
        except (ServingError, RequestError) as error:
            self._on_event(ClusterEvent("weights", f"an update failed: {error}"))
            raise
        finally:
            await self._tell_ingresses(lambda ingress: ingress.is_connected)
        return self.state

    async def _load_in_place(
        self,
        before: SleepState,
        checkpoint: CheckpointLocation | None,
        seconds: float,
        outcome: str,
    ) -> None:
        """Saving the new state is what decides it, for the next controller too."""
        spec, after = spec_for(checkpoint, self._launch), before
        try:
            with _explaining(outcome):
                await self._actors.pause()
                digest = " ".join(await self._actors.load(spec, before.version + 1, seconds))
            after = self._save(_next_version(before, checkpoint, digest))
            self._workers.set_weights(spec, digest, after.version)
        finally:
            await self._actors.settle(after.version)
            self.state = after

    async def _start_actors(
        self, before: SleepState, checkpoint: CheckpointLocation | None, seconds: float
    ) -> None:
        workers = self._workers
        workers.stop_all_and_track_exits()  # any that were kept, and never answered
        workers.set_weights(spec_for(checkpoint, self._launch), None, before.version + 1)
        self.state = replace(self._save(before), name="waking_up")  # the controller starts them
        try:
            await self._wait_for_workers(seconds)
            self.state = self._save(_next_version(before, checkpoint, workers.digest))
        except Exception:
            self.state = before
            workers.stop_all_and_track_exits()
            await workers.wait_for_exits()  # the next try needs their memory
            raise

    async def _find_checkpoint(self, name: str | None, outcome: str) -> CheckpointLocation | None:
        """A hub name is looked up again, since it may have a new revision."""
        last, launch = self.state.checkpoint, self._launch
        if name is None and last is None and launch.config.load_format == "dummy":
            return None
        name = name or (last.name if last else launch.source)
        try:
            return await asyncio.to_thread(locate_checkpoint, name, launch)
        except (TandemError, OSError) as error:
            raise RequestError("model_path", f"{error}; {outcome}") from None

    async def _wait_for_workers(self, seconds: float) -> None:
        workers = self._workers
        await wait_until(
            lambda: bool(workers.failure or (workers.actors and not workers.starting)), seconds
        )
        if workers.failure:
            with _explaining(_STAYS_ASLEEP):
                raise workers.failure
        if workers.starting or not workers.actors:
            raise TimedOut(
                f"only {len(workers.actors)} of the actors were ready after {seconds:g} s, so the "
                "server stays asleep; see `ray status` for any that have no node, or raise timeout"
            )

    async def _wait_for_requests(
        self, has_none: Callable[[IngressStatus], bool], seconds: float
    ) -> None:
        def is_ready(ingress: IngressStatus) -> bool:
            return ingress.knows(self.state) and has_none(ingress)

        began = time.monotonic()
        await self._tell_ingresses(seconds=seconds)
        left = seconds - (time.monotonic() - began)
        await wait_until(lambda: self._orders.ingresses.all_satisfy(is_ready), left)

    async def _tell_ingresses(
        self, condition: Callable[[IngressStatus], bool] = bool, seconds: float = math.inf
    ) -> None:
        """Until each replica has heard of the present state, and meets the condition."""
        await self._orders.tell_ingresses(lambda s: s.knows(self.state) and condition(s), seconds)

    def _save(self, state: SleepState) -> SleepState:
        ray_compat.kv_put(state.launch, pickle.dumps(state), NAMESPACE)
        return state


def _next_version(
    before: SleepState, checkpoint: CheckpointLocation | None, digest: str | None
) -> SleepState:
    awake = replace(before, name="awake", keeps_actors=False, version=before.version + 1)
    return replace(awake, checkpoint=checkpoint, digest=digest)


@contextmanager
def _explaining(outcome: str) -> Iterator[None]:
    try:
        yield
    except (BadCheckpoint, UnreadableWeights) as error:
        raise RequestError("model_path", f"{error}; {outcome}") from None
    except TandemError as error:
        raise LoadFailed(f"{error}; {outcome}") from None
    except ServingError as error:
        raise type(error)(f"{error}; {outcome}") from None
