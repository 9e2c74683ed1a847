"""DeepSeek-V3 and Kimi-K2: latent attention, and experts chosen by sigmoid scores and groups."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt

from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.rope import RopeConfig
from tandem.models.specs.feed_forward import MoESpec
from tandem.models.specs.latent_attention import MLASpec

EXPERT_COUNT = AliasChoices("n_routed_experts", "num_local_experts")


class SigmoidMoeConfig(ModelConfig):
    """The keys of DeepSeek's experts, which other families have taken over."""

    zero_if_null = ("q_lora_rank", "n_shared_experts", "norm_topk_prob", "rope_interleave")

    first_k_dense_replace: NonNegativeInt = 3
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt = Field(256, validation_alias=EXPERT_COUNT)
    n_shared_experts: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt = 8
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5


class DeepseekConfig(SigmoidMoeConfig):
    max_position_embeddings: PositiveInt = 4096
    attention_bias: bool = False
    q_lora_rank: NonNegativeInt = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def head_size(self) -> int:
        return self.qk_rope_head_dim


def describe(settings: dict[str, Any]) -> Architecture:
    c = DeepseekConfig.parse(settings, "config.json")
    # As in transformers, the latent vectors' norms ignore rms_norm_eps.
    return build_architecture(c, grouped_moe_spec(c), latent_eps=1e-6)


def grouped_moe_spec(c: SigmoidMoeConfig) -> MoESpec:
    return replace(moe_spec(c, has_bias=True), groups=c.n_group, topk_groups=c.topk_group)


def moe_spec(c: SigmoidMoeConfig, has_bias: bool) -> MoESpec:
    mtp_layer = c.num_hidden_layers
    return MoESpec(
        layers=(*range(c.first_k_dense_replace, mtp_layer), mtp_layer),
        count=c.n_routed_experts,
        top_k=c.num_experts_per_tok,
        size=c.moe_intermediate_size,
        shared_size=c.moe_intermediate_size * c.n_shared_experts,
        scoring="sigmoid",
        bias=("gate.e_score_correction_bias", (c.n_routed_experts,)) if has_bias else None,
        min_score_sum=1e-20 if c.norm_topk_prob else None,
        scale=c.routed_scaling_factor,
    )


def build_architecture(c: DeepseekConfig, experts: MoESpec, latent_eps: float) -> Architecture:
    attention = MLASpec(
        heads=c.num_attention_heads,
        rank=c.kv_lora_rank,
        query_rank=c.q_lora_rank,
        key_size=c.qk_nope_head_dim,
        rope_dim=c.qk_rope_head_dim,
        value_size=c.v_head_dim,
        rope=RopeConfig.of(c),
        eps=latent_eps,
        bias=c.attention_bias,
        interleaved=c.rope_interleave,
    )
    return Architecture(c, (attention,), experts=experts, mtp_is_extra_layer=True)
