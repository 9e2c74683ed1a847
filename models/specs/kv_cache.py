"""What a layer keeps of earlier tokens. Layers with equal specs share block tables."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionCacheSpec:
    """Vectors for every token, or for the last `window` tokens."""

    heads: int
    head_dim: int
    planes: int = 2  # keys and values; a latent vector serves as both
    rope_dim: int = 0  # of the rotated key beside each latent vector
    window: int = 0  # the tokens that one attends to, itself included; 0 for all before it


@dataclass(frozen=True)
class RecurrentStateSpec:
    """One state a request, whatever its length. Only the layer's kernels know what is in it."""

    heads: int  # parts that do not depend on each other, and that ranks may divide
    head_bytes: int  # a multiple of 16
    token_bytes: int  # more, for a head, for each token of a step that may yet be rejected


KVCacheSpec = AttentionCacheSpec | RecurrentStateSpec
