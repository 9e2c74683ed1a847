"""Runs the operator's orders, such as a sleep or a new adapter, one at a time."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from tandem.cluster.common.background_tasks import BackgroundTasks
from tandem.cluster.common.errors import ServingError
from tandem.cluster.common.messages import IngressStatus, Refusal
from tandem.cluster.controller.ingress_tracker import ABSENT_SECONDS, IngressTracker, wait_until
from tandem.core.errors import RequestError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class Orders:
    def __init__(
        self, ingresses: IngressTracker, tasks: BackgroundTasks, publish: Callable[[], None]
    ) -> None:
        """`publish` sends the replicas the cluster's state now."""
        self.lock = asyncio.Lock()
        self.ingresses = ingresses
        self._tasks = tasks
        self._publish = publish

    async def run(self, order: Coroutine[Any, Any, Result]) -> Result | Refusal:
        """It runs to its end whatever becomes of its caller."""

        async def run() -> Result | Refusal:
            async with self.lock:
                try:
                    return await order
                except (ServingError, RequestError) as error:
                    logger.warning("%r", str(error))
                    return error

        return await asyncio.shield(self._tasks.start(run()))

    async def tell_ingresses(
        self, has_heard: Callable[[IngressStatus], bool], seconds: float = math.inf
    ) -> None:
        """Repeats the state, without waiting for ticks, until each replica reports that."""

        def have_all_heard() -> bool:
            if not (is_done := self.ingresses.all_satisfy(has_heard)):
                self._publish()
            return is_done

        await wait_until(have_all_heard, min(seconds, 2 * ABSENT_SECONDS))
