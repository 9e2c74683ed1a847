"""The host's record of a request inside one engine."""

from dataclasses import dataclass, field
from enum import Enum, auto

from tandem.core.request import Request


class Phase(Enum):
    WAITING = auto()
    RESERVED = auto()  # it has a row and blocks, and waits for a transfer or its trial
    RUNNING = auto()
    DONE = auto()


@dataclass(eq=False, slots=True)
class Sequence:
    """Owned by the scheduler. It trails the device by the steps in flight."""

    request: Request
    tokens: list[int]
    prefill_only: bool = False  # it runs up to its first new token and no further
    phase: Phase = Phase.WAITING
    row: int | None = None
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of the full blocks of tokens, so far
    computed: int = 0  # tokens whose keys and values are in the blocks
    published: int = 0  # blocks that have been offered to the cache
    confirmed: bool = True  # if not, its blocks came from a peer and may be wrong
    logprobs: list[float] = field(default_factory=list)  # of the tokens after the request's
    unplanned: int = 0  # prompt tokens that no step has been given yet
    paused: bool = False
    resumed: bool = False  # it has been admitted before, here or elsewhere
    pins: int = 0  # steps and transfers that may still touch the blocks
