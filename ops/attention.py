"""The ops of csrc/attention.h and csrc/mla*.h, which read and write the KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.call_recorder import CallRecorder
from tandem.ops.layer_cache import AttentionCache
from tandem.ops.matmul import NO_SCALES, TokenScales
from tandem.ops.quant_gemm import DeferredMatmul, QuantWeights
from tandem.ops.tensor import Tensor

MIN_EXPANSION_TOKENS = 1024  # with fewer, the absorbed queries leave no room to expand keys in


class QKVLayout(NamedTuple):
    """What a token's projections hold besides queries and then keys, head by head."""

    gated: bool = False  # each query is followed by a gate, whose sigmoid multiplies the output
    keys_as_values: bool = False  # no values follow: each is its key before the norm and RoPE
    lone_query_size: int = 0  # if not 0, there are only queries of this size; no cache is written


@dataclass(frozen=True)
class RopeParams:
    """How one layer's queries and keys are normed and rotated before attention."""

    frequencies: Tensor  # [pairs] float32, radians per position
    scale: float
    interleaved: bool  # pairs are (2i, 2i + 1), not (i, i + pairs)
    q_norm: Tensor | None = None  # an RMSNorm of each head before the rotation, or of a latent
    k_norm: Tensor | None = None
    eps: float = 1e-6
    # The rest is for grouped attention only.
    unrotated: int = 0  # the values of a head that follow its pairs
    spatial_pairs: int = 0  # 3D RoPE: this many alternate height and width; the rest use time
    height_pairs: int = 0  # or time, height and width take turns while these two last
    width_pairs: int = 0
    position_offset: int = 0  # without 3D RoPE, a token is rotated as if it came so much later
    norm_offset: float = 0.0  # is added to the norms' weights, in float32
    value_norm: bool = False  # an RMSNorm of each value, without weights
    # [tokens, 2 * ranks] float32, all ranks' `qk_mean_squares`. The norms then span all heads.
    mean_squares: Tensor | None = None


class SoftmaxParams(NamedTuple):
    """Which keys a query sees, and how their scores become weights."""

    scale: float = 0.0  # 0 for head_dim ** -0.5
    # The positions that a token sees, up to its own; 0 for all. Before the window of a chunk's
    # first token, the block table and the pool may hold anything.
    window: int = 0
    soft_cap: float = 0.0  # a scaled score s becomes soft_cap * tanh(s / soft_cap); 0 for none
    sinks: Tensor | None = None  # [heads] bfloat16: one more score for each head, with no value
    # [tokens] int32: the last position that each token sees, if not just its own. It never falls
    # within a chunk, nor passes the chunk's end.
    last_keys: Tensor | None = None


_PLAIN_LAYOUT, _PLAIN_SOFTMAX = QKVLayout(), SoftmaxParams()


@dataclass(frozen=True)
class LatentQueries:
    """The queries of multi-head latent attention (MLA), with the keys' up-projection absorbed."""

    full: Tensor  # [tokens * heads, head size]; a row's last `rope_dim` are for the rotated keys
    absorbed: Tensor  # [tokens * heads, rank], multiplied with the cached latents
    rotated: Tensor  # [tokens * heads, rope_dim], scratch for their RoPE
    heads: int
    scale: float  # the softmax scale


class AttentionKernels:
    """The attention ops of `Kernels`."""

    _c: CallRecorder
    _workspace: tuple[Tensor, bool]

    def qk_mean_squares(
        self, qkv: Tensor, layout: QKVLayout, kv_heads: int, head_dim: int, out: Tensor, tokens: int
    ) -> None:
        """out[t] = the mean square of token t's queries, and that of its keys, in float32."""
        self._c.qk_mean_squares(
            qkv, layout.gated, layout.keys_as_values, kv_heads, head_dim, out, tokens
        )

    def rope_cache(
        self,
        bound: BoundBatch,
        qkv: Tensor,
        rope: RopeParams,
        cache: AttentionCache,
        tokens: int,
        layout: QKVLayout = _PLAIN_LAYOUT,
        scales: TokenScales = NO_SCALES,
        matmul: DeferredMatmul | None = None,
    ) -> None:
        """Rotates the queries in place, and writes the rotated keys and the values to the pool.
        Any `matmul` writes `qkv` first. Hopper may do both in one kernel, which writes only the
        queries there."""
        rotation = (rope.frequencies, rope.scale, rope.interleaved, rope.unrotated)
        axes = (rope.spatial_pairs, rope.height_pairs, rope.width_pairs, rope.position_offset)
        norm = (rope.q_norm, rope.k_norm, rope.eps, rope.norm_offset, rope.value_norm)
        self._c.rope_cache(
            bound.addresses,
            *(matmul or (None, None)),
            *scales,
            qkv,
            *layout,
            *rotation,
            *axes,
            *norm,
            rope.mean_squares,
            *cache,
            tokens,
            *self._workspace,
        )

    def attention(
        self,
        bound: BoundBatch,
        qkv: Tensor,
        cache: AttentionCache,
        out: Tensor,
        shape: StepShape,
        first_key: int = 0,
        softmax: SoftmaxParams = _PLAIN_SOFTMAX,
        layout: QKVLayout = _PLAIN_LAYOUT,
    ) -> None:
        """Causal attention of the queries in `qkv` over the pool, from position 0 or 1 on.

        A GPU reads the packed step, the block tables and earlier steps' keys and values while the
        ops before this one still run, so none since `pack` may write them.
        """
        sizes = (shape.entries, shape.decodes, shape.tokens, first_key)
        self._c.attention(
            bound.addresses, qkv, *layout, *softmax, *cache, out, *sizes, *self._workspace
        )

    def cache_latents(
        self,
        bound: BoundBatch,
        x: Tensor,  # [tokens, query_rank + rank + rope_dim]
        rope: RopeParams,
        queries: Tensor | None,  # [tokens, query_rank]
        cache: AttentionCache,
        tokens: int,
    ) -> None:
        """Norms x's first part into `queries`. Caches the second normed, and the last rotated."""
        rotation = (rope.frequencies, rope.scale, rope.interleaved)
        norm = (rope.q_norm, rope.k_norm, rope.eps)
        self._c.cache_latents(bound.addresses, x, *rotation, *norm, queries, *cache, tokens)

    def latent_attention(
        self,
        bound: BoundBatch,
        queries: LatentQueries,
        rope: RopeParams,
        cache: AttentionCache,
        shape: StepShape,
        first_key: int = 0,
    ) -> None:
        """Like `attention`. Each row of `queries.absorbed` becomes its weighted mean of latents."""
        rotation = (queries.full, rope.frequencies, rope.scale, rope.interleaved, queries.rotated)
        parts = (queries.absorbed, *rotation, queries.heads, queries.scale)
        sizes = (shape.entries, shape.decodes, shape.tokens, first_key)
        self._c.latent_attention(bound.addresses, *parts, *cache, *sizes, *self._workspace)

    def can_expand_latents(self) -> bool:
        """Only Hopper can, and the bits differ from those of decoding."""
        return not self._workspace[1] and self._c.instruction_set() == "sm_90"

    def expanded_latent_attention(
        self,
        bound: BoundBatch,
        queries: LatentQueries,
        rope: RopeParams,
        weights: tuple[QuantWeights, QuantWeights],  # the heads' keys', transposed, and values'
        cache: AttentionCache,
        out: Tensor,  # [tokens, heads * value_size]
        shape: StepShape,
        first_key: int = 0,
    ) -> None:
        """Attends for the last entries, as many as `shape` has chunks, to the keys and values that
        `weights` make of the latents. `queries.absorbed` is its scratch, and needs rows for
        `MIN_EXPANSION_TOKENS`."""
        rotation = (queries.full, rope.frequencies, rope.scale, rope.interleaved, queries.rotated)
        parts = (queries.absorbed, *rotation, queries.heads, queries.scale)
        sizes = (np.array(shape.chunks, np.int32).tobytes(), shape.entries, shape.tokens, first_key)
        matrices = (each.data for each in weights)
        self._c.expanded_latent_attention(
            bound.addresses, *parts, *matrices, *cache, out, *sizes, *self._workspace
        )
