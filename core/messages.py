"""What an actor, an ingress and the controller say. kvtransfer/messages.py has the transfers'."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from tandem.core.blocks import BlockCounts
from tandem.core.config import RoleName as RoleName
from tandem.core.fingerprint import Fingerprint
from tandem.core.request import Request
from tandem.core.tokens import Tokens

OTHER_ROLE: dict[RoleName, RoleName] = {"prefill": "decode", "decode": "prefill"}
# Only a serving actor is given new work. A switching one takes the other role once it is empty.
State = Literal["serving", "switching", "draining", "drained"]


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
class Trial:
    """A suspect may begin to run alone, or has run alone for long enough."""

    request_id: str
    begins: bool


@dataclass(frozen=True)
class SetHeadroom:
    tokens: int


@dataclass(frozen=True)
class Shed:
    """Move requests of so many blocks to the target. By default all, to wherever there is room."""

    blocks: int | None = None
    target: str | None = None


@dataclass(frozen=True)
class Switch:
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
class Move:
    request_id: str
    target: str | None
    is_running: bool  # if not, there is nothing to copy


@dataclass(frozen=True)
class StepMessage:
    """One step's tokens for all the requests of one ingress."""

    tokens: tuple[Tokens, ...] = ()
    dropped: tuple[str, ...] = ()  # requests that the sender no longer answers for
    moves: tuple[Move, ...] = ()
    trial: str | None = None  # a suspect that is ready to run alone


@dataclass
class Counters:
    """An actor's totals since it started."""

    prefill_tokens: int = 0
    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0
    encoder_cache_queries: int = 0  # in pictures
    encoder_cache_hits: int = 0
    preemptions: int = 0
    handoffs: int = 0
    handoff_failures: int = 0
    migrations: int = 0  # received
    finished: int = 0


@dataclass(frozen=True)
class DraftCounts:
    """An actor's speculation since it started."""

    drafts: int = 0  # one for each step of each request that had any
    draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()
    steps: int = 0  # one for each decoding step of each request, with drafts or without

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_position)

    @property
    def tokens_per_step(self) -> float:
        return 1 + self.accepted_tokens / max(self.steps, 1)

    def after_step(self, drafts: Sequence[int], rows_by_tokens: Sequence[int]) -> "DraftCounts":
        """Each row had so many drafts, and rows_by_tokens[i] rows made i + 1 tokens."""
        return DraftCounts(
            drafts=self.drafts + len(drafts) - drafts.count(0),
            draft_tokens=self.draft_tokens + sum(drafts),
            accepted_by_position=tuple(
                count + sum(rows_by_tokens[position + 1 :])
                for position, count in enumerate(self.accepted_by_position)
            ),
            steps=self.steps + sum(rows_by_tokens),
        )


@dataclass(frozen=True)
class ActorReport:
    running: int  # requests that hold blocks
    waiting: int
    blocks: BlockCounts
    counters: Counters
    transfer_bytes: dict[str, int]  # received, by transport
    drafts: DraftCounts = DraftCounts()
    queued_tokens: int = 0  # of prompts that no step has been given yet
    longest_output: int = 0  # so far, of a running request
    headroom: int | None = None
    transfer_seconds: dict[str, float] = field(default_factory=dict)
    lent_blocks: int = 0  # of the free ones, those on the device's free list
    kept_blocks: float = 0  # from new prompts by the watermark, at most


@dataclass(frozen=True)
class Status:
    role: RoleName
    state: State
    report: ActorReport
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


class Post(Protocol):
    """How a role sends. One sender's messages arrive in order, unless the two are cut off."""

    def to_ingress(self, ingress: str, message: StepMessage) -> None: ...

    def to_actor(self, actor: str, message: object) -> None:
        """Any thread may call this. `actor` may be the sender itself."""
