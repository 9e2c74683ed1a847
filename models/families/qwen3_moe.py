"""Qwen3 with experts: softmax scores, and no shared expert."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.feed_forward import MoESpec


class Qwen3MoeConfig(ModelConfig):
    num_key_value_heads: PositiveInt = 4
    max_position_embeddings: PositiveInt = 32768
    attention_bias: bool = False
    num_experts: NonNegativeInt = Field(
        128, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] = []


def describe(settings: dict[str, Any]) -> Architecture:
    c = Qwen3MoeConfig.parse(settings, "config.json")
    layers = tuple(
        layer
        for layer in range(c.num_hidden_layers)
        if layer not in c.mlp_only_layers and (layer + 1) % c.decoder_sparse_step == 0
    )
    experts = MoESpec(
        layers,
        count=c.num_experts,
        top_k=c.num_experts_per_tok,
        size=c.moe_intermediate_size,
        min_score_sum=0 if c.norm_topk_prob else None,
    )
    bias = c.attention_bias
    attention = replace(AttentionSpec.of(c), qkv_bias=bias, output_bias=bias, qk_norm=True)
    return Architecture(c, (attention,), experts=experts if layers and c.num_experts else None)
