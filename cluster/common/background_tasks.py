"""Tasks that nobody awaits. asyncio would report their exceptions late or never."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class BackgroundTasks:
    """An exception that leaves a task is a bug, after which its process cannot be trusted."""

    def __init__(self, on_failure: Callable[[], object] = lambda: None) -> None:
        self._on_failure = on_failure
        self._tasks: set[asyncio.Task[Any]] = set()  # the event loop holds them only weakly
        self.failure: BaseException | None = None  # the first

    def start(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("a background task failed", exc_info=error)
            self.failure = self.failure or error
            self._on_failure()
