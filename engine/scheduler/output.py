"""What passes between the scheduler and the model runner in one step."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from tandem.core.output_tokens import PackedTop, TokenScore
from tandem.core.pictures import Picture
from tandem.core.request import Request
from tandem.engine.scheduler.adapter_slots import AdapterLoad
from tandem.engine.sequence import Sequence
from tandem.ops.batch import PromptChunk, SharedShape


class RowStatus(IntEnum):
    EMPTY = 0
    RUNNING = 1
    PAUSED = 2  # it needs a block, and the device's free list had none
    STOPPED = 3
    AT_LENGTH = 4
    NON_FINITE = 5  # its logits had overflowed, and its last token is a placeholder


@dataclass(frozen=True)
class StateStart:
    """The blocks of a row's recurrent state."""

    running: tuple[int, ...]
    source: tuple[int, ...] = ()  # a snapshot to copy into those first
    snapshots: tuple[tuple[int, tuple[int, ...]], ...] = ()  # to take, each after so many tokens


@dataclass(frozen=True)
class RowStart:
    """What the host writes into a row when a sequence starts to run in it."""

    row: int
    request: Request
    tokens: tuple[int, ...]  # the request's, and any that it generated before a preemption
    computed: int  # how many of them are in the blocks already
    blocks: tuple[int, ...]  # as in `Sequence.blocks`
    state: StateStart | None = None
    adapter_slot: int = -1

    @classmethod
    def of(cls, sequence: Sequence, block_size: int, adapter_slot: int = -1) -> "RowStart":
        assert sequence.row is not None
        own, request = sequence.state, sequence.request.without_pixels()
        # One that came with a hand-off waits only to be published.
        snapshots = tuple(
            (depth * block_size, tuple(blocks))
            for depth, blocks in own.snapshots.items()
            if depth * block_size > sequence.computed
        )
        state = (
            StateStart(tuple(own.running), tuple(own.source), snapshots) if own.running else None
        )
        tokens, blocks = tuple(sequence.tokens), tuple(sequence.blocks)
        return cls(sequence.row, request, tokens, sequence.computed, blocks, state, adapter_slot)


# The sources of tokens that keep their own embeddings. csrc/multimodal_merge.h has the same.
TEXT = -1
MARKER = -2  # the token just before or after a picture


@dataclass(frozen=True, eq=False)
class EncoderInputs:
    """What a step needs if one of its chunks contains a picture, or comes before one."""

    new: tuple[Picture, ...]  # not in the encoder cache yet, so the vision tower must run on them
    targets: NDArray[np.int32]  # the encoder cache's row for each of their tokens
    marks: NDArray[np.int32]  # [tokens, 4]: source, a row of that cache; then time, row, column
    firsts: dict[int, int]  # by entry, where its tokens' marks start


@dataclass(frozen=True)
class SchedulerOutput:
    """All the host's input to a step. It has an entry for each row that runs."""

    starts: tuple[RowStart, ...]
    clear_free_list: bool  # the host has taken back the blocks on the device's free list
    refill: tuple[int, ...]  # blocks to append to that list
    entries: tuple[tuple[int, int], ...]  # (row, the most tokens it may run)
    decodes: int  # the first so many entries decode, and the rest are prompt chunks
    sampled: int  # the first so many reach their last known token; at most one chunk does not
    width: int = 1  # k + 1, for k drafts a decoding row
    guided: tuple[int, ...] = ()  # the sampled entries that have a grammar
    top_logprobs: tuple[tuple[int, int], ...] = ()  # (sampled entry, how many it wants)
    prompt_logprobs: tuple[tuple[int, int, int], ...] = ()  # (entry, tokens, top logprobs of each)
    encoder_inputs: EncoderInputs | None = None
    shared: SharedShape | None = None  # if there are other attention groups
    has_adapters: bool = False
    adapter_loads: tuple[AdapterLoad, ...] = ()
    chunks: tuple[PromptChunk, ...] = ()  # of the entries after the decoding ones


@dataclass(frozen=True)
class ModelRunnerOutput:
    """A step's result, by entry."""

    reports: list[list[int]]  # [accepted tokens, RowStatus, blocks taken, drafts verified]
    tokens: list[list[int]]  # k + 1 each, of which the accepted ones count
    logprobs: list[list[float]]
    top_logprobs: dict[int, list[PackedTop]] = field(default_factory=dict)  # k + 1 each
    prompt_logprobs: dict[int, list[TokenScore]] = field(default_factory=dict)
