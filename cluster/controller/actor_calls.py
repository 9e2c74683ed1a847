"""The controller's calls to all the actors that are ready, for new weights or a sleep."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ray.exceptions import RayError, RayTaskError

from tandem.cluster.common.clients import WorkerApi
from tandem.cluster.common.errors import BadCheckpoint, LoadFailed, TimedOut
from tandem.cluster.controller.ingress_tracker import wait_until
from tandem.cluster.controller.polled_group import PolledGroup
from tandem.cluster.controller.worker_manager import WorkerManager
from tandem.core.errors import TandemError
from tandem.core.fingerprint import WeightDigests
from tandem.engine.engine_spec import EngineSpec

Result = TypeVar("Result")

_PAUSE_SECONDS = 120  # for the step and the copies that are under way
_START_SECONDS = 600
_COPY_SECONDS = 600  # for the weights to go to the host, or to come back


async def call_all(
    workers: WorkerManager,
    call: Callable[[PolledGroup], Awaitable[Result]],
    seconds: float,
    stops_late: bool = True,
) -> list[Result]:
    """Each attention group's result. An actor that dies is left out, and so is one that is late,
    which is stopped, since its state is unknown. Any TandemError is raised once all have ended."""

    async def call_actor(name: str, groups: list[PolledGroup]) -> list[Result] | Exception:
        try:
            async with asyncio.timeout(seconds):
                return list(await asyncio.gather(*map(call, groups)))
        except TimeoutError:
            if stops_late:
                workers.give_up(name, f"it did not finish an order in {seconds:g} s")
                return []
            return TimedOut(f"{name} had not finished after {seconds:g} s")
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, TandemError):
                return error.cause
            workers.give_up(name, "it failed or died during an order")
            return []

    results: list[Result] = []
    for outcome in await asyncio.gather(*(call_actor(*each) for each in workers.ready_groups())):
        if isinstance(outcome, Exception):
            raise outcome
        results += outcome
    return results


class ActorWeights:
    """An update has two phases: all actors `load`, and only then does any `settle` on it."""

    def __init__(self, workers: WorkerManager) -> None:
        self._workers = workers
        self._has_stopped_starts = False  # in the last pause

    async def let_starts_finish(self) -> None:
        """Orders may come faster than an actor starts, so no two in a row stop the starting."""
        workers = self._workers

        def have_finished() -> bool:
            waiting = workers.shortages.keys() | workers.without_room
            return bool(workers.failure) or workers.starting.keys() <= waiting

        if self._has_stopped_starts:
            await wait_until(have_finished, _START_SECONDS)

    async def check(self, spec: EngineSpec, seconds: float) -> None:
        """While they serve, as far as the files' headers go."""
        await call_all(
            self._workers, lambda g: g.worker.call(WorkerApi.check_weights, spec), seconds, False
        )

    async def pause(self) -> None:
        """An actor that is still starting would come up with the old weights."""
        self._has_stopped_starts = bool(self._workers.starting)
        self._workers.stop_and_track_exits(self._workers.starting)
        await call_all(self._workers, lambda g: g.worker.call(WorkerApi.pause), _PAUSE_SECONDS)

    async def sleep(self) -> None:
        peers = [group.snapshot.id for group in self._workers.groups]
        await call_all(
            self._workers, lambda g: g.worker.call(WorkerApi.sleep, peers), _COPY_SECONDS
        )

    async def load(self, spec: EngineSpec, version: int, seconds: float) -> WeightDigests:
        def load(group: PolledGroup) -> Awaitable[WeightDigests]:
            return group.worker.call(WorkerApi.load_weights, spec, version)

        digests = set(await call_all(self._workers, load, seconds, stops_late=False))
        if not digests:
            raise LoadFailed("every actor died while it loaded, and is replaced")
        if len(digests) > 1:
            raise BadCheckpoint(f"the actors have read different weights from {spec.source}")
        return digests.pop()

    async def settle(self, version: int) -> None:
        """They keep what they have loaded if it is of that version, and otherwise take it back."""
        await call_all(self._workers, lambda group: group.settle(version), _COPY_SECONDS)
