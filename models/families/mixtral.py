"""Mixtral: Mistral with experts in every layer, and a softmax over the chosen ones."""

from typing import Any

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt

from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.layer_types import with_window
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.feed_forward import MoESpec
from tandem.models.specs.stored_layout import StoredLayout

EXPERT_COUNT = AliasChoices("num_local_experts", "num_experts")
STORED = StoredLayout(
    renames={"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
)


class MixtralConfig(ModelConfig):
    num_key_value_heads: PositiveInt = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1_000_000.0
    sliding_window: NonNegativeInt = 0
    num_local_experts: PositiveInt = Field(8, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: PositiveInt = 2


def describe(settings: dict[str, Any]) -> Architecture:
    c = MixtralConfig.parse(settings, "config.json")
    attention = with_window(AttentionSpec.of(c), c.sliding_window, c)
    experts = moe_spec(c, c.num_local_experts, c.num_experts_per_tok)
    return Architecture(c, (attention,), experts=experts, stored=STORED)


def moe_spec(c: ModelConfig, count: int, top_k: int) -> MoESpec:
    layers = tuple(range(c.num_hidden_layers))
    return MoESpec(layers, count, top_k, size=c.intermediate_size, min_score_sum=0.0)
