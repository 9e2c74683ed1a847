"""Messages between the two sides of a KV transfer. The sender is a prefill actor, or in a
migration another decode actor.

    receiver                      sender
      Fetch         ------>
                    <------       Offer, for each chunk; the last has the hand-off record
      (pulls the blocks)
      Confirm       ------>       (ends the lease)
                    <------       Confirmed

Either side can give up: the receiver with Cancel, the sender with Refused. A repeat does no harm.

A pull of cached blocks begins with FetchPrefix instead, and has one Offer with no record. If the
model has windows or a recurrent state, FindPrefix first asks where a cached prefix ends.
"""

from dataclasses import dataclass
from typing import Protocol

from tandem.core.block_hashes import BlockKey
from tandem.core.messages import (
    Abort,
    Endpoint,
    IngressSender,
    MigrateRequests,
    PeerLost,
    PrefixSource,
    SetQuarantine,
    Submit,
)
from tandem.core.request import Request
from tandem.kvtransfer.tickets import Ticket


@dataclass(frozen=True)
class Fetch:
    request: Request
    receiver: str
    has_blocks: int  # the receiver has the first so many already
    transport: str
    continues: str | None = None  # in a migration, the id under which it runs at the sender
    cached_on: PrefixSource | None = None  # the receiver, whose blocks a prefill actor may lack
    wanted: tuple[int, ...] = ()  # from the receiver's `KVCacheManager.expect`


@dataclass(frozen=True)
class Confirm:
    request_id: str
    lease: int
    receiver: str


@dataclass(frozen=True)
class Cancel:
    request_id: str


@dataclass(frozen=True)
class StillWaiting:
    """Sent now and then, so that a receiver does not wait for a sender that has forgotten it."""

    request_ids: tuple[str, ...]
    receiver: str


ToSender = Fetch | Confirm | Cancel | StillWaiting


@dataclass(frozen=True)
class Offer:
    request_id: str
    lease: int
    blocks: range  # indices into the request's block table
    computed: int  # the tokens that the blocks up to here hold
    ticket: Ticket | None  # None if there are no blocks
    record: bytes | None  # a packed HandoffRecord
    prefill_seconds: float | None = None  # since a prefill actor scheduled the prompt
    has_more: bool = False  # after a FetchPrefix: the next block is cached too, so ask again
    export_seconds: float = 0  # likewise: what it took to make the ticket
    spans: tuple[range, ...] = ()  # after a Fetch: which blocks of each cache group the ticket has


@dataclass(frozen=True)
class Confirmed:
    request_id: str
    lease: int
    held: bool  # if not, the blocks may have been reused while they were read


@dataclass(frozen=True)
class Refused:
    request_id: str
    reason: str


@dataclass(frozen=True)
class PullDone:
    """From the receiver's thread that pulls to its engine thread."""

    pull_id: int
    error: str | None
    seconds: float


ToReceiver = Offer | Confirmed | Refused | PullDone


@dataclass(frozen=True)
class FetchPrefix:
    """Asks for the first so many of these blocks that the sender has cached, in either tier."""

    request_id: str  # the pull's own
    receiver: str
    hashes: tuple[bytes, ...]
    transport: str


@dataclass(frozen=True)
class FindPrefix:
    """Asks how far the sender's cache can take a request."""

    request_id: str  # the question's own
    receiver: str
    depth: int  # that the request has already
    hashes: tuple[bytes, ...]  # of its prefix from there on


@dataclass(frozen=True)
class PrefixFound:
    request_id: str
    depth: int


@dataclass(frozen=True)
class PrefixCopied:
    """Like `PullDone`."""

    request_id: str
    error: str | None
    seconds: float


@dataclass(frozen=True)
class OfferPrefixes:
    """From a drained actor. The receiver fetches what it wants, and then sends Cancel."""

    request_id: str
    sender: Endpoint
    keys: tuple[BlockKey, ...]  # the latest used first


PrefixMessage = FindPrefix | PrefixFound | FetchPrefix | OfferPrefixes
TransferMessage = ToSender | ToReceiver | PrefixMessage | PrefixCopied

# All that a role handles. The worker keeps the other messages, which concern the whole actor.
RoleMessage = Submit | Abort | SetQuarantine | MigrateRequests | PeerLost | ToSender | ToReceiver


class Outbox(IngressSender, Protocol):
    """How a role sends messages."""

    def to_actor(self, actor: str, message: TransferMessage) -> None:
        """Any thread may call this. `actor` may be the sender itself."""
