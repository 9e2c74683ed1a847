"""Messages that name more than an engine knows: the cluster's state, and all that a worker gets.

An ingress replica calls the controller once a tick, with its IngressStatus, its QueueStats and its
counts, and gets the ClusterState back.
"""

from dataclasses import dataclass, field
from typing import Literal, assert_never, get_args

from tandem.cluster.common.adapter_table import AdapterTable
from tandem.cluster.common.errors import ServingError
from tandem.cluster.common.events import ClusterEvent
from tandem.cluster.common.metric_counts import CountsBySource
from tandem.core.config import RoleName
from tandem.core.errors import RequestError
from tandem.core.messages import (
    OTHER_ROLE,
    ActorInfo,
    ActorStatus,
    ControllerMessage,
    Drain,
    IngressMessage,
    MigratePrefixes,
    MigrateRequests,
    SetHeadroom,
    StepMessage,
    SwitchRole,
)
from tandem.core.prefix_hash_set import PrefixChanges
from tandem.core.progress import Progress
from tandem.engine.reload import CheckpointLocation
from tandem.kvtransfer.messages import TransferMessage

TICK_SECONDS = 0.5  # the controller's period
SILENCE_SECONDS = 8  # Ray would let a call to a frozen or cut-off actor hang far longer
ROLES: tuple[RoleName, ...] = ("decode", "prefill")


# To and from a worker.

WorkerMessage = IngressMessage | ControllerMessage | TransferMessage


@dataclass(frozen=True)
class WorkerUpdate:
    """What an ingress collects from a worker."""

    messages: list[StepMessage]
    status: ActorStatus
    prefix_changes: PrefixChanges  # since the last update
    is_first: bool  # the worker knows of no earlier update, so its changes start from no hash


@dataclass(frozen=True)
class ActorSnapshot:
    """An attention group that has loaded the model, as it last reported."""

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
        """Its role once any switch is done, or None if it is leaving."""
        role = self.status.role
        return {"serving": role, "switching": OTHER_ROLE[role]}.get(self.status.state)

    def serves(self, role: RoleName) -> bool:
        return (self.status.role, self.status.state) == (role, "serving")


# The controller's decisions.

DecisionKind = Literal["start", "stop", "drain", "switch", "move", "watermark"]
DECISION_KINDS: tuple[DecisionKind, ...] = get_args(DecisionKind)


@dataclass(frozen=True)
class StartActor:
    role: RoleName


@dataclass(frozen=True)
class StopActor:
    pass


@dataclass(frozen=True)
class Decision:
    actor: str  # empty for a start; one attention group for a move or a watermark
    reason: str
    action: StartActor | StopActor | ControllerMessage

    @property
    def kind(self) -> DecisionKind:
        """Its name in /cluster, /metrics and the log."""
        match self.action:
            case StartActor():
                return "start"
            case StopActor():
                return "stop"
            case Drain():
                return "drain"
            case SwitchRole():
                return "switch"
            case MigrateRequests() | MigratePrefixes():
                return "move"
            case SetHeadroom():
                return "watermark"
            case _:
                assert_never(self.action)

    @property
    def subject(self) -> str:
        """The actor, or the role of one that is yet to start."""
        return self.action.role if isinstance(self.action, StartActor) else self.actor

    def __str__(self) -> str:
        return f"{self.kind} {self.subject}: {self.reason}"


# A launch's life.

Phase = Literal[
    "starting",  # Serve sends it no requests yet
    "serving",
    "paused",  # an update needs all its actors' room, so new requests wait
    "replaced",  # new requests go to the launch that took over, and running ones finish here
    "shutting_down",  # new requests are refused, and running ones have until a deadline
    "stopped",  # any that still run end with an error
]


# Sleep and new weights.

SleepStateName = Literal[
    "awake",
    "falling_asleep",
    "asleep",
    "waking_up",
    "pausing",  # for new weights: new requests wait, and running ones finish
    "updating_weights",
]


@dataclass(frozen=True)
class SleepState:
    """Whether the cluster is awake, and with which weights."""

    launch: str  # the prefix of the actors' names
    name: SleepStateName = "awake"
    version: int = 0  # of the weights: the number of updates and wake-ups that have worked
    checkpoint: CheckpointLocation | None = None  # None for the model of the launch
    digest: str | None = None  # of the weights that every actor must have, once one has loaded
    pool_tokens: int | None = None  # for a replica that starts while there is no actor to ask
    keeps_actors: bool = False  # while it sleeps: they have freed their devices, and live on

    @property
    def has_actors(self) -> bool:
        """Whether there are actors that requests may run on."""
        return self.name in ("awake", "falling_asleep", "pausing")

    @property
    def is_updating(self) -> bool:
        return self.name in ("pausing", "updating_weights")

    @property
    def is_sleeping(self) -> bool:
        return self.name != "awake" and not self.is_updating


# An error is returned and not raised, or Serve would log it as a fault of the controller.
Refusal = ServingError | RequestError
SleepOutcome = SleepState | Refusal


# From an ingress replica to the controller, and back.


@dataclass(frozen=True)
class QueueStats:
    """The requests in an ingress replica's RequestQueue, or in those of all replicas."""

    requests: int = 0
    tokens: int = 0

    def __add__(self, other: "QueueStats") -> "QueueStats":
        return QueueStats(self.requests + other.requests, self.tokens + other.tokens)


@dataclass(frozen=True)
class IngressStatus:
    id: str
    sleep_state: SleepState | None  # the last that it heard of
    requests: int  # that still need an actor
    is_connected: bool  # to every actor that it heard of
    phase: Phase | None = None  # the last that it heard of
    responses: int = 0  # that have not been sent to their end
    events: tuple[ClusterEvent, ...] = ()
    generating: int = 0  # of its `requests`, those that have got their weight version
    adapters: int = 0  # the version of the last table that it heard of
    oldest_adapters: int = 0  # and of the oldest that any request may use

    def knows(self, state: SleepState) -> bool:
        own = self.sleep_state
        return own is not None and (own.name, own.version) == (state.name, state.version)


@dataclass(frozen=True)
class ClusterState:
    actors: list[ActorSnapshot]  # one for each attention group
    is_complete: bool  # the launch has the actors with which it begins to serve
    start_error: str | None  # why no actor can be started, or why the launch has stopped
    counts_by_source: CountsBySource
    queued: QueueStats
    decisions: tuple[tuple[float, Decision], ...] = ()  # the latest, each with its Unix time
    starting: dict[str, RoleName] = field(default_factory=dict)
    sleep_state: SleepState | None = None
    phase: Phase = "serving"
    events: tuple[ClusterEvent, ...] = ()
    expert_tokens: int = 0  # of all experts together, which shows when to ask for each one's
    adapters: AdapterTable = field(default_factory=AdapterTable)


@dataclass(frozen=True)
class StartReport:
    """For `tandem serve`, while it waits until the cluster is ready."""

    is_complete: bool  # every actor has loaded the model
    start_error: str | None
    progress: Progress
    backends: list[str]  # of the actors, each once
    warning: str | None = None  # of the first actor that had one
    shortage: str | None = None  # why an actor waits for nodes
