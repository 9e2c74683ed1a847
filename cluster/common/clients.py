"""The methods that one process may call on another. Ray's own handles take any call with any
arguments; through these, mypy checks both ends."""

from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

import ray

from tandem.cluster.common.messages import (
    ClusterState,
    IngressStatus,
    QueueStats,
    Refusal,
    SleepOutcome,
    StartReport,
    WorkerMessage,
    WorkerUpdate,
)
from tandem.cluster.common.metric_counts import CountsBySource
from tandem.core.config import RoleName, ServeConfig
from tandem.core.fingerprint import WeightDigests
from tandem.core.messages import ActorInfo, ActorStatus
from tandem.core.progress import Progress
from tandem.engine.engine_spec import EngineSpec
from tandem.models.expert_placement import ExpertTokens
from tandem.models.lora.adapter import Adapter

Api = TypeVar("Api", covariant=True)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class WorkerApi(Protocol):
    """cluster/worker/worker.py implements it."""

    async def initial_role(self) -> RoleName: ...

    async def progress(self) -> Progress:
        """How far the model has loaded."""

    async def info(self) -> ActorInfo:
        """Waits for the model to load: in all attention groups, if this one is the first."""

    async def status(self) -> ActorStatus: ...

    async def deliver(self, sender: str | None, messages: list[WorkerMessage]) -> None:
        """`sender` is the calling worker's id, if a worker calls."""

    async def collect(self, ingress: str, connection: int) -> WorkerUpdate:
        """A long poll. `connection` rises each time that the ingress connects anew."""

    async def watch(self) -> str:
        """Returns only if the engine crashes, with the reason. Any other death fails the call."""

    async def take_expert_tokens(self) -> ExpertTokens:
        """Those that it has routed since the last call."""

    async def check_weights(self, spec: EngineSpec) -> None:
        """Fetches a checkpoint and checks its headers, while it serves."""

    async def pause(self) -> None:
        """Ends its requests, and takes none until it settles. Returns once it is idle."""

    async def sleep(self, peers: list[str]) -> None:
        """For a paused actor, all of whose attention groups get this call and the next at once."""

    async def load_weights(self, spec: EngineSpec, version: int) -> WeightDigests:
        """A sleeping one wakes up, and reads the files only if they have changed."""

    async def settle(self, version: int) -> ActorInfo:
        """Keeps what it has loaded as that version, or takes back any other. It then serves that
        version, unless it is asleep."""

    async def keep_adapters(self, digests: set[str]) -> list[str]:
        """It drops all others, and returns those that it lacks."""

    async def add_adapter(self, adapter: Adapter) -> None: ...


# From the worker's id, its role, the settings, and the number of ranks that share its device.
WorkerClass = Callable[[str, RoleName, ServeConfig, EngineSpec, int], WorkerApi]


class ControllerApi(Protocol):
    """cluster/controller/controller.py implements it."""

    async def exchange(
        self, counts: CountsBySource, queued: QueueStats, ingress: IngressStatus
    ) -> ClusterState:
        """Waits for the next tick, so that every ingress replica gets the same answer."""

    async def start_report(self) -> StartReport: ...

    async def expert_tokens(self) -> ExpertTokens:
        """As of the last tick, so that every ingress replica gets the same."""

    async def sleep(self, seconds: float, keeps_actors: bool) -> SleepOutcome: ...

    async def wake_up(self, name: str | None, seconds: float) -> SleepOutcome: ...

    async def update_weights(
        self, name: str, seconds: float, load_seconds: float
    ) -> SleepOutcome: ...

    async def load_adapter(self, name: str, path: str, replaces: bool) -> Refusal | None: ...

    async def unload_adapter(self, name: str) -> Refusal | None: ...

    async def shut_down(self, seconds: float | None) -> None:
        """Running requests have so long to finish, by default --shutdown-timeout. Returns when the
        actors have been stopped. Commands of other versions call it, so it must not change."""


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
