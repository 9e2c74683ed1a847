"""The ops of csrc/attention.h, which read and write the KV cache."""

from dataclasses import dataclass

from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.call_recorder import CallRecorder
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class RopeParams:
    """What is done to one layer's queries and keys on their way to attention."""

    frequencies: Tensor  # [head_dim / 2] float32, radians per position
    scale: float
    interleaved: bool  # pairs are (2i, 2i + 1), not (i, i + head_dim / 2)
    q_norm: Tensor | None = None  # an RMSNorm of each head before the rotation, or of a latent
    k_norm: Tensor | None = None
    eps: float = 1e-6
    spatial_pairs: int = 0  # 3D RoPE: so many follow height and width in turn, and the rest time


@dataclass(frozen=True)
class LatentQueries:
    absorbed: Tensor  # [tokens * heads, rank], which meets the latents
    rotated: Tensor  # [tokens * heads, rope_dim], which meets the rotated keys
    heads: int
    scale: float  # of the scores


class AttentionKernels:
    """A part of `Kernels`."""

    _c: CallRecorder
    _workspace: tuple[Tensor, bool]

    def rope_cache(
        self, bound: BoundBatch, qkv: Tensor, how: RopeParams, pool: Tensor, layer: int, tokens: int
    ) -> None:
        """Rotates the queries in place, and writes the rotated keys and the values to the pool."""
        rotation = (how.frequencies, how.scale, how.interleaved, how.q_norm, how.k_norm, how.eps)
        self._c.rope_cache(bound.addresses, qkv, *rotation, how.spatial_pairs, pool, layer, tokens)

    def attention(
        self,
        bound: BoundBatch,
        qkv: Tensor,
        pool: Tensor,
        layer: int,
        out: Tensor,
        shape: StepShape,
        first_key: int = 0,
    ) -> None:
        """Causal attention of the queries in `qkv` over the pool, from position 0 or 1 on."""
        sizes = (shape.entries, shape.decodes, shape.tokens, first_key)
        self._c.attention(bound.addresses, qkv, pool, layer, out, *sizes, *self._workspace)

    def cache_latents(
        self,
        bound: BoundBatch,
        x: Tensor,  # [tokens, query_rank + rank + rope_dim]
        how: RopeParams,
        queries: Tensor | None,  # [tokens, query_rank]
        pool: Tensor,
        layer: int,
        tokens: int,
    ) -> None:
        """Norms the first part into `queries`. The pool gets the second normed, the last turned."""
        rotation = (how.frequencies, how.scale, how.interleaved, how.q_norm, how.k_norm, how.eps)
        self._c.cache_latents(bound.addresses, x, *rotation, queries, pool, layer, tokens)

    def split_queries(
        self, bound: BoundBatch, x: Tensor, how: RopeParams, out: tuple[Tensor, Tensor], tokens: int
    ) -> None:
        """Cuts each head in two and rotates the second part. `out` has a row for each head."""
        rotation = (how.frequencies, how.scale, how.interleaved)
        self._c.split_queries(bound.addresses, x, *rotation, *out, tokens)

    def latent_attention(
        self,
        bound: BoundBatch,
        queries: LatentQueries,
        pool: Tensor,
        layer: int,
        shape: StepShape,
        first_key: int = 0,
    ) -> None:
        """Like `attention`. Each row of `queries.absorbed` becomes its mean of the latents."""
        parts = (queries.absorbed, queries.rotated, queries.heads, queries.scale)
        sizes = (shape.entries, shape.decodes, shape.tokens, first_key)
        self._c.latent_attention(bound.addresses, *parts, pool, layer, *sizes, *self._workspace)
