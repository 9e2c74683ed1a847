"""Whether the cluster is awake and on which weights, and what each ingress replica knows of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from tandem.cluster.common.metric_counts import CountsBySource
from tandem.core.messages import OTHER_ROLE, ActorInfo, ActorStatus, RoleName
from tandem.core.progress import Progress

SleepStateName = Literal["awake", "falling_asleep", "asleep", "waking_up"]


@dataclass(frozen=True)
class CheckpointLocation:
    """Where a /wake_up found its weights."""

    name: str  # as the caller gave it
    source: str  # this and the next as in a Blueprint
    fetched: tuple[Path, ...] = ()


@dataclass(frozen=True)
class SleepState:
    launch: str  # the prefix of the actors' names
    name: SleepStateName = "awake"
    version: int = 0  # of the weights: the wake-ups that have worked
    origin: CheckpointLocation | None = None  # None for the model of the launch
    digest: str | None = None  # of the weights that every actor must have, once one has loaded
    pool_tokens: int | None = None  # for a replica that starts while there is no actor to ask

    @property
    def has_actors(self) -> bool:
        """Those that requests may run on."""
        return self.name in ("awake", "falling_asleep")


@dataclass(frozen=True)
class IngressStatus:
    """An ingress replica's report to the controller."""

    id: str
    sleep_state: SleepState | None  # the last that it heard of
    requests: int  # that still need an actor
    is_connected: bool  # to every actor that it heard of

    def knows(self, sleep_state: SleepState) -> bool:
        own = self.sleep_state
        return own is not None and (own.name, own.version) == (
            sleep_state.name,
            sleep_state.version,
        )


DecisionKind = Literal["start", "stop", "drain", "switch", "move", "watermark"]
DECISION_KINDS: tuple[DecisionKind, ...] = get_args(DecisionKind)
ROLES: tuple[RoleName, ...] = ("decode", "prefill")


@dataclass(frozen=True)
class ActorSnapshot:
    """An actor that has loaded the model."""

    info: ActorInfo
    status: ActorStatus

    @property
    def id(self) -> str:
        return self.info.endpoint.id

    @property
    def usage(self) -> float:
        """The share of its blocks that is taken, or of its rows if that is more."""
        report = self.status.report
        return max(report.blocks.used / report.blocks.total, report.running / self.info.max_rows)

    @property
    def next_role(self) -> RoleName | None:
        role = self.status.role
        return {"serving": role, "switching": OTHER_ROLE[role]}.get(self.status.state)

    def serves(self, role: RoleName) -> bool:
        return (self.status.role, self.status.state) == (role, "serving")


@dataclass(frozen=True)
class QueueStats:
    """What ingress replicas keep back from the prefill actors; see cluster/ingress/request_queue.py."""

    requests: int = 0
    tokens: int = 0

    def __add__(self, other: "QueueStats") -> "QueueStats":
        return QueueStats(self.requests + other.requests, self.tokens + other.tokens)


@dataclass(frozen=True)
class Decision:
    kind: DecisionKind
    actor: str  # empty for a start
    reason: str
    action: object = None  # for the actor; for a start, the role

    @property
    def subject(self) -> str:
        return self.actor or str(self.action)

    def __str__(self) -> str:
        return f"{self.kind} {self.actor or self.action}: {self.reason}"


TICK_SECONDS = 0.5


@dataclass(frozen=True)
class ClusterState:
    actors: list[ActorSnapshot]
    is_complete: bool  # no actor is starting
    fault: str | None
    counts_by_source: CountsBySource
    queued: QueueStats
    decisions: tuple[tuple[float, Decision], ...] = ()  # the latest, each with its Unix time
    starting: tuple[RoleName, ...] = ()
    sleep_state: SleepState | None = None


@dataclass(frozen=True)
class StartReport:
    is_complete: bool  # every actor has loaded the model
    fault: str | None
    progress: Progress
    backends: list[str]  # of the actors, each once
