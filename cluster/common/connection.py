"""An ordered connection to a worker, which also notices when the worker is dead or silent."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

import ray
from ray.exceptions import RayActorError

logger = logging.getLogger(__name__)

APPLICATION = NAMESPACE = "tandem"
SILENCE_SECONDS = 8  # Ray would let a call to a frozen or cut-off actor hang far longer

Listener = Callable[[Any], Coroutine[Any, Any, None]]


async def await_reply(call: Any, seconds: int = SILENCE_SECONDS) -> Any:
    """Counts seconds one by one, so that a caller that was frozen itself blames nobody."""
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
    """Those that Ray does not count as dead."""
    named = await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True)
    return [actor["name"] for actor in named if actor["namespace"] == NAMESPACE]


async def until_death(handle: Any) -> None:
    """A pending call fails as soon as Ray sees that its actor died."""
    await handle.watch.remote()


class Connection:
    """Ray may reorder calls to an async actor, so only one is under way at a time. Whatever
    gathers meanwhile goes in the next. Use it on the event loop only."""

    def __init__(
        self,
        actor: str,
        sender: str | None,  # a worker's own id, so that the other side can link back
        on_lost: Callable[[str], None],
        listen: Listener = until_death,
    ) -> None:
        self._messages: list[object] = []
        self._has_messages = asyncio.Event()
        self._task = asyncio.create_task(self._run(actor, sender, on_lost, listen))

    def send(self, message: object) -> None:
        self._messages.append(message)
        self._has_messages.set()

    def close(self) -> None:
        """Without a call of `on_lost`."""
        self._task.cancel()

    async def _run(
        self, actor: str, sender: str | None, on_lost: Callable[[str], None], listen: Listener
    ) -> None:
        try:
            handle = await asyncio.to_thread(ray.get_actor, actor, NAMESPACE)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._push(handle, sender))
                tasks.create_task(listen(handle))
        except* (RayActorError, ValueError):  # ValueError: no actor has that name any more
            logger.warning("%s is gone", actor)
        except* TimeoutError:
            logger.warning("%s has been silent for %d s", actor, SILENCE_SECONDS)
        except* Exception:
            logger.exception("the link to %s failed", actor)
        on_lost(actor)

    async def _push(self, handle: Any, sender: str | None) -> None:
        while True:
            await self._has_messages.wait()
            self._has_messages.clear()
            messages, self._messages = self._messages, []
            await await_reply(handle.deliver.remote(sender, messages))
