"""An ordered connection to a worker, which also notices when the worker is dead or silent."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError

from tandem.cluster.common import ray_compat
from tandem.cluster.common.clients import ActorClient, WorkerApi
from tandem.cluster.common.messages import WorkerMessage

logger = logging.getLogger(__name__)

APPLICATION = NAMESPACE = "tandem"
SILENCE_SECONDS = 8  # Ray would let a call to a frozen or cut-off actor hang far longer

Result = TypeVar("Result")
WorkerClient = ActorClient[WorkerApi]
Listener = Callable[[WorkerClient], Coroutine[Any, Any, None]]


async def await_reply(call: "ray.ObjectRef[Result]", seconds: int = SILENCE_SECONDS) -> Result:
    """Counts seconds one by one, so that a caller that was frozen itself does not time out."""
    future = asyncio.wrap_future(call.future())
    try:
        for _ in range(seconds):
            await asyncio.wait([future], timeout=1)
            if future.done():
                return future.result()
        raise TimeoutError
    finally:
        future.add_done_callback(lambda done: done.cancelled() or done.exception())


async def worker_names() -> list[str]:
    """The workers that Ray does not count as dead."""
    return await asyncio.to_thread(ray_compat.actor_names, NAMESPACE)


async def find_worker(name: str) -> WorkerClient:
    """Raises ValueError if no actor has that name any more."""
    return WorkerClient(await asyncio.to_thread(ray.get_actor, name, NAMESPACE))


async def _wait_for_death(worker: WorkerClient) -> None:
    """A pending call fails as soon as Ray sees that its actor died."""
    await worker.call(WorkerApi.watch)


class Connection:
    """Ray may reorder calls to an async actor, so only one is under way at a time. The messages
    that gather meanwhile go in the next. Use it on the event loop only."""

    def __init__(
        self,
        actor: str,
        sender: str | None,  # a worker's own id, so that the other side can connect back
        on_lost: Callable[[str], None],
        listen: Listener = _wait_for_death,
    ) -> None:
        self._messages: list[WorkerMessage] = []
        self._has_messages = asyncio.Event()
        self._task = asyncio.create_task(self._run(actor, sender, on_lost, listen))

    def send(self, message: WorkerMessage) -> None:
        self._messages.append(message)
        self._has_messages.set()

    def close(self) -> None:
        """Does not call `on_lost`."""
        self._task.cancel()

    async def _run(
        self, actor: str, sender: str | None, on_lost: Callable[[str], None], listen: Listener
    ) -> None:
        try:
            worker = await find_worker(actor)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._push(worker, sender))
                tasks.create_task(listen(worker))
        except* (RayActorError, ValueError):
            logger.warning("%s is gone", actor)
        except* TimeoutError:
            logger.warning("%s has been silent for %d s", actor, SILENCE_SECONDS)
        except* Exception:
            logger.exception("the connection to %s failed", actor)
        on_lost(actor)

    async def _push(self, worker: WorkerClient, sender: str | None) -> None:
        while True:
            await self._has_messages.wait()
            self._has_messages.clear()
            messages, self._messages = self._messages, []
            await await_reply(worker.call(WorkerApi.deliver, sender, messages))
