"""The host's record of a request inside one engine."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain

from tandem.core.block_hashes import hash_of_block, root_hash
from tandem.core.kv_tier import KVTier
from tandem.core.output_tokens import PackedTop, PromptReport, Tokens, TokenScore
from tandem.core.request import FinishReason, Request

NO_BLOCK = -1


class SequenceStatus(Enum):
    WAITING = auto()
    LOADING = auto()  # it has a row and blocks, and its prefix comes from another tier
    RESERVED = auto()  # it has a row and blocks, and waits for a transfer or its turn in quarantine
    RUNNING = auto()
    DONE = auto()


@dataclass(slots=True)
class StateBlocks:
    """A sequence's recurrent state, if its model has one."""

    running: list[int] = field(default_factory=list)
    source: list[int] = field(default_factory=list)  # the cached snapshot that it starts from
    snapshots: dict[int, list[int]] = field(default_factory=dict)  # still to be taken, by depth


@dataclass(eq=False, slots=True)
class Sequence:
    """The scheduler owns it. It lags behind the device's row by the steps in flight."""

    request: Request
    tokens: list[int]
    prefill_only: bool = False  # it runs up to its first new token and no further
    peer: KVTier | None = None  # may have more of its prefix; asked at its first admission
    status: SequenceStatus = SequenceStatus.WAITING
    row: int | None = None
    # For each `block_size` tokens in turn, the blocks of every table; NO_BLOCK outside a window.
    blocks: list[int] = field(default_factory=list)
    reused: set[int] = field(default_factory=set)  # places in `blocks` whose block comes again
    state: StateBlocks = field(default_factory=StateBlocks)
    hashes: list[bytes] = field(default_factory=list)  # of the full blocks of tokens, so far
    computed: int = 0  # tokens whose keys and values are in the blocks
    published: int = 0  # up to this depth, its blocks have been offered to the prefix cache
    confirmed: bool = True  # if not, its blocks came from a peer and may be wrong
    logprobs: list[float] = field(default_factory=list)  # of the tokens after the request's
    tops: list[PackedTop] = field(default_factory=list)  # their top logprobs, if it asks
    cached_tokens: int = 0  # prefix cache hits, in any tier, when it was first admitted
    prompt_scores: list[TokenScore] = field(default_factory=list)  # prompt logprobs so far
    adopted_report: PromptReport | None = None  # of the actor that ran its prompt, if another did
    grammar_failed: bool = False
    unscheduled: int = 0  # prompt tokens that no step has been given yet
    paused: bool = False  # its row needs a block, and the device's free list had none
    resumed: bool = False  # it has been admitted before, here or elsewhere
    pins: int = 0  # steps and transfers that may still touch the blocks

    @property
    def priority(self) -> int:
        return self.request.priority

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether the prompt's logprobs are still owed. They go out with the first token."""
        request = self.request
        is_new = len(self.tokens) == request.prompt_length
        return is_new and request.params.prompt_logprobs is not None

    @property
    def held_blocks(self) -> list[int]:
        """A block is here as often as the sequence holds it."""
        state = self.state
        held = [block for block in self.blocks if block != NO_BLOCK]
        return [*held, *state.source, *chain(*state.snapshots.values()), *state.running]

    def block_hash(self, index: int, size: int) -> bytes:
        hashes = self.hashes
        while len(hashes) <= index:
            request = self.request
            parent = hashes[-1] if hashes else root_hash(request.params.cache_salt, request.adapter)
            hashes.append(hash_of_block(parent, self.tokens, request.pictures, len(hashes), size))
        return hashes[index]

    def block_hashes(self, indices: range, size: int) -> Iterator[bytes]:
        """Those that are not known yet are computed only as they are asked for."""
        known = self.hashes[indices.start : indices.stop]
        return chain(known, (self.block_hash(index, size) for index in indices[len(known) :]))

    def latest(self, count: int, finish_reason: FinishReason | None) -> Tokens:
        """Its last `count` tokens as a message. All must have come after the request's."""
        start, first = len(self.tokens) - count, len(self.logprobs) - count
        index = start - self.request.prompt_length
        prompt = None if index else self._prompt_report()
        ids, logprobs, tops = self.tokens[start:], self.logprobs[first:], self.tops[first:]
        return Tokens(self.request.id, index, ids, logprobs, finish_reason, tops, prompt)

    def _prompt_report(self) -> PromptReport:
        return self.adopted_report or PromptReport(self.cached_tokens, tuple(self.prompt_scores))

    def adopt(self, tokens: Tokens) -> None:
        """Appends tokens that another actor generated."""
        self.tokens += tokens.ids
        self.logprobs += tokens.logprobs
        self.tops += tokens.tops
        if tokens.prompt:
            self.cached_tokens = tokens.prompt.cached_tokens
            self.adopted_report = tokens.prompt
