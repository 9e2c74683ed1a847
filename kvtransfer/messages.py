"""What the two sides of a hand-off say.

    decode                        prefill
      Prefill       ------>
                    <------       Offer, for each chunk; the last has the record
      (pulls the blocks)
      Confirm       ------>       (ends the lease)
                    <------       Confirmed

Either side can give up: the decode actor with Cancel, the prefill actor with Refused.
"""

from dataclasses import dataclass

from tandem.core.request import Request


@dataclass(frozen=True)
class Prefill:
    request: Request
    decode: str
    has_blocks: int  # the first so many need not be sent
    transport: str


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
    decode: str


@dataclass(frozen=True)
class Confirmed:
    request_id: str
    lease: int
    held: bool  # if not, the blocks may have been reused while they were read
