"""What an actor, an ingress and the controller say. kvtransfer/messages.py has the transfers'."""

from dataclasses import dataclass
from typing import Literal, Protocol

from tandem.core.config import RoleName as RoleName
from tandem.core.fingerprint import Fingerprint
from tandem.core.output_tokens import Tokens
from tandem.core.request import Request
from tandem.core.stats import EngineStats

OTHER_ROLE: dict[RoleName, RoleName] = {"prefill": "decode", "decode": "prefill"}
# Only a serving actor is given new work. A switching one takes the other role once it is empty.
ActorState = Literal["serving", "switching", "draining", "drained"]


@dataclass(frozen=True)
class Endpoint:
    """How to get blocks from an actor."""

    id: str
    fingerprint: Fingerprint
    num_blocks: int
    addresses: dict[str, bytes]  # by transport
    followers: tuple[dict[str, bytes], ...] = ()  # the same for its other ranks

    def of_rank(self, rank: int) -> "Endpoint":
        addresses = (self.addresses, *self.followers)[rank]
        return Endpoint(f"{self.id}/{rank}", self.fingerprint, self.num_blocks, addresses)

    @property
    def pool_tokens(self) -> int:
        return self.num_blocks * self.fingerprint.block_size


@dataclass(frozen=True)
class Submit:
    request: Request
    source: Endpoint | None = None  # who runs the prompt, unless little of it is uncached
    continues: str | None = None  # a migration: the id under which it runs at the source
    suspect: bool = False  # of crashing actors, so it begins with a trial


@dataclass(frozen=True)
class Abort:
    request_id: str


@dataclass(frozen=True)
class SetQuarantine:
    """A suspect may begin to run alone, or has run alone for long enough."""

    request_id: str
    begins: bool


@dataclass(frozen=True)
class SetHeadroom:
    tokens: int


@dataclass(frozen=True)
class MigrateRequests:
    """Move requests of so many blocks to the target. By default all, to wherever there is room."""

    blocks: int | None = None
    target: str | None = None


@dataclass(frozen=True)
class SwitchRole:
    role: RoleName


@dataclass(frozen=True)
class Drain:
    pass


@dataclass(frozen=True)
class ResetCache:
    pass


@dataclass(frozen=True)
class PeerLost:
    """An actor or an ingress is gone."""

    peer: str


@dataclass(frozen=True)
class MigrationRequest:
    request_id: str
    target: str | None
    is_running: bool  # if not, there is nothing to copy


@dataclass(frozen=True)
class StepMessage:
    """One step's tokens for all the requests of one ingress."""

    tokens: tuple[Tokens, ...] = ()
    dropped: tuple[str, ...] = ()  # requests that the sender no longer answers for
    moves: tuple[MigrationRequest, ...] = ()
    quarantined: str | None = None  # a suspect that is ready to run alone


@dataclass(frozen=True)
class ActorStatus:
    role: RoleName
    state: ActorState
    report: EngineStats
    busy_seconds: float = 0
    cache_resets: int = 0


@dataclass(frozen=True)
class ActorInfo:
    """What stays the same for all of an actor's life."""

    node: str
    pid: int
    endpoint: Endpoint
    max_rows: int
    node_id: str = ""
    follower_pids: tuple[int, ...] = ()  # of its other ranks, on the same node
    backend: str = ""  # its device, card and tensor library


class IngressSender(Protocol):
    """How a role sends. One sender's messages arrive in order, unless the two are cut off."""

    def to_ingress(self, ingress: str, message: StepMessage) -> None: ...

    def to_actor(self, actor: str, message: object) -> None:
        """Any thread may call this. `actor` may be the sender itself."""
