"""Multi-head latent attention (MLA): all heads derive keys and values from one latent vector."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tandem.core.config import DeviceName
from tandem.models.rope import RopeConfig
from tandem.models.specs.kv_cache import AttentionCacheSpec
from tandem.models.specs.shapes import Shapes, linear_shapes


@dataclass(frozen=True)
class MLASpec:
    """Each key ends in a rotated part that all heads share."""

    module: ClassVar[str] = "self_attn"
    output: ClassVar[str] = "o_proj"

    heads: int
    rank: int  # the latent vector's size (kv_lora_rank)
    query_rank: int  # the size of the queries' latent vector (q_lora_rank); 0 if they have none
    key_size: int  # of a head, without the rotated part
    rope_dim: int
    value_size: int
    rope: RopeConfig
    eps: float  # of the RMSNorms on the two latent vectors
    bias: bool = False  # on the projections from and to the hidden state
    interleaved: bool = True  # RoPE rotates neighbouring pairs

    @property
    def absorbed_pair_flops(self) -> int:
        """Of one head, for a token and one that it attends to."""
        return 2 * (2 * self.rank + self.rope_dim)

    @property
    def expanded_pair_flops(self) -> int:
        return 2 * (self.key_size + self.rope_dim + self.value_size)

    @property
    def is_expandable(self) -> bool:
        """Whether Hopper has a kernel for the expanded form of these heads."""
        return self.key_size == self.value_size == 128

    def weight_shapes(self, hidden: int) -> Shapes:
        heads, rank = self.heads, self.rank
        queries, values = heads * (self.key_size + self.rope_dim), heads * self.value_size
        if self.query_rank:
            shapes = linear_shapes("q_a_proj", self.query_rank, hidden, self.bias)
            shapes["q_a_layernorm.weight"] = (self.query_rank,)
            shapes["q_b_proj.weight"] = (queries, self.query_rank)
        else:
            shapes = linear_shapes("q_proj", queries, hidden)
        shapes |= linear_shapes("kv_a_proj_with_mqa", rank + self.rope_dim, hidden, self.bias)
        shapes["kv_a_layernorm.weight"] = (rank,)
        shapes["kv_b_proj.weight"] = (heads * self.key_size + values, rank)  # head by head
        return shapes | linear_shapes("o_proj", hidden, values, self.bias)

    def cache_spec(self) -> AttentionCacheSpec:
        return AttentionCacheSpec(1, self.rank, planes=1, rope_dim=self.rope_dim)

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        sizes = self.rank | self.query_rank | self.key_size | self.value_size | self.rope_dim
        return {
            "latent attention with a partial_rotary_factor": self.rope.partial_rotary_factor != 1,
            "latent attention with rope_type 'longrope'": self.rope.rope_type == "longrope",
            "latent attention with a rank or a head size that is no multiple of 16": sizes % 16 > 0,
            f"on a GPU, a latent cache of {self.rank} + {self.rope_dim}, which is not 512 + 64,": (
                device == "cuda" and (self.rank, self.rope_dim) != (512, 64)
            ),
        }

    def divided_counts(self, ranks: int) -> dict[str, int]:
        return {"attention heads": self.heads}

    def shard(self, ranks: int) -> Self:
        return replace(self, heads=self.heads // ranks)
