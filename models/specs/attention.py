"""Grouped-query attention: several query heads share each KV head."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tandem.core.config import DeviceName
from tandem.core.model_config import ModelConfig
from tandem.models.rope import RopeConfig
from tandem.models.specs.kv_cache import AttentionCacheSpec
from tandem.models.specs.shapes import Shapes, linear_shapes


@dataclass(frozen=True)
class AttentionSpec:
    module: ClassVar[str] = "self_attn"
    output: ClassVar[str] = "o_proj"

    heads: int
    kv_heads: int
    head_size: int
    rope: RopeConfig
    eps: float  # of the norms on heads
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # an RMSNorm on each query head and key head
    interleaved: bool = False  # RoPE rotates neighbouring pairs, not a head's two halves
    spatial_pairs: int = 0  # M-RoPE: pairs that alternate height and width; the rest follow time
    window: int = 0  # the tokens that one attends to, itself included; 0 for all before it

    @classmethod
    def of(cls, c: ModelConfig) -> Self:
        """Llama's attention at this config's sizes. A family `replace`s what differs."""
        return cls(c.num_attention_heads, c.kv_heads, c.head_size, RopeConfig.of(c), c.rms_norm_eps)

    def weight_shapes(self, hidden: int) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes = linear_shapes("q_proj", queries, hidden, self.qkv_bias)
        shapes |= linear_shapes("k_proj", keys, hidden, self.qkv_bias)
        shapes |= linear_shapes("v_proj", keys, hidden, self.qkv_bias)
        shapes |= linear_shapes("o_proj", hidden, queries, self.output_bias)
        if self.qk_norm:
            shapes["q_norm.weight"] = shapes["k_norm.weight"] = (self.head_size,)
        return shapes

    def cache_spec(self) -> AttentionCacheSpec:
        return AttentionCacheSpec(self.kv_heads, self.head_size, window=self.window)

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        size = self.head_size
        return {
            "num_attention_heads that is no multiple of num_key_value_heads": (
                self.heads % self.kv_heads != 0
            ),
            f"head_dim {size}, which is no multiple of 16,": size % 16 != 0 or size == 0,
            f"on a GPU, head_dim {size}, which is not 64 or 128,": (
                device == "cuda" and size not in (64, 128)
            ),
        }

    def divided_counts(self, ranks: int) -> dict[str, int]:
        """With more ranks than KV heads, neighbouring ranks repeat one."""
        kv_heads = {"KV heads": self.kv_heads} if ranks % self.kv_heads else {}
        return {"attention heads": self.heads} | kv_heads

    def shard(self, ranks: int) -> Self:
        return replace(self, heads=self.heads // ranks, kv_heads=max(self.kv_heads // ranks, 1))
