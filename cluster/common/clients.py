"""The methods that one process may call on another. Ray's own handles take any call with any
arguments; through these, mypy checks both ends."""

from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

import ray
from ray.exceptions import RayActorError

from tandem.cluster.common.errors import Unavailable
from tandem.cluster.common.messages import (
    ClusterState,
    IngressStatus,
    QueueStats,
    SleepOutcome,
    StartReport,
    WorkerMessage,
    WorkerUpdate,
)
from tandem.cluster.common.metric_counts import CountsBySource
from tandem.core.config import RoleName, ServeConfig
from tandem.core.messages import ActorInfo, ActorStatus
from tandem.core.progress import Progress
from tandem.engine.engine_spec import EngineSpec

Api = TypeVar("Api", covariant=True)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Reply = TypeVar("Reply", covariant=True)


class WorkerApi(Protocol):
    """cluster/worker/worker.py implements it."""

    async def initial_role(self) -> RoleName: ...

    async def progress(self) -> Progress:
        """How far the model has loaded."""

    async def info(self) -> ActorInfo:
        """Waits for the model to load."""

    async def status(self) -> ActorStatus: ...

    async def deliver(self, sender: str | None, messages: list[WorkerMessage]) -> None:
        """`sender` is the calling worker's id, if a worker calls."""

    async def collect(self, ingress: str, connection: int) -> WorkerUpdate:
        """A long poll. `connection` rises each time that the ingress connects anew."""

    async def watch(self) -> None:
        """Never returns, so that the caller learns of this actor's death."""


# From the actor's id, its role, the settings, and the number of ranks that share its device.
WorkerClass = Callable[[str, RoleName, ServeConfig, EngineSpec, int], WorkerApi]


class ControllerApi(Protocol):
    """cluster/controller/controller.py implements it."""

    async def exchange(
        self, counts: CountsBySource, queued: QueueStats, ingress: IngressStatus
    ) -> ClusterState:
        """Waits for the next tick, so that every ingress replica gets the same answer."""

    async def start_report(self) -> StartReport: ...

    async def sleep(self, seconds: float) -> SleepOutcome: ...

    async def wake_up(self, name: str | None, seconds: float) -> SleepOutcome: ...


class ActorClient(Generic[Api]):
    """A handle to a Ray actor: `client.call(WorkerApi.deliver, sender, messages)`."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle

    @overload
    def call(
        self,
        method: Callable[Concatenate[Api, Arguments], Coroutine[Any, Any, Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> "ray.ObjectRef[Result]": ...

    @overload
    def call(
        self,
        method: Callable[Concatenate[Api, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> "ray.ObjectRef[Result]": ...

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return getattr(self.handle, method.__name__).remote(*args, **kwargs)


def start_actor(
    actor_class: Callable[Arguments, Api],
    options: Mapping[str, Any],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> ActorClient[Api]:
    remote_class: Any = ray.remote(actor_class)
    return ActorClient(remote_class.options(**options).remote(*args, **kwargs))


class ControllerClient:
    """A Serve handle to the controller."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def exchange(
        self, counts: CountsBySource, queued: QueueStats, ingress: IngressStatus
    ) -> ClusterState:
        return await self._call(ControllerApi.exchange, counts, queued, ingress)

    async def sleep(self, seconds: float) -> SleepOutcome:
        with _lost_as_unavailable():
            return await self._call(ControllerApi.sleep, seconds)

    async def wake_up(self, name: str | None, seconds: float) -> SleepOutcome:
        with _lost_as_unavailable():
            return await self._call(ControllerApi.wake_up, name, seconds)

    def wait_for_start_report(self) -> StartReport:
        """For a caller with no event loop."""
        return self._call(ControllerApi.start_report).result()

    def _call(
        self,
        method: Callable[Concatenate[ControllerApi, Arguments], Coroutine[Any, Any, Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> "_Response[Result]":
        return getattr(self._handle, method.__name__).remote(*args, **kwargs)


class _Response(Awaitable[Reply], Protocol):
    """Serve's DeploymentResponse."""

    def result(self) -> Reply: ...


@contextmanager
def _lost_as_unavailable() -> Iterator[None]:
    try:
        yield
    except RayActorError:
        raise Unavailable("the controller was lost during the call; call again") from None
