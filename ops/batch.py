"""The device's buffers for a batch. csrc/batch.h is the kernels' view of the same."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tandem.core.sampling_params import MAX_BIASES, MAX_END_TOKENS, MAX_PHRASE_TOKENS
from tandem.ops.tensor import Tensor

SNAPSHOTS = 2  # the most copies of its recurrent state that a row leaves for the prefix cache
SNAPSHOT_INTERVAL = 64  # tokens; a snapshot is taken after a multiple of this

_TOKEN_SEQUENCES = np.dtype([("size", "i4"), ("data", "i4", MAX_PHRASE_TOKENS)])
# A request's sampling and stopping parameters. Mirrors Settings in csrc/batch.h.
SETTINGS = np.dtype(
    [
        ("seed", "u8"),
        ("prompt_length", "i4"),
        ("max_length", "i4"),
        ("min_tokens", "i4"),
        ("position_offset", "i4"),
        ("top_k", "i4"),
        ("temperature", "f4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("top_n_sigma", "f4"),
        ("repetition_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("presence_penalty", "f4"),
        ("penalized", "i4"),
        ("guided", "i4"),
        ("adapter_slot", "i4"),
        ("reasoning", "i4", 4),
        ("num_end_tokens", "i4"),
        ("num_biases", "i4"),
        ("end_tokens", "i4", MAX_END_TOKENS),
        ("bias_tokens", "i4", MAX_BIASES),
        ("bias_values", "f4", MAX_BIASES),
        ("stop_sequences", _TOKEN_SEQUENCES),
        ("bad_words", _TOKEN_SEQUENCES),
    ],
    align=True,
)


@dataclass(frozen=True)
class InputBatch:
    """One row per request. The host writes a row when it starts, and then the device owns it."""

    settings: Tensor  # [rows, SETTINGS.itemsize] uint8
    tokens: Tensor  # [rows, max_length] int32: the prompt, the output, then the drafts
    length: Tensor  # [rows] int32, tokens in the prompt and the output
    computed: Tensor  # [rows] int32, tokens whose keys and values are in the cache
    num_drafts: Tensor  # [rows] int32, at most k
    status: Tensor  # [rows] int32, a RowStatus
    # The tables lie side by side. A windowed one is valid only from the row's window on.
    block_table: Tensor  # [rows, max_blocks * sum(table_parts)] int32
    num_blocks: Tensor  # [rows] int32: the tables cover this many times block_size tokens
    table_parts: Tensor  # [tables] int32, the blocks that each has for block_size tokens
    state_blocks: Tensor  # [rows, 1 + SNAPSHOTS, blocks] int32: the running state, then snapshots
    snapshot_positions: Tensor  # [rows, SNAPSHOTS] int32: after how many tokens; 0 for none
    free_blocks: Tensor  # [capacity] int32, a ring
    free_head: Tensor  # [1] int32, where the device takes from it
    free_tail: Tensor  # [1] int32, where the host adds to it


@dataclass(frozen=True)
class StepBuffers:
    """Overwritten by every step. Entry e has the k + 1 slots from e * (k + 1)."""

    entries: Tensor  # [rows, 2] int32: the row or -1, and the most tokens that it may run
    offsets: Tensor  # [rows + 1] int32, where each entry's packed tokens start
    token_ids: Tensor  # [tokens] int32
    token_rows: Tensor  # [tokens] int32, -1 past the last packed token
    positions: Tensor  # [tokens] int32, in the row
    coordinates: Tensor  # [tokens, 3] int32: time, height and width, for 3D RoPE
    slot_tokens: Tensor  # [slots] int32: the packed token whose logits a slot samples, or -1
    sampled: Tensor  # [slots] int32
    logprobs: Tensor  # [slots] float32
    reports: Tensor  # [rows, 4] int32: accepted tokens, RowStatus, blocks taken, drafts verified


@dataclass(frozen=True)
class BoundBatch:
    """A batch whose buffers `Kernels.bind` has checked, so that ops take them as one argument."""

    batch: InputBatch
    buffers: StepBuffers
    block_size: int
    width: int  # k + 1; the buffers may have room for more
    addresses: bytes  # of all the buffers above, in the form that kernels take


@dataclass(frozen=True)
class MultimodalMerge:
    """The buffers that merge pictures' embeddings into a step's token embeddings."""

    cache: Tensor  # [rows, features * hidden]: a token's embedding, then any deep-stack features
    marks: Tensor  # [tokens, 4] int32, as in EncoderInputs
    firsts: Tensor  # [entries] int32: where each entry's marks start, or -1
    text_rows: Tensor  # [tokens] int32: token_rows, but -1 for pictures and their markers
    vision_rows: Tensor  # [tokens] int32: token_rows for those alone, else -1
    # [tokens] int32, if a picture's tokens attend to each other in both directions: the position of
    # the last key that a token sees. That is its own, or that of its picture's last token, which is
    # in the same chunk.
    last_keys: Tensor | None = None


@dataclass(frozen=True)
class SharedShape:
    """The largest sizes that any attention group has in a step. All exchange that many tokens with
    the experts, so that their collectives match."""

    decodes: int
    tokens: int
    has_pictures: bool = False
    # NCCL requires that all ranks launch a collective alike: from the same graph, or from none.
    has_prompts: bool = False
    has_grammars: bool = False


class PromptChunk(NamedTuple):
    tokens: int
    context: int  # the positions up to its last token


@dataclass(frozen=True)
class StepShape:
    """The sizes that a step is launched with. Upper bounds: the device may run fewer tokens."""

    entries: int
    decodes: int
    sampled: int
    tokens: int
    multimodal_merge: MultimodalMerge | None = None  # if the step has pictures
    shared: SharedShape | None = None  # None if no group has more than this one
    has_adapters: bool = False  # whether any row may have one
    chunks: tuple[PromptChunk, ...] = ()  # of the entries after the decoding ones, if known

    @classmethod
    def for_drafts(cls, decodes: int, shared: SharedShape | None) -> "StepShape":
        return cls(decodes, decodes, decodes, decodes, shared=shared)
