"""An ordered connection to a worker, which also notices when the worker is dead or silent."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError

from tandem.cluster.common import ray_compat
from tandem.cluster.common.background_tasks import BackgroundTasks
from tandem.cluster.common.clients import ActorClient, WorkerApi
from tandem.cluster.common.messages import SILENCE_SECONDS as SILENCE_SECONDS
from tandem.cluster.common.messages import WorkerMessage
from tandem.cluster.common.names import NAMESPACE, launch_of
from tandem.core.messages import LossCause, Submit

logger = logging.getLogger(__name__)

_MAX_CALL_TOKENS = 100_000  # pickling holds the GIL, at both ends
_MESSAGE_TOKENS = 500  # what any message costs, in tokens of a prompt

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
    """The workers of any launch that Ray does not count as dead."""
    return list(filter(launch_of, await asyncio.to_thread(ray_compat.actor_names, NAMESPACE)))


async def find_worker(name: str) -> WorkerClient | None:
    """None if no actor has that name any more."""
    try:
        return WorkerClient(await asyncio.to_thread(ray.get_actor, name, NAMESPACE))
    except ValueError:
        return None


class _EngineCrashed(Exception):
    pass


async def run_until_lost(
    worker: WorkerClient, *work: Coroutine[Any, Any, None]
) -> tuple[LossCause, str]:
    """Runs the calls to a worker until it is lost, and says how it was. Other errors pass."""

    async def watch() -> None:
        raise _EngineCrashed(await worker.call(WorkerApi.watch))

    tasks = [asyncio.create_task(each) for each in (watch(), *work)]
    try:
        await asyncio.gather(*tasks)
    except _EngineCrashed as crash:
        return "crash", f"its engine crashed: {crash}"
    except RayActorError:
        return "exit", "its process has ended"
    except TimeoutError:
        return "silence", f"it has been silent for {SILENCE_SECONDS} s"
    finally:
        for task in tasks:
            task.cancel()
    raise AssertionError("watch() only raises")


class Connection:
    """Ray may reorder calls to an async actor, so only one is under way at a time. The messages
    that gather meanwhile go in the next. Use it on the event loop only."""

    def __init__(
        self,
        tasks: BackgroundTasks,
        actor: str,
        sender: str | None,  # a worker's own id, so that the other side can connect back
        on_lost: Callable[[str, LossCause], None],
        *listeners: Listener,
    ) -> None:
        self._messages: deque[WorkerMessage] = deque()
        self._has_messages = asyncio.Event()
        self._task = tasks.start(self._run(actor, sender, on_lost, listeners))

    def send(self, message: WorkerMessage) -> None:
        self._messages.append(message)
        self._has_messages.set()

    def close(self) -> None:
        """Does not call `on_lost`."""
        self._task.cancel()

    async def _run(
        self,
        actor: str,
        sender: str | None,
        on_lost: Callable[[str, LossCause], None],
        listeners: tuple[Listener, ...],
    ) -> None:
        cause: LossCause = "exit"
        if worker := await find_worker(actor):
            listening = (listen(worker) for listen in listeners)
            cause, reason = await run_until_lost(worker, self._push(worker, sender), *listening)
            logger.warning("%s is lost: %s", actor, reason)
        on_lost(actor, cause)

    async def _push(self, worker: WorkerClient, sender: str | None) -> None:
        while True:
            await self._has_messages.wait()
            await await_reply(worker.call(WorkerApi.deliver, sender, self._take_messages()))

    def _take_messages(self) -> list[WorkerMessage]:
        messages, tokens = [], 0
        while self._messages and tokens < _MAX_CALL_TOKENS:
            messages.append(message := self._messages.popleft())
            tokens += _MESSAGE_TOKENS
            tokens += len(message.request.tokens) if isinstance(message, Submit) else 0
        if not self._messages:
            self._has_messages.clear()
        return messages
