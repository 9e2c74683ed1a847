"""An actor's attention group as one ingress sees it: its last report, and what we sent since."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tandem.core.messages import ActorInfo, ActorStatus, RoleName

PrefixHashes = Sequence[tuple[int, int]]  # each with its length; see core/block_hashes.py

_LATE_SECONDS = 2  # an actor reports every second at least


@dataclass(eq=False)
class ActorLoad:
    info: ActorInfo
    status: ActorStatus
    queued_tokens: int = 0  # of our prompts there that have no first token yet
    uncached_tokens: int = 0  # of those prompts, the tokens that this actor is to compute
    prefill_in_flight: int = 0  # on a decode actor: their routes' `work`
    prefix_hashes: set[int] = field(default_factory=set)
    silent_seconds: int = 0
    attempts: int = 0  # ours, of which it is the decode actor
    routed_adapters: Counter[str] = field(default_factory=Counter)  # of our prompts there
    # The other attention groups of its actor, as far as they have answered.
    siblings: list["ActorLoad"] = field(default_factory=list, repr=False)

    @property
    def id(self) -> str:
        return self.info.endpoint.id

    @property
    def is_late(self) -> bool:
        return self.silent_seconds >= _LATE_SECONDS

    def serves(self, role: RoleName) -> bool:
        """A group cannot outlive the others of its actor, so it counts only beside them all."""
        is_whole = 1 + len(self.siblings) == self.info.layout.data
        return is_whole and (self.status.role, self.status.state) == (role, "serving")

    def cached_tokens(self, prefix_hashes: PrefixHashes) -> int:
        return next((n for digest, n in reversed(prefix_hashes) if digest in self.prefix_hashes), 0)

    def holds(self, adapter: str) -> bool:
        """On its device, or it soon will."""
        return adapter in self.status.report.adapters.resident or adapter in self.routed_adapters

    def shares_kv_with(self, other: "ActorLoad") -> bool:
        """Not so on another kind of GPU or processor, for one."""
        return self.info.endpoint.fingerprint == other.info.endpoint.fingerprint

    @property
    def backlog(self) -> int:
        """A report counts every ingress's requests, but trails a burst of our own."""
        return max(self.queued_tokens, self.status.report.queued_tokens)

    @property
    def prompt_backlog(self) -> int:
        """Like `backlog`, for the tokens that it has to compute."""
        return max(self.uncached_tokens, self.status.report.queued_tokens)

    @property
    def actor_backlog(self) -> int:
        return self.backlog + sum(sibling.backlog for sibling in self.siblings)

    @property
    def requests(self) -> int:
        """An actor steps at the pace of its fullest group, so there a burst of short prompts must
        count before a report shows it."""
        reported = self.status.report.running + self.status.report.waiting
        return max(reported, self.attempts) if self.siblings else reported

    @property
    def usage(self) -> float:
        blocks = self.status.report.blocks
        return blocks.used / blocks.total

    @property
    def room(self) -> float:
        """Free KV, in tokens. An actor that is short of rows has less use for its blocks."""
        endpoint, report = self.info.endpoint, self.status.report
        by_rows = self.requests / self.info.max_rows * endpoint.pool_tokens
        used = max(report.blocks.used * endpoint.fingerprint.block_size, by_rows)
        return endpoint.pool_tokens - used - self.backlog
