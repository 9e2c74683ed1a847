"""What an ingress and an actor say to each other. kvtransfer/messages.py has the hand-off's."""

from dataclasses import dataclass
from typing import Literal, Protocol

from tandem.core.blocks import BlockCounts
from tandem.core.fingerprint import Fingerprint
from tandem.core.request import FinishReason, Request

RoleName = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Endpoint:
    """How to get blocks from an actor."""

    id: str
    fingerprint: Fingerprint
    num_blocks: int
    addresses: dict[str, bytes]  # by transport

    @property
    def pool_tokens(self) -> int:
        return self.num_blocks * self.fingerprint.block_size


@dataclass(frozen=True)
class Submit:
    request: Request
    prefill: Endpoint | None = None  # who runs the prompt, unless little of it is uncached


@dataclass(frozen=True)
class Abort:
    request_id: str


@dataclass(frozen=True)
class PeerLost:
    """An actor or an ingress is gone."""

    peer: str


@dataclass(frozen=True, slots=True)
class Tokens:
    request_id: str
    index: int  # of the first of these in the output
    ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class StepMessage:
    """One step's tokens for all the requests of one ingress."""

    tokens: tuple[Tokens, ...] = ()
    dropped: tuple[str, ...] = ()  # requests given up because the ingress seemed to be gone


@dataclass
class Counters:
    """An actor's totals since it started."""

    prefill_tokens: int = 0
    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0
    preemptions: int = 0
    handoffs: int = 0
    handoff_failures: int = 0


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


@dataclass(frozen=True)
class ActorReport:
    running: int
    waiting: int
    blocks: BlockCounts
    counters: Counters
    transfer_bytes: dict[str, int]  # received, by transport
    drafts: DraftCounts = DraftCounts()


class Post(Protocol):
    """How a role sends. Any thread may call it, and one sender's messages arrive in order."""

    def to_ingress(self, ingress: str, message: StepMessage) -> None: ...

    def to_actor(self, actor: str, message: object) -> None:
        """`actor` may be the sender itself."""


class Role(Protocol):
    """What a worker runs, on one thread."""

    def handle(self, message: object) -> None: ...

    def step(self) -> bool:
        """Does some work. False means that there is none until a message or the clock brings it."""

    def report(self) -> ActorReport: ...
