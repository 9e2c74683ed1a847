"""Calls to a launch's controller. Its callers also start it, and replace it when it is lost."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.exceptions import RayActorError

from tandem.cluster.common.clients import ActorClient, ControllerApi
from tandem.cluster.common.connection import SILENCE_SECONDS, await_reply
from tandem.cluster.common.errors import Unavailable
from tandem.cluster.common.messages import (
    ClusterState,
    IngressStatus,
    QueueStats,
    Refusal,
    SleepOutcome,
    StartReport,
)
from tandem.cluster.common.metric_counts import CountsBySource
from tandem.models.expert_placement import ExpertTokens

logger = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Finds the launch's controller, and starts one if there is none. It blocks.
ControllerFactory = Callable[[], ActorClient[ControllerApi]]

_START_SECONDS = 60  # for a controller that has yet to answer, and may still be importing


class ControllerClient:
    """Each call raises Unavailable if the controller is lost meanwhile. The next finds another."""

    def __init__(self, factory: ControllerFactory) -> None:
        self._factory = factory
        self._actor: ActorClient[ControllerApi] | None = None
        self._has_answered = False

    async def exchange(
        self, counts: CountsBySource, queued: QueueStats, ingress: IngressStatus
    ) -> ClusterState:
        """A controller that does not answer is killed."""
        seconds = 2 * SILENCE_SECONDS if self._has_answered else _START_SECONDS
        state = await self._call(seconds, ControllerApi.exchange, counts, queued, ingress)
        self._has_answered = True
        return state

    async def start_report(self) -> StartReport:
        return await self._call(None, ControllerApi.start_report)

    async def expert_tokens(self) -> ExpertTokens:
        return await self._call(None, ControllerApi.expert_tokens)

    async def sleep(self, seconds: float, keeps_actors: bool) -> SleepOutcome:
        return await self._call(None, ControllerApi.sleep, seconds, keeps_actors)

    async def wake_up(self, name: str | None, seconds: float) -> SleepOutcome:
        return await self._call(None, ControllerApi.wake_up, name, seconds)

    async def update_weights(self, name: str, seconds: float, load_seconds: float) -> SleepOutcome:
        return await self._call(None, ControllerApi.update_weights, name, seconds, load_seconds)

    async def load_adapter(self, name: str, path: str, replaces: bool) -> Refusal | None:
        return await self._call(None, ControllerApi.load_adapter, name, path, replaces)

    async def unload_adapter(self, name: str) -> Refusal | None:
        return await self._call(None, ControllerApi.unload_adapter, name)

    async def _call(
        self,
        seconds: int | None,
        method: Callable[Concatenate[ControllerApi, Arguments], Coroutine[Any, Any, Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        actor = self._actor = self._actor or await asyncio.to_thread(self._factory)
        call = actor.call(method, *args, **kwargs)
        try:
            return await (await_reply(call, seconds) if seconds else call)
        except TimeoutError:
            logger.warning("the controller has been silent for %d s", seconds)
            ray.kill(actor.handle)
        except RayActorError:
            logger.warning("the controller is gone")
        if self._actor is actor:
            self._actor, self._has_answered = None, False
        raise Unavailable("the controller was lost during the call; call again")
