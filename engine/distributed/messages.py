"""Every message between rank 0 and the other ranks. They are pickled, over a Unix socket each.

Every rank has the same batch and the same logits, and samples for itself. So once the model has
loaded, a follower sends nothing but heartbeats and the ends of its copies.
"""

from dataclasses import dataclass

from tandem.core.errors import TandemError
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.kv_cache.host_tier import Direction
from tandem.engine.runner.model_runner import Masks
from tandem.engine.scheduler.output import SchedulerOutput
from tandem.models.loader.sharding import Shard

HEARTBEAT_SECONDS = 0.5


@dataclass(frozen=True)
class Load:
    """The first message: what to load, and as which rank."""

    shard: Shard
    spec: EngineSpec
    sharers: int  # the ranks on the same GPU or cores, this one included


@dataclass(frozen=True)
class JoinGroup:
    """The rendezvous for collectives. Its file descriptors follow on the socket."""

    token: bytes


@dataclass(frozen=True)
class MinResult:
    """The smallest of all ranks' numbers, once each follower has sent its `MinInput`."""

    number: int


@dataclass(frozen=True)
class Launch:
    """Call `ModelRunner.launch`."""

    step: SchedulerOutput


@dataclass(frozen=True)
class LaunchToLogits:
    """Call `ModelRunner.launch_to_logits`."""

    step: SchedulerOutput


@dataclass(frozen=True)
class LaunchRest:
    """Call `ModelRunner.launch_rest`."""

    step: SchedulerOutput
    masks: Masks


@dataclass(frozen=True)
class CopyBlocks:
    """Call `HostPool.copy`, and send `Copied` when it has ended."""

    number: int
    direction: Direction
    blocks: list[int]
    slots: list[int]


StepCommand = Launch | LaunchToLogits | LaunchRest
LeaderMessage = Load | JoinGroup | MinResult | StepCommand | CopyBlocks


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class MinInput:
    """The follower's number for `RankGroup.all_reduce_min`."""

    number: int


@dataclass(frozen=True)
class Copied:
    number: int
    seconds: float


@dataclass(frozen=True)
class Failed:
    """The follower's last message before it exits."""

    reason: str
    kind: type[TandemError] | None = None  # if rank 0's caller must tell it from other failures


FollowerMessage = Heartbeat | MinInput | Copied | Failed
