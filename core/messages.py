"""Messages between a worker and an ingress or the controller.

Each direction is a closed union, so mypy finds a handler that misses a new message. Workers'
messages to each other are in kvtransfer/messages.py, and the controller's exchange with the
ingress is in cluster/common/messages.py.

A worker is one attention group of an actor. Most actors have only one, and to an ingress or a peer
each is like an actor of its own.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from tandem.core.config import RoleName as RoleName
from tandem.core.fingerprint import Fingerprint
from tandem.core.output_tokens import Tokens
from tandem.core.parallel import ParallelConfig
from tandem.core.request import Request
from tandem.core.request_events import RequestEvent
from tandem.core.stats import EngineStats

OTHER_ROLE: dict[RoleName, RoleName] = {"prefill": "decode", "decode": "prefill"}
# Only a serving actor is given new work. A switching one takes the other role once it is empty.
ActorState = Literal["serving", "switching", "draining", "drained"]
# "crash": its engine failed or hung. "exit": its process ended with no word, as in a kill.
LossCause = Literal["crash", "exit", "silence"]


def group_id(actor: str, group: int) -> str:
    """An actor's first attention group has the actor's own id."""
    return f"{actor}.{group}" if group else actor


def split_group_id(name: str) -> tuple[str, int]:
    actor, _, group = name.partition(".")
    return actor, int(group or 0)


# What a worker says about itself.


@dataclass(frozen=True)
class Endpoint:
    """What a peer needs in order to pull KV blocks from an actor."""

    id: str
    fingerprint: Fingerprint
    num_blocks: int
    addresses: dict[str, bytes]  # by transport
    followers: tuple[dict[str, bytes], ...] = ()  # the addresses of its other ranks
    max_tokens: int | None = None  # of one request; by default all that the blocks hold
    # For each cache group: its blocks for `block_size` tokens, and the most tokens that it keeps.
    groups: tuple[tuple[int, float], ...] = ((1, math.inf),)

    def of_rank(self, rank: int) -> "Endpoint":
        addresses = (self.addresses, *self.followers)[rank]
        return Endpoint(f"{self.id}/{rank}", self.fingerprint, self.num_blocks, addresses)

    @property
    def widths(self) -> list[int]:
        return [width for width, _ in self.groups]

    @property
    def pool_tokens(self) -> int:
        return self.num_blocks * self.fingerprint.block_size

    def requests_held(self, tokens: float) -> float:
        """About how many of this length the pool has room for."""
        return self.pool_tokens / sum(width * min(tokens, most) for width, most in self.groups)

    @property
    def longest_request(self) -> int:
        return self.pool_tokens if self.max_tokens is None else self.max_tokens


@dataclass(frozen=True)
class PrefixSource:
    """A peer that has a prompt's first so many blocks cached, and perhaps more."""

    endpoint: Endpoint
    blocks: int


class RankProcess(NamedTuple):
    node: str  # its address
    pid: int
    node_id: str


@dataclass(frozen=True)
class ActorInfo:
    """What stays the same for all of a worker's life."""

    node: str
    pid: int
    endpoint: Endpoint
    max_rows: int
    node_id: str = ""
    followers: tuple[RankProcess, ...] = ()  # the other ranks of its attention group
    backend: str = ""  # its device, GPU model and tensor library
    warning: str | None = None  # about its settings
    layout: ParallelConfig = field(default_factory=ParallelConfig)  # of the whole actor
    group: int = 0

    @property
    def actor_id(self) -> str:
        return split_group_id(self.endpoint.id)[0] if self.group else self.endpoint.id

    @property
    def ranks(self) -> tuple[RankProcess, ...]:
        return (RankProcess(self.node, self.pid, self.node_id), *self.followers)


@dataclass(frozen=True)
class ActorStatus:
    role: RoleName
    state: ActorState
    report: EngineStats
    busy_seconds: float = 0
    cache_resets: int = 0
    has_prefixes: bool = False  # it is drained, and has yet to offer its cache to a peer


# From an ingress to a worker.


@dataclass(frozen=True)
class Submit:
    request: Request
    source: Endpoint | None = None  # who runs the prompt, unless little of it is uncached
    continues: str | None = None  # in a migration, the id under which it runs at the source
    suspect: bool = False  # it may be what crashes actors, so it starts in quarantine
    cached_on: PrefixSource | None = None  # has more of the prompt than the decode actor
    weight_version: int = 0  # that its reply names


@dataclass(frozen=True)
class Abort:
    request_id: str


@dataclass(frozen=True)
class SetQuarantine:
    """A suspect request may begin to run alone, or has run alone for long enough."""

    request_id: str
    begins: bool


@dataclass(frozen=True)
class ResetCache:
    pass


@dataclass(frozen=True)
class Drain:
    """Take no new work, and migrate the running requests. The controller sends this too."""


IngressMessage = Submit | Abort | SetQuarantine | ResetCache | Drain


# From the controller to a worker.


@dataclass(frozen=True)
class SetHeadroom:
    """Keep so many tokens of KV free for each running request to grow into."""

    tokens: int


@dataclass(frozen=True)
class MigrateRequests:
    """Move requests of so many blocks to the target. By default all, to wherever there is room."""

    blocks: int | None = None
    target: str | None = None


@dataclass(frozen=True)
class MigratePrefixes:
    """For a drained actor: offer the latest used cached blocks to the target."""

    target: str


@dataclass(frozen=True)
class SwitchRole:
    role: RoleName


ControllerMessage = SetHeadroom | MigrateRequests | MigratePrefixes | SwitchRole | Drain


# From a worker's event loop to its engine thread.


@dataclass(frozen=True)
class PeerLost:
    """An actor or an ingress is gone."""

    peer: str


# From a worker to an ingress.


@dataclass(frozen=True)
class MigrationRequest:
    """Asks the ingress to submit a request to another decode actor."""

    request_id: str
    target: str | None
    is_running: bool  # if not, there are no blocks to copy


@dataclass(frozen=True)
class StepMessage:
    """One step's output for all the requests of one ingress."""

    tokens: tuple[Tokens, ...] = ()
    dropped: tuple[str, ...] = ()  # requests that the sender no longer runs
    migrations: tuple[MigrationRequest, ...] = ()
    quarantined: str | None = None  # a suspect request that is ready to run alone
    events: tuple[RequestEvent, ...] = ()  # taken in before the tokens
    outdated: tuple[str, ...] = ()  # requests whose weights or adapter the sender no longer has


class IngressSender(Protocol):
    """One sender's messages arrive in order, unless the connection fails."""

    def to_ingress(self, ingress: str, message: StepMessage) -> None: ...
