"""GLM-4.5 and its successors: DeepSeek-V3's experts, with grouped-query attention and half RoPE."""

from dataclasses import replace
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from tandem.models.architecture import Architecture
from tandem.models.families.deepseek_v3 import EXPERT_COUNT, SigmoidMoeConfig, grouped_moe_spec
from tandem.models.specs.attention import AttentionSpec


class Glm4MoeConfig(SigmoidMoeConfig):
    num_key_value_heads: PositiveInt = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    partial_rotary_factor: float = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: NonNegativeInt = 1
    moe_intermediate_size: PositiveInt = 1408
    n_routed_experts: PositiveInt = Field(128, validation_alias=EXPERT_COUNT)
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0


def describe(settings: dict[str, Any]) -> Architecture:
    c = Glm4MoeConfig.parse(settings, "config.json")
    attention = replace(
        AttentionSpec.of(c), qkv_bias=c.attention_bias, qk_norm=c.use_qk_norm, partial_rope=True
    )
    return Architecture(c, (attention,), experts=grouped_moe_spec(c), mtp_is_extra_layer=True)
