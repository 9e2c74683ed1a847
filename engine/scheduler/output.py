"""What passes between the scheduler and the device in one step."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from tandem.core.output_tokens import TokenScore
from tandem.core.pictures import Picture
from tandem.core.request import Request


class RowStatus(IntEnum):
    EMPTY = 0
    RUNNING = 1
    PAUSED = 2  # it needs a block, and the device's free list had none
    STOPPED = 3
    AT_LENGTH = 4


@dataclass(frozen=True)
class RowStart:
    row: int
    request: Request
    tokens: tuple[int, ...]  # the request's, and what it made before a preemption
    computed: int  # how many of them are in the blocks already
    blocks: tuple[int, ...]


# Mirror csrc/multimodal_merge.h. The sources of tokens that keep their own embeddings.
TEXT = -1
MARKER = -2  # it stands beside a picture


@dataclass(frozen=True, eq=False)
class EncoderInputs:
    """What a step needs if its chunks have pictures, or stand before one."""

    new: tuple[Picture, ...]  # for the tower
    targets: NDArray[np.int32]  # the encoder cache's row for each of their tokens
    marks: NDArray[np.int32]  # [tokens, 4]: source, a row of that cache; then time, row, column
    firsts: dict[int, int]  # by entry, where its tokens' marks start


@dataclass(frozen=True)
class SchedulerOutput:
    """All the host's input to a step. A row that no entry names is left alone."""

    starts: tuple[RowStart, ...]
    clear_free_list: bool  # the host has taken back what was on it
    refill: tuple[int, ...]  # blocks to append to it
    entries: tuple[tuple[int, int], ...]  # (row, the most tokens it may run)
    decodes: int  # the first entries decode, and the rest are prompt chunks
    sampled: int  # the first entries reach their last known token; at most one chunk does not
    width: int = 1  # k + 1, for k drafts a decoding row
    guided: tuple[int, ...] = ()  # the sampled entries that have a grammar
    ranked: tuple[tuple[int, int], ...] = ()  # (sampled entry, the top logprobs that it wants)
    scored: tuple[tuple[int, int, int], ...] = ()  # (entry, prompt logprobs, top logprobs of each)
    sights: EncoderInputs | None = None


@dataclass(frozen=True)
class ModelRunnerOutput:
    """The device's answer, entry by entry."""

    reports: list[list[int]]  # [accepted tokens, RowStatus, blocks taken, drafts verified]
    tokens: list[list[int]]  # k + 1 each, of which the accepted ones count
    logprobs: list[list[float]]
    ranked: dict[int, list[TokenScore]] = field(default_factory=dict)  # k + 1 each
    scored: dict[int, list[TokenScore]] = field(default_factory=dict)
