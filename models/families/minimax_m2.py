"""MiniMax-M2: experts chosen by sigmoid scores, one norm over all query heads, and partial RoPE."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.families import mixtral
from tandem.models.specs.attention import AttentionSpec


class MiniMaxConfig(ModelConfig):
    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 128
    max_position_embeddings: PositiveInt = 196608
    rope_theta: PositiveFloat = 5_000_000.0
    rotary_dim: PositiveInt | None = Field(None, exclude=True)
    num_local_experts: PositiveInt = Field(256, validation_alias=mixtral.EXPERT_COUNT)
    num_experts_per_tok: PositiveInt = 8
    num_mtp_modules: NonNegativeInt = Field(0, exclude=True)  # layers after the last, never run
    # Switches of MiniMax's own code.
    attn_type_list: list[Literal[1]] = Field([], exclude=True)  # 0 is lightning attention
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    shared_intermediate_size: Literal[0] = 0
    use_qk_norm: Literal[True] = True
    use_routing_bias: Literal[True] = True


def describe(settings: dict[str, Any]) -> Architecture:
    c = MiniMaxConfig.parse(settings, "config.json")
    if c.rotary_dim and "partial_rotary_factor" not in c.model_fields_set:
        c = c.model_copy(update={"partial_rotary_factor": c.rotary_dim / c.head_dim})
    attention = replace(
        AttentionSpec.of(c), qk_norm=True, qk_norm_spans_heads=True, partial_rope=True
    )
    experts = replace(
        mixtral.moe_spec(c, c.num_local_experts, c.num_experts_per_tok),
        scoring="sigmoid",
        bias=("e_score_correction_bias", (c.num_local_experts,)),
    )
    heads = tuple(range(c.num_hidden_layers, c.num_hidden_layers + c.num_mtp_modules))
    return Architecture(
        c, (attention,), experts=experts, skipped_layers=heads, stored=mixtral.STORED
    )
