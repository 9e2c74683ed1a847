"""The controller's hold on the workers: it starts, watches and kills them.

They are detached and named, so they outlive a controller, and the next one finds them again.
A name also tells the launch, so that an update never adopts the actors of another model.
"""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayTaskError

from tandem.cluster.common.connection import APPLICATION, NAMESPACE, await_reply, worker_names
from tandem.cluster.common.errors import BadCheckpoint
from tandem.cluster.common.messages import TICK_SECONDS, ActorSnapshot
from tandem.cluster.common.rank_placement import follower_handles
from tandem.cluster.controller.gpu_placement import GpuPlacement
from tandem.cluster.controller.placement import remove_groups, reserve_group
from tandem.cluster.controller.process_exit import Process, process_of, survivors
from tandem.cluster.controller.resources import RankResources
from tandem.cluster.worker.worker import Worker
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tandem.core.messages import ActorInfo, ActorStatus, Drain, RoleName, SwitchRole
from tandem.core.progress import Progress
from tandem.engine.spec import EngineSpec

logger = logging.getLogger("ray.serve.tandem")

_LONGEST_BACK_OFF_SECONDS = 60
_LOADING_SILENCE_SECONDS = 45  # imports hold the GIL
_LOADING_POLL_SECONDS = 1
_CARD_WAIT_SECONDS = 10  # Ray may take over a second to free the GPU of a removed group
_TRIES = 3
_OVERLAP_SECONDS = 120  # for which Serve may run an old controller beside its update


class WorkerManager:
    def __init__(self, config: ServeConfig, spec: EngineSpec, share: RankResources) -> None:
        if (name := serve.get_replica_context().app_name) != APPLICATION:  # two would fight
            raise TandemError(f"the application must be named {APPLICATION!r}, not {name!r}")
        self.actors: dict[str, ActorSnapshot] = {}
        self.starting: dict[str, RoleName] = {}
        self.losses = 0
        self.digest: str | None = None  # of the weights that every actor must have
        self.failure: TandemError | None = None  # of the last start that failed
        self._config = config
        self._spec = spec
        self._share = share
        self._cards = GpuPlacement(share.prefix, share.sharers, share.resources)
        self._noted: dict[
            str, tuple[ActorStatus, object]
        ] = {}  # a status, and the order to change it
        self._handles: dict[str, Any] = {}
        self._progress: dict[str, Progress] = {}  # as last heard while each loaded
        self._tasks: set[asyncio.Task[None]] = set()
        self._failures = 0  # in a row
        self._dismissed: set[Process] = set()  # and not yet seen to be gone
        self._pool_blocks: dict[int, int] = {}  # the fewest so far of any actor of so many ranks

    def fault(self) -> str | None:
        """Why starts fail, once there is little hope that the next will not."""
        if not self.starting:
            self._failures = 0
        tries = _TRIES if self._pool_blocks else 1
        return str(self.failure) if self._failures >= tries else None

    def progress(self) -> Progress:
        """Of all actors' loads. One that has yet to begin counts as large as the largest."""
        heard = [self._progress.get(name, Progress()) for name in self._handles]
        usual = max((each.total for each in heard), default=0)
        totals = [each.total or usual for each in heard]
        done = (
            each.done if name in self.starting else total
            for name, each, total in zip(self._handles, heard, totals, strict=True)
        )
        return Progress(sum(done), sum(totals))

    def renew(self, spec: EngineSpec, digest: str | None) -> None:
        """For other weights, while there are no actors. The first may set the digest."""
        self._spec, self.digest = spec, digest
        self.failure, self._failures, self._pool_blocks = None, 0, {}

    async def adopt(self) -> None:
        """Finds an earlier controller's actors, and waits for those that can answer."""
        names = await worker_names()
        ours = [name for name in names if name.startswith(self._share.prefix)]
        await asyncio.to_thread(kill_workers, [name for name in names if name not in ours])
        self._tasks.add(asyncio.create_task(self._kill_latecomers()))
        await asyncio.gather(*map(self._adopt, ours))
        await asyncio.to_thread(remove_groups, self._is_unused)

    def start(self, role: RoleName, may_add_card: bool = True) -> None:
        suffix = secrets.token_hex(4)  # so the name is never one that peers have seen die
        ranks = self._config.ranks[role]
        if self._share.spreads:
            card, options = self._cards.reserve(self._handles, may_add_card)
            name = card + suffix
        else:
            name = self._share.prefix + suffix
            options = reserve_group(name, ranks, self._share.resources)
        worker: Any = ray.remote(Worker).options(
            name=name,
            namespace=NAMESPACE,
            lifetime="detached",
            max_concurrency=100_000,  # each peer keeps a call waiting
            **options,
        )
        own = {"tensor_parallel_size": ranks}
        if ranks in self._pool_blocks and self._failures < _TRIES:
            # Free memory is no guide while a dead actor's may be held, and requests must still fit.
            own["num_blocks"] = self._pool_blocks[ranks]
        spec = replace(self._spec, config=self._spec.config.model_copy(update=own))
        self._follow(name, role, worker.remote(name, role, self._config, spec, self._share.sharers))

    def send(self, name: str, message: object) -> None:
        if isinstance(message, Drain | SwitchRole):  # or the next tick might pick another actor too
            seen = self.actors[name]
            self._noted[name] = seen.status, message
            status = replace(seen.status, state="draining" if message == Drain() else "switching")
            self.actors[name] = replace(seen, status=status)
        self._handles[name].deliver.remote(None, [message])

    def stop(self, name: str) -> None:
        self.actors.pop(name, None)
        self.starting.pop(name, None)
        self._noted.pop(name, None)
        self._progress.pop(name, None)
        if handle := self._handles.pop(name, None):
            ray.kill(handle)
            if self._config.max_ranks > 1 or self._share.spreads:
                remove_groups(lambda group: name.startswith(group) and self._is_unused(group))

    def stop_all(self) -> None:
        for name in list(self._handles):
            self.stop(name)

    def dismiss(self) -> None:
        """Stops all, and notes their processes for `survivors`."""
        for name, handle in self._handles.items():
            ranks = [handle, *follower_handles(name, self._config.max_ranks)]
            self._dismissed.update(filter(None, map(process_of, ranks)))
        self.stop_all()

    async def survivors(self) -> set[Process]:
        """Waits until the dismissed actors' memory is free, or gives up on some."""
        self._dismissed = await survivors(self._dismissed)
        return self._dismissed

    def _is_unused(self, group: str) -> bool:
        return not any(name.startswith(group) for name in list(self._handles))

    async def _move_if_room(self, name: str) -> None:
        """Ray keeps an actor waiting for its own card, whatever room there is on the others."""
        if not self._share.spreads:
            return
        should_move = await asyncio.to_thread(self._cards.should_move, name, list(self._handles))
        if should_move and (role := self.starting.get(name)):
            self.stop(name)
            self.start(role, may_add_card=False)  # another program may hold the unused GPUs

    def _require_same_weights(self, info: ActorInfo) -> None:
        """An actor with others would continue its peers' streams, and nobody would know."""
        fingerprint = info.endpoint.fingerprint
        digest = f"{fingerprint.weights} {fingerprint.mtp_head}"
        self.digest = self.digest or digest
        if digest != self.digest:
            raise BadCheckpoint(
                f"the weights in {self._spec.source} on {info.node} are not those that the "
                "other actors loaded; put those back, or call /sleep and /wake_up"
            )

    async def _kill_latecomers(self) -> None:
        """Until it is stopped, an earlier launch's controller replaces the actors that we kill."""
        for _ in range(_OVERLAP_SECONDS // 2):
            await asyncio.sleep(2)
            earlier = [name for name in await worker_names() if name < self._share.prefix]
            await asyncio.to_thread(kill_workers, earlier)
            await asyncio.to_thread(remove_groups, lambda name: name < self._share.prefix)

    async def _adopt(self, name: str) -> None:
        role: RoleName = "decode"  # a guess for one that waits for a node
        with suppress(ValueError):  # it has just died
            handle = await asyncio.to_thread(ray.get_actor, name, NAMESPACE)
            with suppress(Exception):  # `_watch` will meet the same, and deal with it
                role = await await_reply(handle.first_role.remote(), 2)
                info = await await_reply(handle.info.remote(), 2)
                self._require_same_weights(info)
                self.actors[name] = ActorSnapshot(
                    info, await await_reply(handle.status.remote(), 2)
                )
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
            info = await self._loaded(name, handle)
            if name not in self._handles:
                return
            self._require_same_weights(info)
        except Exception as error:
            if name in self._handles:
                await self._back_off(name, error)
            return
        self._failures, ranks, blocks = 0, 1 + len(info.follower_pids), info.endpoint.num_blocks
        self._pool_blocks[ranks] = min(self._pool_blocks.get(ranks, blocks), blocks)
        try:
            while True:
                status = await await_reply(handle.status.remote())
                if name not in self._handles:
                    return
                old, order = self._noted.get(name, (None, None))
                if old and (old.role, old.state) == (status.role, status.state):
                    handle.deliver.remote(None, [order])  # it is in a long step, or never heard
                else:
                    self.actors[name] = ActorSnapshot(info, status)
                    self._noted.pop(name, None)
                self.starting.pop(name, None)
                await asyncio.sleep(TICK_SECONDS)
        except Exception as error:
            if name in self._handles:
                logger.warning(
                    "%s is %s", name, "silent" if type(error) is TimeoutError else "dead"
                )
                self.losses += 1
                self.stop(name)

    async def _loaded(self, name: str, handle: Any) -> ActorInfo:
        """It may wait for a node for any time. Once it has one, it must keep answering."""
        loading = asyncio.wrap_future(handle.info.remote().future())
        may_move_at = time.monotonic() + _CARD_WAIT_SECONDS
        while not (await asyncio.wait([loading], timeout=_LOADING_POLL_SECONDS))[0]:
            entry = await asyncio.to_thread(ray._private.state.actors, handle._actor_id.hex())
            if entry.get("State") == "ALIVE":
                progress = await await_reply(handle.progress.remote(), _LOADING_SILENCE_SECONDS)
                if name in self._handles:
                    self._progress[name] = progress
            elif time.monotonic() >= may_move_at:
                await self._move_if_room(name)
        return loading.result()

    async def _back_off(self, name: str, error: Exception) -> None:
        """It counts as starting for a while, which delays the next try."""
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, TandemError):
            self.failure = cause
        elif isinstance(error, RayTaskError):
            self.failure = TandemError(f"{name} could not load the model: {cause!r}")
        else:
            self.failure = TandemError(
                f"{name} died while it loaded the model, perhaps for lack of memory"
            )
        logger.error("%s", self.failure)
        self._failures += 1
        ray.kill(self._handles[name])
        await asyncio.sleep(min(2**self._failures, _LONGEST_BACK_OFF_SECONDS))
        self.stop(name)


def kill_workers(names: list[str]) -> None:
    for name in names:
        with suppress(ValueError):  # it has just died
            ray.kill(ray.get_actor(name, NAMESPACE))
