"""Starts, polls and kills the actors for the controller, each with all its attention groups.

They are detached and named, so they outlive a controller, and the next one finds them again.
A name also tells the launch, so that an update never adopts the actors of another.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import ray
from ray.exceptions import RayError, RayTaskError

from tandem.cluster.common import ray_compat
from tandem.cluster.common.background_tasks import BackgroundTasks
from tandem.cluster.common.clients import WorkerApi, start_actor
from tandem.cluster.common.connection import (
    WorkerClient,
    await_reply,
    find_worker,
    worker_names,
)
from tandem.cluster.common.errors import BadCheckpoint
from tandem.cluster.common.events import ClusterEvent, EventKind
from tandem.cluster.common.messages import ActorSnapshot
from tandem.cluster.common.names import launch_of
from tandem.cluster.common.rank_placement import other_rank_handles, worker_options
from tandem.cluster.controller.actor_placement import ActorPlacement
from tandem.cluster.controller.launch import Launch
from tandem.cluster.controller.node_tasks import Process, wait_for_exits
from tandem.cluster.controller.placement import group_of, remove_groups
from tandem.cluster.controller.policy.whole_actors import merge_groups
from tandem.cluster.controller.polled_group import PolledGroup, find_groups, poll_until_lost
from tandem.core.config import RoleName
from tandem.core.errors import TandemError
from tandem.core.messages import ActorInfo, ControllerMessage, Drain, SwitchRole, split_group_id
from tandem.core.parallel import ParallelConfig
from tandem.core.progress import Progress
from tandem.engine.distributed.channel import RankLost
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.memory import NotEnoughMemory
from tandem.models.expert_placement import ExpertTokens

_MAX_BACK_OFF_SECONDS = 60
_LOADING_SILENCE_SECONDS = 45  # imports hold the GIL
_LOADING_POLL_SECONDS = 1
_ROOM_WAIT_SECONDS = 10  # Ray may take over a second to free the GPU of a removed group
_PREPARE_SECONDS = 600
_MAX_FAILED_STARTS = 3
_START_ERRORS = (RayError, TimeoutError, BadCheckpoint, RankLost)  # any other is a bug of ours


class WorkerManager:
    def __init__(
        self, launch: Launch, tasks: BackgroundTasks, on_event: Callable[[ClusterEvent], None]
    ) -> None:
        self._worker_class = launch.worker_class
        self._config = launch.config
        self._spec = launch.spec
        self._resources = launch.resources
        self._placement = ActorPlacement(launch)
        self._tasks = tasks
        self._on_event = on_event

        # Each actor's first worker, whose end ends the others. Each is also in one of the next two.
        self._workers: dict[str, WorkerClient] = {}
        self._ready: dict[str, list[PolledGroup]] = {}
        self.starting: dict[str, RoleName] = {}
        self.without_room: set[str] = set()  # of those: no node, or too little free memory
        self._progress: dict[str, Progress] = {}  # as last heard while each loaded
        self.shortages: dict[str, str] = {}  # why each of those that have no node waits
        self.exiting: set[Process] = set()  # killed, and not yet seen to be gone

        self.digest: str | None = None  # of the weights that every actor must have
        self._version = 0  # of those
        self.prepare_actor: Callable[[Sequence[PolledGroup]], Awaitable[None]] | None = None
        self._pool_blocks: dict[ParallelConfig, int] = {}  # the smallest pool so far
        self.expert_tokens: ExpertTokens = launch.spec.expert_tokens  # for the next to start
        self.may_lack_room = False  # an earlier launch has actors
        self.losses = 0
        self.failure: TandemError | None = None  # of the last start that failed
        self._failed_starts = 0  # in a row; actors that were loading together count once
        self._failed_at = -math.inf

    @property
    def groups(self) -> list[PolledGroup]:
        return [group for groups in self._ready.values() for group in groups]

    @property
    def actors(self) -> dict[str, ActorSnapshot]:
        """Those that are ready, each as a whole."""
        return {n: merge_groups([g.snapshot for g in own]) for n, own in self._ready.items()}

    def ready_groups(self) -> list[tuple[str, list[PolledGroup]]]:
        return list(self._ready.items())

    def nodes(self) -> dict[str, set[str]]:
        """The ids of those with any rank of each actor that is ready."""
        return {
            name: {rank.node_id for group in groups for rank in group.snapshot.info.ranks}
            for name, groups in self._ready.items()
        }

    def set_weights(self, spec: EngineSpec, digest: str | None, version: int) -> None:
        """Call it while no actor is starting. Without a digest, the first actor sets it."""
        self._spec, self.digest, self._version = spec, digest, version
        self.failure, self._failed_starts = None, 0
        self._pool_blocks = self._pool_blocks if self._ready else {}

    def start_error(self) -> str | None:
        """Why starts fail, once there is little hope that the next will not."""
        if not self.starting:
            self._failed_starts = 0
        limit = _MAX_FAILED_STARTS if self.digest else 1  # one has loaded, now or before
        return str(self.failure) if self._failed_starts >= limit else None

    def progress(self) -> Progress:
        """Of all actors' loads. One that has yet to begin counts as large as the largest."""
        heard = [self._progress.get(name, Progress()) for name in self._workers]
        largest = max((each.total for each in heard), default=0)
        totals = [each.total or largest for each in heard]
        done = (
            each.done if name in self.starting else total
            for name, each, total in zip(self._workers, heard, totals, strict=True)
        )
        return Progress(sum(done), sum(totals))

    # Starting, messaging and stopping workers.

    def start(self, role: RoleName, may_add_gpu: bool = True) -> str:
        """Returns the new actor's name."""
        name, options = self._placement.reserve(
            role, self._workers, self.may_lack_room, may_add_gpu
        )
        options = options | worker_options(name) | {"lifetime": "detached"}
        spec, sharers = self._spec_for(self._config.layouts[role]), self._resources.sharers
        worker = start_actor(self._worker_class, options, name, role, self._config, spec, sharers)
        self._track(name, role, worker)
        return name

    def send(self, name: str, message: ControllerMessage) -> None:
        """A drain or a switch is for a whole actor, and any other message for one group."""
        actor, number = split_group_id(name)
        groups = self._ready[actor]
        for group in groups if isinstance(message, Drain | SwitchRole) else [groups[number]]:
            group.send(message)

    def role_of(self, name: str) -> RoleName:
        return self.starting.get(name) or self._ready[name][0].snapshot.status.role

    def stop(self, name: str) -> None:
        for by_name in (self._ready, self.starting, self.shortages, self._progress):
            by_name.pop(name, None)
        self.without_room.discard(name)
        if worker := self._workers.pop(name, None):
            ray.kill(worker.handle)
            self._remove_unused_groups(name.startswith)

    def stop_and_track_exits(self, names: Collection[str]) -> None:
        for name in list(names):
            ranks = [self._workers[name].handle, *other_rank_handles(name, self._config.max_ranks)]
            self.exiting.update(filter(None, map(ray_compat.find_actor_process, ranks)))
            self.stop(name)

    def stop_all_and_track_exits(self) -> None:
        self.stop_and_track_exits(self._workers)

    def stop_those_without_room(self) -> None:
        """Room is being made for them, so their failures no longer count."""
        self.stop_and_track_exits(self.without_room)
        self.failure, self._failed_starts = None, 0

    async def wait_for_exits(self) -> set[Process]:
        """Waits until the stopped actors' memory is free. Returns the processes that are late."""
        late = await wait_for_exits(awaited := set(self.exiting))
        self.exiting -= awaited - late
        return late

    def _spec_for(self, layout: ParallelConfig) -> EngineSpec:
        changes: dict[str, float] = {**layout.settings}
        for actor in self.actors.values():  # beside busy actors it would measure looser defaults
            if (budget := actor.status.report.step_budget) and actor.serves("decode"):
                changes["target_itl_ms"] = 1e3 * budget.target_seconds
                changes["target_ttft_ms"] = 1e3 * budget.ttft_seconds
        if layout in self._pool_blocks and self._failed_starts < _MAX_FAILED_STARTS:
            # Free memory is no guide while a dead actor's may be held, and requests must still fit.
            changes["num_blocks"] = self._pool_blocks[layout]
        config = self._spec.config.model_copy(update=changes)
        return replace(self._spec, config=config, expert_tokens=self.expert_tokens)

    def _remove_unused_groups(self, among: Callable[[str], bool] = bool) -> None:
        def is_unused(group: str) -> bool:
            return among(group) and not any(name.startswith(group) for name in list(self._workers))

        remove_groups(self._resources.prefix, is_unused)

    def _report(self, kind: EventKind, name: str, message: str) -> None:
        self._on_event(ClusterEvent(kind, message, name, self.role_of(name)))

    # Taking over from an earlier controller.

    async def adopt(self, was_ready: Mapping[str, RoleName]) -> None:
        """Finds an earlier controller's actors, and waits for those that can answer."""
        actors = {split_group_id(name)[0] for name in await worker_names()}
        ours = [name for name in sorted(actors) if launch_of(name) == self._resources.prefix]
        await asyncio.gather(*(self._adopt(name, was_ready.get(name)) for name in ours))
        for name in was_ready.keys() - self._workers.keys():
            reason = "it was lost while there was no controller"
            self._on_event(ClusterEvent("death", reason, name, was_ready[name]))
            self.losses += 1
        await asyncio.to_thread(self._remove_unused_groups)

    async def _adopt(self, name: str, last_role: RoleName | None) -> None:
        role = last_role or "decode"  # a guess for one that waits for a node
        if worker := await find_worker(name):
            with suppress(*_START_ERRORS):  # `_monitor` will meet the same, and deal with it
                role = await await_reply(worker.call(WorkerApi.initial_role), 2)
                info = await await_reply(worker.call(WorkerApi.info), 2)
                groups = await find_groups(name, worker, info, self._version, 2)
                self._require_same_weights(groups[0].snapshot.info)
                if last_role or not self._spec.limits.adapter_slots:  # or it may lack some
                    self._ready[name] = groups
            self._track(name, role, worker, has_loaded=last_role is not None)

    # One task for each actor, from its start to its end.

    def _track(
        self, name: str, role: RoleName, worker: WorkerClient, has_loaded: bool = False
    ) -> None:
        self._workers[name] = worker
        if name not in self._ready:
            self.starting[name] = role
        self._tasks.start(self._monitor(name, worker, has_loaded))

    async def _monitor(self, name: str, worker: WorkerClient, has_loaded: bool) -> None:
        began = time.monotonic()
        try:
            if has_loaded:
                info = await await_reply(worker.call(WorkerApi.info))
            else:
                info = await self._wait_until_loaded(name, worker)
            groups = self._ready.get(name) or await find_groups(name, worker, info, self._version)
            if name not in self._ready and name in self._workers:
                await self._prepare(groups)
            if name not in self._workers:
                return
            if name in self.starting:
                self._require_same_weights(groups[0].snapshot.info)
        except _START_ERRORS as error:
            if has_loaded:
                self.give_up(name, "it did not answer the new controller")
            elif await asyncio.to_thread(_has_lost_a_node, name, worker, error):
                self.give_up(name, "its node was lost while it loaded the model")
            elif name in self._workers:
                await self._back_off(name, error, began)
            return
        self._failed_starts = 0
        self.without_room.discard(name)
        self.shortages.pop(name, None)
        layout, blocks = info.layout, info.endpoint.num_blocks
        self._pool_blocks[layout] = min(self._pool_blocks.get(layout, blocks), blocks)
        self._ready[name] = groups
        if self.starting.pop(name, None):
            nodes = dict.fromkeys(rank.node for g in groups for rank in g.snapshot.info.ranks)
            self._report("ready", name, f"it has loaded the model on {', '.join(nodes)}")
        self.give_up(name, await poll_until_lost(groups))

    async def _prepare(self, groups: Sequence[PolledGroup]) -> None:
        if self.prepare_actor:
            async with asyncio.timeout(_PREPARE_SECONDS):
                await self.prepare_actor(groups)

    def give_up(self, name: str, reason: str) -> None:
        if name in self._workers:  # or we have stopped it
            self._report("death", name, reason)
            self.losses += 1
            self.stop(name)

    async def _wait_until_loaded(self, name: str, worker: WorkerClient) -> ActorInfo:
        """It may wait for a node for any time. Once it has one, it must keep answering."""
        loading = asyncio.wrap_future(worker.call(WorkerApi.info).future())
        loading.add_done_callback(lambda done: done.exception())  # `progress` may fail first
        began = time.monotonic()
        while not (await asyncio.wait([loading], timeout=_LOADING_POLL_SECONDS))[0]:
            if await asyncio.to_thread(ray_compat.is_actor_alive, worker.handle):
                self.without_room.discard(name)
                self.shortages.pop(name, None)
                call = worker.call(WorkerApi.progress)
                progress = await await_reply(call, _LOADING_SILENCE_SECONDS)
                if name in self._workers:
                    self._progress[name] = progress
            elif time.monotonic() - began >= _ROOM_WAIT_SECONDS:
                await self._look_for_room(name)
        return loading.result()

    async def _look_for_room(self, name: str) -> None:
        if not (role := self.starting.get(name)):
            return
        explain, names = self._placement.explain_wait, list(self._workers)
        wait = await asyncio.to_thread(explain, name, role, names)
        if name not in self.starting:
            return
        if wait.should_restart:
            self.stop(name)
            self.start(role, may_add_gpu=False)  # another program may hold the unused GPUs
            return
        (self.without_room.add if wait.fits_if_others_leave else self.without_room.discard)(name)
        if wait.reason and name not in self.shortages:
            self.shortages[name] = wait.reason
            self._report("waiting", name, f"it waits for nodes: {wait.reason}")

    def _require_same_weights(self, info: ActorInfo) -> None:
        """An actor with other weights would continue its peers' streams, and nobody would know."""
        digest = " ".join(info.endpoint.fingerprint.digests)
        self.digest = self.digest or digest
        if digest != self.digest:
            raise BadCheckpoint(
                f"the weights in {self._spec.source} on {info.node} are not those that the "
                "other actors loaded; put those back, or call /update_weights"
            )

    async def _back_off(self, name: str, error: Exception, began: float) -> None:
        """A worker that failed to load counts as starting for a while, which delays the next."""
        self.failure = _start_failure(name, error)
        self._report("start_failed", name, str(self.failure))
        if isinstance(self.failure, NotEnoughMemory):
            self.without_room.add(name)
        if began > self._failed_at or not self._failed_starts:
            self._failed_starts, self._failed_at = self._failed_starts + 1, time.monotonic()
        ray.kill(self._workers[name].handle)
        await asyncio.sleep(min(2**self._failed_starts, _MAX_BACK_OFF_SECONDS))
        self.stop(name)


def _has_lost_a_node(name: str, worker: WorkerClient, error: Exception) -> bool:
    if ray_compat.is_unreachable(error):  # a living node would have reported the death
        return True
    process, group = ray_compat.find_actor_process(worker.handle), group_of(name)
    if process is None:
        return False
    nodes = {process[0], *(group.node_ids if group else ())}  # Ray blanks out a dead one
    return not nodes <= {node.id for node in ray_compat.alive_nodes()}


def _start_failure(name: str, error: Exception) -> TandemError:
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, TandemError):
        return cause
    if isinstance(error, RayTaskError):
        return TandemError(f"{name} could not load the model: {cause!r}")
    return TandemError(f"{name} died while it loaded the model, perhaps for lack of memory")
