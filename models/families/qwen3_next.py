"""Qwen3-Next: the gated delta rule in three layers of four, gated attention, a shared expert."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from tandem.models.architecture import Architecture
from tandem.models.families.qwen3_moe import EXPERT_COUNT, Qwen3MoeConfig
from tandem.models.layer_types import FULL, LINEAR, full_every, mixers_of
from tandem.models.specs.gated_delta import GatedDeltaSpec
from tandem.models.specs.stored_layout import Fused, StoredLayout

_CONVOLUTION = Fused("conv1d", ("conv1d_q", "conv1d_k", "conv1d_v"))


class Qwen3NextConfig(Qwen3MoeConfig):
    num_key_value_heads: PositiveInt = 2
    head_dim: PositiveInt = 256
    partial_rotary_factor: float = 0.25
    layer_types: list[str] = Field([], exclude=True)
    full_attention_interval: PositiveInt = Field(4, exclude=True)
    linear_conv_kernel_dim: PositiveInt = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    num_experts: NonNegativeInt = Field(512, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: PositiveInt = 10
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    norm_topk_prob: bool = True
    hidden_act: Literal["silu", "swish"] = "silu"  # the convolution's too
    output_gate_type: Literal["silu", "swish"] = Field("silu", exclude=True)  # the recurrence's
    attn_output_gate: Literal[True] = True


def describe(settings: dict[str, Any]) -> Architecture:
    c = Qwen3NextConfig.parse(settings, "config.json")
    groups = c.linear_num_key_heads  # each key head's rows lie together, with its value heads'
    qkvz = Fused("in_proj_qkvz", ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z"), groups)
    return build_architecture(c, (qkvz, Fused("in_proj_ba", ("in_proj_b", "in_proj_a"), groups)))


def build_architecture(c: Qwen3NextConfig, fused: tuple[Fused, ...]) -> Architecture:
    attention = replace(c.attention(), gated=True, norm_offset=1.0, partial_rope=True)
    recurrence = GatedDeltaSpec(
        key_heads=c.linear_num_key_heads,
        value_heads=c.linear_num_value_heads,
        key_size=c.linear_key_head_dim,
        value_size=c.linear_value_head_dim,
        conv_size=c.linear_conv_kernel_dim,
        eps=c.rms_norm_eps,
    )
    types = c.layer_types or full_every(c.full_attention_interval, c, LINEAR)
    mixers = mixers_of(types, c, {FULL: attention, LINEAR: recurrence})
    if types[-1] != FULL:  # the MTP head takes the last mixer, and always attends
        mixers = (*(mixers[layer % len(mixers)] for layer in range(len(types))), attention)
    if experts := c.experts():
        experts = replace(
            experts,
            layers=(*experts.layers, c.num_hidden_layers),
            shared_size=c.shared_expert_intermediate_size,
            shared_gate=True,
        )
    stored = StoredLayout(fused=(_CONVOLUTION, *fused), has_mtp_module=True)
    return Architecture(c, mixers, experts=experts, norm_offset=1.0, stored=stored)
