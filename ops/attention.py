"""The ops of csrc/attention.h, which read and write the KV cache."""

from dataclasses import dataclass
from typing import Any

from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class Rotation:
    """What `rope_cache` does to one layer's query and key heads."""

    frequencies: Tensor  # [head_dim / 2] float32, radians per position
    scale: float
    interleaved: bool  # pairs are (2i, 2i + 1), not (i, i + head_dim / 2)
    q_norm: Tensor | None = None  # [head_dim], an RMSNorm before the rotation
    k_norm: Tensor | None = None
    eps: float = 1e-6


class AttentionKernels:
    """A part of `Kernels`."""

    _c: Any
    _workspace: tuple[Tensor, bool]

    def rope_cache(
        self, bound: BoundBatch, qkv: Tensor, how: Rotation, pool: Tensor, layer: int, tokens: int
    ) -> None:
        """Rotates the queries in place, and writes the rotated keys and the values to the pool."""
        rotation = (how.frequencies, how.scale, how.interleaved, how.q_norm, how.k_norm, how.eps)
        self._c.rope_cache(bound.addresses, qkv, *rotation, pool, layer, tokens)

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
