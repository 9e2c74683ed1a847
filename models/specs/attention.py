"""Grouped-query attention: several query heads share each KV head."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tandem.core.config import DeviceName
from tandem.core.model_config import FULL_ATTENTION, ModelConfig
from tandem.models.rope import RopeConfig
from tandem.models.specs.kv_cache import AttentionCacheSpec
from tandem.models.specs.mixer import MixerSpec
from tandem.models.specs.shapes import Shapes, linear_shapes

_GPU_HEAD_SIZES = (64, 96, 128, 256, 512)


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
    scale: float | None = None  # of the scores; None for head_size ** -0.5
    soft_cap: float = 0.0  # a scaled score s becomes soft_cap * tanh(s / soft_cap); 0 for none
    sinks: bool = False  # each head's softmax has one more score, a weight, with no value
    gated: bool = (
        False  # q_proj gives each head a query and a gate, whose sigmoid scales its output
    )
    qk_norm_spans_heads: bool = False  # qk_norm is one norm over all query heads, one over all keys
    norm_offset: float = 0.0  # is added to qk_norm's weights, in float32
    value_norm: bool = False  # an RMSNorm without weights on each value head
    keys_as_values: bool = False  # there is no v_proj: values start from k_proj's outputs
    partial_rope: bool = False  # the family honours partial_rotary_factor; others refuse it
    # Qwen's M-RoPE: the pairs of time, height and width, which take turns while the last two last.
    mrope_section: tuple[int, int, int] | None = None
    bidirectional_pictures: bool = False  # a picture's tokens also see its later ones
    kv_layer: int | None = None  # the layer whose cache it reads, if it has no keys or values
    position_offset: int = 0  # its queries are rotated as if they came so much later

    @classmethod
    def of(cls, c: ModelConfig, layer_type: str = FULL_ATTENTION) -> Self:
        """Llama's attention at this config's sizes. A family `replace`s what differs. `layer_type`
        only chooses among rope_parameters."""
        rope = RopeConfig.of(c, layer_type)
        return cls(c.num_attention_heads, c.kv_heads, c.head_size, rope, c.rms_norm_eps)

    @property
    def shares_kv(self) -> bool:
        return self.kv_layer is not None

    @property
    def projections(self) -> dict[str, int]:
        """The outputs of each projection of the hidden state, in the order that they are fused."""
        keys = self.kv_heads * self.head_size
        own = "" if self.shares_kv else "k" if self.keys_as_values else "kv"
        queries = self.heads * self.head_size * (1 + self.gated)
        return {"q_proj": queries} | {f"{name}_proj": keys for name in own}

    def weight_shapes(self, hidden: int) -> Shapes:
        size, shapes = self.head_size, Shapes()
        for name, outputs in self.projections.items():
            shapes |= linear_shapes(name, outputs, hidden, self.qkv_bias)
        shapes |= linear_shapes("o_proj", hidden, self.heads * size, self.output_bias)
        if self.qk_norm:
            norms = {"q_norm": self.heads} | ({} if self.shares_kv else {"k_norm": self.kv_heads})
            for name, heads in norms.items():
                shapes[f"{name}.weight"] = (heads * size if self.qk_norm_spans_heads else size,)
        if self.sinks:
            shapes["sinks"] = (self.heads,)
        return shapes

    def cache_spec(self) -> AttentionCacheSpec:
        return AttentionCacheSpec(self.kv_heads, self.head_size, window=self.window)

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        size, rotated = self.head_size, self.rope.rotary_dim(self.head_size)
        sections = self.mrope_section
        return {
            "num_attention_heads that is no multiple of num_key_value_heads": (
                self.heads % self.kv_heads != 0
            ),
            f"head_dim {size}, which is no multiple of 16,": size % 16 != 0 or size == 0,
            f"on a GPU, head_dim {size}, which is not 64, 96, 128, 256 or 512,": (
                device == "cuda" and size not in _GPU_HEAD_SIZES
            ),
            "in this family, a partial_rotary_factor other than 1": (
                rotated < size and not self.partial_rope
            ),
            **self.rope.unsupported_features(size),
            f"on a GPU, RoPE on {rotated} values of a head, which is no multiple of 16,": (
                device == "cuda" and rotated % 16 != 0
            ),
            f"a negative mrope_section, {sections},": sections is not None and min(sections) < 0,
            f"a sliding_window of {self.window}": not 0 <= self.window <= 2**30,
            f"an attention scale of {self.scale}": self.scale is not None and self.scale <= 0,
            f"an attn_logit_softcapping of {self.soft_cap}": self.soft_cap < 0,
        }

    def divided_counts(self, ranks: int) -> dict[str, int]:
        """With more ranks than KV heads, neighbouring ranks repeat one."""
        kv_heads = {"KV heads": self.kv_heads} if ranks % self.kv_heads else {}
        return {"attention heads": self.heads} | kv_heads

    def shard(self, ranks: int) -> Self:
        return replace(self, heads=self.heads // ranks, kv_heads=max(self.kv_heads // ranks, 1))


def for_max_length(mixers: tuple[MixerSpec, ...], max_length: int) -> tuple[MixerSpec, ...]:
    """The mixers as an engine runs them whose requests may be this long."""
    return tuple(
        replace(m, rope=m.rope.for_max_length(max_length)) if isinstance(m, AttentionSpec) else m
        for m in mixers
    )
