"""Messages between the two sides of a KV transfer. The sender is a prefill actor, or in a
migration another decode actor.

    receiver                      sender
      Fetch         ------>
                    <------       Offer, for each chunk; the last has the hand-off record
      (pulls the blocks)
      Confirm       ------>       (ends the lease)
                    <------       Confirmed

Either side can give up: the receiver with Cancel, the sender with Refused. A repeat does no harm.
"""

from dataclasses import dataclass
from typing import Protocol

from tandem.core.messages import (
    Abort,
    IngressSender,
    MigrateRequests,
    PeerLost,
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
TransferMessage = ToSender | ToReceiver

# All that a role handles. The worker keeps the other messages, which concern the whole actor.
RoleMessage = Submit | Abort | SetQuarantine | MigrateRequests | PeerLost | TransferMessage


class Outbox(IngressSender, Protocol):
    """How a role sends messages."""

    def to_actor(self, actor: str, message: TransferMessage) -> None:
        """Any thread may call this. `actor` may be the sender itself."""
