"""What an engine counts and reports. cluster/metrics/definitions.py makes metrics of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from tandem.core.block_counts import BlockCounts
from tandem.core.config import RoleName as RoleName
from tandem.core.step_budget import StepBudget
from tandem.core.step_costs import StepWork

TierName = Literal["device", "host", "peer"]
TIERS: tuple[TierName, ...] = get_args(TierName)


@dataclass
class Counters:
    """An actor's totals since it started."""

    prefill_tokens: int = 0
    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0  # in any tier
    device_hits: int = 0
    host_hits: int = 0
    peer_hits: int = 0
    prefix_pulls: int = 0
    prefix_pull_failures: int = 0
    encoder_cache_queries: int = 0  # in pictures
    encoder_cache_hits: int = 0
    preemptions: int = 0
    handoffs: int = 0
    handoff_failures: int = 0
    migrations: int = 0  # received
    finished: int = 0
    adapter_loads: int = 0  # from the host into a slot

    def add_hits(self, tier: TierName, tokens: int) -> None:
        self.prefix_cache_hits += tokens
        setattr(self, f"{tier}_hits", self.hits_in(tier) + tokens)

    def hits_in(self, tier: TierName) -> int:
        return getattr(self, f"{tier}_hits")


class HostTierStats(NamedTuple):
    """Its slots now, and its copies since the actor started. Bytes are those of all ranks."""

    blocks: BlockCounts = BlockCounts(0, 0, 0, 0)  # a used one is being copied
    saved_bytes: int = 0
    save_seconds: float = 0
    restored_bytes: int = 0
    restore_seconds: float = 0


class AdapterStats(NamedTuple):
    """By their digests."""

    resident: frozenset[str] = frozenset()  # in the device's slots
    running: frozenset[str] = frozenset()
    awaited: frozenset[str] = frozenset()  # by requests that wait for a slot


@dataclass
class StepTotals:
    """The work of an actor's steps since it started, which tells the controller the traffic's mix,
    and their time."""

    # A prompt counts whole when it starts. One that would stall any stream counts only as long.
    prompts: int = 0
    prompt_tokens: float = 0
    prompt_pairs: float = 0
    long_prompts: int = 0
    long_tokens: float = 0
    long_pairs: float = 0
    decode_rows: float = 0
    decode_keys: float = 0
    seconds: float = 0
    error_seconds: float = 0  # by which the cost model missed them, either way

    def add_prompt(self, budget: StepBudget | None, cached: int, length: int) -> None:
        work = StepWork().with_chunk(cached, length - cached)
        if budget and budget.stalls_streams(length, StepWork(tokens=1)):
            self.long_prompts += 1
            self.long_tokens += work.tokens
            self.long_pairs += work.pairs
        else:
            self.prompts += 1
            self.prompt_tokens += work.tokens
            self.prompt_pairs += work.pairs

    def add_rows(self, rows: int, keys: int, steps: int = 1) -> None:
        self.decode_rows += steps * rows
        self.decode_keys += steps * keys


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
class EngineStats:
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
    steps: StepTotals = field(default_factory=StepTotals)
    step_budget: StepBudget | None = None  # with the cost model as it stands
    decoding: StepWork = field(default_factory=StepWork)  # the latest step's rows; none if idle
    host_tier: HostTierStats = field(default_factory=HostTierStats)
    adapters: AdapterStats = field(default_factory=AdapterStats)
