"""The ops of csrc/, the same on both back ends. Callers own the outputs.

Buffers are sized for the largest step, and `tokens` says how many of their rows to use.
Weights are bfloat16 and the residual stream is float32. Other activations are float32 on the CPU
and bfloat16 on a GPU.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from tandem.ops.attention import AttentionKernels
from tandem.ops.batch import BoundBatch, InputBatch, MultimodalMerge, StepBuffers
from tandem.ops.call_recorder import Call, CallRecorder
from tandem.ops.collectives import CollectiveKernels
from tandem.ops.eagle3 import Eagle3Kernels
from tandem.ops.expert_parallel import ExpertParallelKernels
from tandem.ops.gated_delta import GatedDeltaKernels
from tandem.ops.lora import LoraKernels
from tandem.ops.matmul import MatmulKernels
from tandem.ops.moe import MoeKernels
from tandem.ops.per_layer_input import PerLayerInputKernels
from tandem.ops.quant_gemm import QuantGemmKernels
from tandem.ops.tensor import DType, Module, Tensor, from_dlpack
from tandem.ops.vision import VisionKernels

FloatType = Literal["BF16", "F16", "F32"]  # in the order of the C++ enum


@dataclass(frozen=True)
class DraftVocabulary:
    """The tokens that a proposer's logits are for, if not all of the model's."""

    ids: Tensor  # [size] int32, ascending
    indices: Tensor  # [the model's vocabulary] int32: where each is in `ids`, or -1


def _vocabulary_tensors(vocabulary: DraftVocabulary | None) -> tuple[Tensor | None, Tensor | None]:
    return (vocabulary.ids, vocabulary.indices) if vocabulary else (None, None)


class Kernels(
    AttentionKernels,
    GatedDeltaKernels,
    CollectiveKernels,
    Eagle3Kernels,
    ExpertParallelKernels,
    LoraKernels,
    MatmulKernels,
    MoeKernels,
    PerLayerInputKernels,
    QuantGemmKernels,
    VisionKernels,
):
    def __init__(self, module: Module, workspace: Tensor, deterministic: bool) -> None:
        self._c = CallRecorder(module)
        self._workspace = (workspace, deterministic)  # [bytes] uint8

    @property
    def is_deterministic(self) -> bool:
        return self._workspace[1]

    def record_calls(self, work: Callable[[], None]) -> list[Call]:
        """The functions that `work` would call, each with its arguments. None of them runs."""
        return self._c.record(work)

    @contextmanager
    def side_stream(self, workspace: Tensor, tokens: int) -> Iterator[None]:
        """Ops within start after all earlier ones, but a GPU may run them beside later ones, up to
        `join_side_stream`. So they need a `Device.new_workspace` and scratch of their own."""
        main = self._workspace
        self._c.enter_side_stream(tokens)
        self._workspace = (workspace, main[1])
        try:
            yield
        finally:
            self._workspace = main
            self._c.leave_side_stream()

    def join_side_stream(self) -> None:
        self._c.join_side_stream()

    # The batch and sampling: csrc/batch_ops.h, csrc/sampling.h and the headers that it includes.

    def bind(
        self, batch: InputBatch, buffers: StepBuffers, block_size: int, width: int
    ) -> BoundBatch:
        addresses = self._c.bind(vars(batch) | vars(buffers), block_size, width)
        return BoundBatch(batch, buffers, block_size, width, bytes(addresses))

    def pack(self, bound: BoundBatch, entries: int, tokens: int) -> None:
        """Lays the entries' input tokens end to end, with their rows and positions."""
        self._c.pack(bound.addresses, entries, tokens)

    def sample(
        self,
        bound: BoundBatch,
        logits: Tensor,  # [slots, vocab] float32
        scores: Tensor,  # the same; written for the rows with penalties, biases or masks
        entries: int,
        masks: Tensor | None = None,  # [slots, vocab / 32] int32, for the rows with a grammar
    ) -> None:
        """Draws a token for each slot, applies the reasoning budget, and gives the token's logprob
        under the unadjusted logits. That is NaN if any of them is not finite."""
        self._c.sample(bound.addresses, logits, scores, entries, masks)

    def advance(self, bound: BoundBatch, entries: int) -> None:
        """Appends each row's samples, up to and including the first that differs from its draft or
        finishes the row: an end token, a stop sequence, its length or a logprob of NaN. Then gives
        each live row the blocks for its next step, or pauses it, and reports."""
        self._c.advance(bound.addresses, entries)

    # Logprobs on request: csrc/logprobs.h.

    def gather_prompt_targets(
        self, bound: BoundBatch, entry: int, first: int, packed: Tensor, targets: Tensor, count: int
    ) -> None:
        """For an entry's tokens from `first` on: each one's packed index, and the next token."""
        self._c.gather_prompt_targets(bound.addresses, entry, first, packed, targets, count)

    def top_logprobs(
        self,
        logits: Tensor,
        targets: Tensor,
        counts: Tensor,
        out: tuple[Tensor, Tensor],  # tokens and logprobs, [any, 1 + MAX_TOP_LOGPROBS] each
        first: int,
        rows: int,
    ) -> None:
        """out[first + r] = targets[r], then the counts[r] likeliest tokens. -1 skips a row."""
        self._c.top_logprobs(logits, targets, counts, *out, first, rows)

    # Speculative decoding: csrc/spec_decode.h and csrc/mtp.h. `states` is [blocks, hidden].

    def draft_ngram(self, bound: BoundBatch, entries: int) -> None:
        """Drafts what followed an earlier occurrence of each row's last tokens."""
        self._c.draft_ngram(bound.addresses, entries)

    def begin_drafts(
        self, target: BoundBatch, proposer: BoundBatch, entries: int, lag: int = 0
    ) -> None:
        """Copies the rows' lengths to the proposer's batch, less `lag`, and marks those that can
        draft."""
        self._c.begin_drafts(target.addresses, proposer.addresses, entries, lag)

    def keep_clusters(
        self, scores: Tensor, kept: int, cluster_of: Tensor, logits: Tensor, rows: int
    ) -> None:
        """A logit becomes minus infinity unless its token's cluster has one of the row's `kept`
        highest scores. `cluster_of` is [vocab] int32."""
        self._c.keep_clusters(scores, kept, cluster_of, logits, rows)

    def draft(
        self,
        target: BoundBatch,
        proposer: BoundBatch,
        logits: Tensor,
        scores: Tensor,
        entries: int,
        vocabulary: DraftVocabulary | None,
    ) -> None:
        """Samples one more draft a row as `sample` would, and advances the proposer past it."""
        batches = (target.addresses, proposer.addresses)
        self._c.draft(*batches, logits, scores, entries, *_vocabulary_tensors(vocabulary))

    def load_hidden_states(
        self, bound: BoundBatch, hidden: Tensor, states: Tensor, out: Tensor, tokens: int
    ) -> None:
        """out[t] = the hidden state before packed token t, from this step or from its block."""
        self._c.load_hidden_states(bound.addresses, hidden, states, out, tokens)

    def save_hidden_states(
        self, bound: BoundBatch, hidden: Tensor, states: Tensor, tokens: int
    ) -> None:
        """Gives each block the state of its last computed token. Comes after `advance`."""
        self._c.save_hidden_states(bound.addresses, hidden, states, tokens)

    def concat_rms_norm(
        self,
        halves: tuple[Tensor, Tensor],
        weights: tuple[Tensor, Tensor] | None,
        eps: float,
        out: Tensor,
        tokens: int,
        offset: float = 0.0,
    ) -> None:
        """out = the RMSNorms of both halves, side by side. The first half is float32. Without
        weights there is no norm."""
        self._c.concat_rms_norm(*halves, *(weights or (None, None)), eps, offset, out, tokens)

    # The model.

    def embed(
        self, ids: Tensor, table: Tensor, out: Tensor, tokens: int, scale: float = 1.0
    ) -> None:
        """Starts the residual stream. `table` comes from Device.matrix."""
        self._c.embed(ids, table, scale, out, tokens)

    def multimodal_merge(
        self,
        bound: BoundBatch,
        merge: MultimodalMerge,
        residual: Tensor,
        entries: int,
        tokens: int,
        pad_id: int = -1,
    ) -> None:
        """Gives the marked tokens their embeddings and coordinates, and splits the token rows into
        text and vision. Any `pad_id` becomes the id of the pictures' tokens."""
        self._c.multimodal_merge(
            bound.addresses, *vars(merge).values(), pad_id, residual, entries, tokens
        )

    def gather(self, indices: Tensor, x: Tensor, out: Tensor, count: int) -> None:
        """out[i] = x[indices[i]], except where the index is negative. Both may be float32."""
        self._c.gather(indices, x, out, count)

    def rms_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        weight: Tensor,
        eps: float,
        out: Tensor,
        tokens: int,
        offset: float = 0.0,
        delta_weight: Tensor | None = None,
        scalar: Tensor | None = None,  # [1]
    ) -> None:
        """residual += delta; out = norm(residual) * (weight + offset). With a `delta_weight`, delta
        is normed likewise first, and a `scalar` may multiply the new residual."""
        self._c.rms_norm(residual, delta, weight, eps, out, offset, delta_weight, scalar, tokens)

    def norm_in_place(
        self, x: Tensor, weight: Tensor, eps: float, tokens: int, offset: float = 0.0
    ) -> None:
        """x = norm(x) * (weight + offset)."""
        self._c.norm_in_place(x, weight, eps, offset, tokens)

    def sum_rms_norms(
        self,
        x: Tensor,
        y: Tensor,
        weights: tuple[Tensor, Tensor],
        eps: float,
        tokens: int,
        offset: float = 0.0,
    ) -> None:
        """x = the sum of the RMSNorms of x and y."""
        self._c.sum_rms_norms(x, y, *weights, eps, offset, tokens)

    def soft_cap(self, logits: Tensor, cap: float, rows: int) -> None:
        """logits = cap * tanh(logits / cap), in float32. Those that are not finite stay so."""
        self._c.soft_cap(logits, cap, rows)

    def random_weights(
        self, out: Tensor, first: int, stride: int, seed: int, mean: float, deviation: float
    ) -> None:
        """out[r, c] = number first + r * stride + c of the seed's sequence, in bfloat16."""
        self._c.random_weights(out, first, stride, seed, mean, deviation)

    def cast_weight(
        self,
        address: int,
        dtype: FloatType,
        strides: tuple[int, int],  # in values
        out: Tensor,
        has_non_finite: Tensor,  # [1] float32
    ) -> None:
        """Rounds a matrix at that address of the device into `out`, in bfloat16. If any result is
        not finite, `has_non_finite` becomes 1."""
        self._c.cast_weight(
            address, get_args(FloatType).index(dtype), *strides, out, has_non_finite
        )

    def tensor_at(
        self, address: int, shape: Sequence[int], dtype: DType, owner: object = None
    ) -> Tensor:
        """A tensor over raw memory. It keeps `owner` alive, which must keep the memory."""
        return self._c.tensor_at(address, tuple(shape), dtype, owner)

    def address_of(self, tensor: Tensor) -> int:
        """Of its first value. Another library's tensor may start past its `data_ptr`."""
        return self._c.address_of(tensor)

    # KV pools: engine/kv_cache/kv_layout.py.

    def view(self, address: int, shape: Sequence[int]) -> Tensor:
        """Activations at an address that the caller keeps alive."""
        return self._c.view(address, tuple(shape))

    def view_bytes(self, address: int, shape: Sequence[int]) -> Tensor:
        return self._c.view_bytes(address, tuple(shape))

    def view_fp8(self, address: int, shape: Sequence[int]) -> Tensor:
        return self._c.view_fp8(address, tuple(shape))

    def copy_blocks(
        self,
        source: tuple[Tensor, Sequence[int], int],
        target: tuple[Tensor, Sequence[int], int],
        values: int,
    ) -> None:
        """Copies `values` values of each plane. A side is a view of [layers, blocks, planes,
        values], its block ids, and its first value."""
        sides = [(v, from_dlpack(np.array(ids, np.int32)), at) for v, ids, at in (source, target)]
        self._c.copy_blocks(*sides[0], *sides[1], values)

    def copy_host_blocks(
        self,
        pool: Tensor,
        blocks: Sequence[int],
        host: Tensor,
        slots: Sequence[int],
        offset: int,
        to_host: bool,
    ) -> None:
        """Copies between blocks of a [layers, blocks, planes, values] view and rows of pinned
        [slots, bytes], in which they start at `offset`. It waits for no earlier work, and
        returns when they have arrived."""
        ids = [from_dlpack(np.array(each, np.int32)) for each in (blocks, slots)]
        self._c.copy_host_blocks(pool, ids[0], host, ids[1], offset, to_host)
