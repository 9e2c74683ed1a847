"""The ops of csrc/attention.h and csrc/mla.h, which read and write the KV cache."""

from dataclasses import dataclass

from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.call_recorder import CallRecorder
from tandem.ops.layer_cache import AttentionCache
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class RopeParams:
    """How one layer's queries and keys are normed and rotated before attention."""

    frequencies: Tensor  # [head_dim / 2] float32, radians per position
    scale: float
    interleaved: bool  # pairs are (2i, 2i + 1), not (i, i + head_dim / 2)
    q_norm: Tensor | None = None  # an RMSNorm of each head before the rotation, or of a latent
    k_norm: Tensor | None = None
    eps: float = 1e-6
    spatial_pairs: int = 0  # 3D RoPE: this many alternate height and width; the rest use time


@dataclass(frozen=True)
class LatentQueries:
    """The queries of multi-head latent attention (MLA), with the keys' up-projection absorbed."""

    absorbed: Tensor  # [tokens * heads, rank], multiplied with the cached latents
    rotated: Tensor  # [tokens * heads, rope_dim], multiplied with the rotated keys
    heads: int
    scale: float  # the softmax scale


class AttentionKernels:
    """The attention ops of `Kernels`."""

    _c: CallRecorder
    _workspace: tuple[Tensor, bool]

    def rope_cache(
        self,
        bound: BoundBatch,
        qkv: Tensor,
        rope: RopeParams,
        cache: AttentionCache,
        tokens: int,
    ) -> None:
        """Rotates the queries in place, and writes the rotated keys and the values to the pool."""
        rotation = (rope.frequencies, rope.scale, rope.interleaved)
        norm = (rope.q_norm, rope.k_norm, rope.eps)
        self._c.rope_cache(
            bound.addresses, qkv, *rotation, *norm, rope.spatial_pairs, *cache, tokens
        )

    def attention(
        self,
        bound: BoundBatch,
        qkv: Tensor,
        cache: AttentionCache,
        out: Tensor,
        shape: StepShape,
        first_key: int = 0,
    ) -> None:
        """Causal attention of the queries in `qkv` over the pool, from position 0 or 1 on.

        A GPU reads the packed step, the block tables and earlier steps' keys and values while the
        ops before this one still run, so none since `pack` may write them.
        """
        sizes = (shape.entries, shape.decodes, shape.tokens, first_key)
        self._c.attention(bound.addresses, qkv, *cache, out, *sizes, *self._workspace)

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

    def split_queries(
        self,
        bound: BoundBatch,
        x: Tensor,
        rope: RopeParams,
        out: tuple[Tensor, Tensor],
        tokens: int,
    ) -> None:
        """Cuts each head in two and rotates the second part. `out` has a row for each head."""
        rotation = (rope.frequencies, rope.scale, rope.interleaved)
        self._c.split_queries(bound.addresses, x, *rotation, *out, tokens)

    def latent_attention(
        self,
        bound: BoundBatch,
        queries: LatentQueries,
        cache: AttentionCache,
        shape: StepShape,
        first_key: int = 0,
    ) -> None:
        """Like `attention`. Each row of `queries.absorbed` becomes its weighted mean of latents."""
        parts = (queries.absorbed, queries.rotated, queries.heads, queries.scale)
        sizes = (shape.entries, shape.decodes, shape.tokens, first_key)
        self._c.latent_attention(bound.addresses, *parts, *cache, *sizes, *self._workspace)
