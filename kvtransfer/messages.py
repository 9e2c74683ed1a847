"""What the two sides of a transfer say. The sender is a prefill actor, or in a migration another
decode actor.

    reader                        sender
      Fetch         ------>
                    <------       Offer, for each chunk; the last has the record
      (pulls the blocks)
      Confirm       ------>       (ends the lease)
                    <------       Confirmed

Either side can give up: the reader with Cancel, the sender with Refused. A repeat does no harm.
"""

from dataclasses import dataclass

from tandem.core.request import Request


@dataclass(frozen=True)
class Fetch:
    request: Request
    reader: str
    has_blocks: int  # the first so many need not be sent
    transport: str
    continues: str | None = None  # in a migration, the id under which it runs at the sender


@dataclass(frozen=True)
class StillWaiting:
    """Sent now and then, so that a reader does not wait for a sender that has forgotten it."""

    request_ids: tuple[str, ...]
    reader: str


@dataclass(frozen=True)
class Cancel:
    request_id: str


@dataclass(frozen=True)
class Refused:
    request_id: str
    reason: str


@dataclass(frozen=True)
class Offer:
    request_id: str
    lease: int
    blocks: range  # places in the request's block table
    computed: int  # the tokens that the blocks up to here hold
    ticket: object  # what the transport needs to pull them
    record: bytes | None


@dataclass(frozen=True)
class Confirm:
    request_id: str
    lease: int
    reader: str


@dataclass(frozen=True)
class Confirmed:
    request_id: str
    lease: int
    held: bool  # if not, the blocks may have been reused while they were read
