"""gpt-oss: attention sinks, a window in every other layer, and biased experts with a clamp."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from tandem.core.json_types import JsonObject
from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.families import mixtral
from tandem.models.layer_types import full_every, windowed_mixers
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.stored_layout import StoredLayout


class GptOssConfig(ModelConfig):
    zero_if_null = ("sliding_window",)

    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 64
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    hidden_act: Literal["silu"] = "silu"
    rope_theta: PositiveFloat = 150000.0
    rope_parameters: JsonObject = {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    }
    attention_bias: bool = True
    sliding_window: NonNegativeInt = 128
    layer_types: list[str] = Field([], exclude=True)
    num_local_experts: PositiveInt = Field(128, validation_alias=mixtral.EXPERT_COUNT)
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0


def describe(settings: dict[str, Any]) -> Architecture:
    c = GptOssConfig.parse(settings, "config.json")
    bias = c.attention_bias
    attention = replace(AttentionSpec.of(c), qkv_bias=bias, output_bias=bias, sinks=True)
    experts = mixtral.moe_spec(c, c.num_local_experts, c.num_experts_per_tok)
    return Architecture(
        c,
        windowed_mixers(c.layer_types or full_every(2, c), c, c.sliding_window, attention),
        experts=replace(experts, router="router", router_bias=True, expert_bias=True),
        swiglu_clamp=(c.swiglu_alpha, c.swiglu_limit),
        stored=StoredLayout(transposed_experts=True, interleaved_experts=True),
    )
