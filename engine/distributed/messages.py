"""Every message between an actor's ranks.

A leader talks to its followers and to the other attention groups' leaders. All ranks of a group
have the same batch and the same logits, and each samples for itself. So once the model has loaded,
a follower sends only heartbeats, the ends of its copies, and its part in a `WeightCommand`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tandem.core.errors import TandemError
from tandem.engine.distributed.group_steps import GroupStep
from tandem.engine.distributed.rank_group import RankValue
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.kv_cache.host_tier import Direction
from tandem.engine.runner.masks import Masks
from tandem.engine.scheduler.output import SchedulerOutput
from tandem.models.loader.checkpoint import UnreadableWeights
from tandem.ops.device import HostArray, NotEnoughMemory

HEARTBEAT_SECONDS = 0.5

LeaderValue = Sequence[RankValue] | float | GroupStep  # its ranks' values, seconds, or a step


@dataclass(frozen=True)
class Load:
    """The first message: what to load, and as which rank."""

    rank: int
    spec: EngineSpec
    sharers: int  # the ranks on the same GPU or cores, this one included


@dataclass(frozen=True)
class Gathered:
    """All ranks' values, once each follower has sent its `Contribution`."""

    values: Sequence[RankValue]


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


@dataclass(frozen=True)
class AddAdapter:
    digest: str
    packed: HostArray  # the receiver's share, as it lies in a slot


@dataclass(frozen=True)
class RemoveAdapter:
    digest: str


@dataclass(frozen=True)
class LoadWeights:
    """Wake up, with the spec's weights. The old ones are kept until `SettleWeights`."""

    spec: EngineSpec | None  # None for those that it has kept
    keeps_unchanged: bool = False  # files that it has loaded already need not be read


@dataclass(frozen=True)
class SettleWeights:
    keeps_new: bool  # if not, all is as before the load, asleep or awake


@dataclass(frozen=True)
class Sleep:
    """Free the KV pool and the weights."""

    keeps_weights: bool  # on the host


StepCommand = Launch | LaunchToLogits | LaunchRest
WeightCommand = LoadWeights | SettleWeights | Sleep
LeaderMessage = (
    Load | Gathered | StepCommand | CopyBlocks | AddAdapter | RemoveAdapter | WeightCommand
)


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class Contribution:
    """A follower's value for `all_gather`, or a leader's for `exchange`."""

    value: RankValue | LeaderValue


@dataclass(frozen=True)
class Copied:
    number: int
    seconds: float


@dataclass(frozen=True)
class Failed:
    """The sender's last message."""

    reason: str
    kind: type[TandemError] | None = None  # if the leader's caller must tell it from other failures

    @classmethod
    def of(cls, error: BaseException) -> "Failed":
        kind = type(error) if isinstance(error, UnreadableWeights | NotEnoughMemory) else None
        return cls(str(error) if isinstance(error, TandemError) else repr(error), kind)


FollowerMessage = Heartbeat | Contribution | Copied | Failed  # and what leaders send each other
