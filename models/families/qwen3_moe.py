"""Qwen3 with experts: softmax scores, and no shared expert."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from tandem.models.architecture import Architecture
from tandem.models.families.qwen2 import build_architecture
from tandem.models.families.qwen3 import Qwen3Config
from tandem.models.specs.feed_forward import MoESpec

EXPERT_COUNT = AliasChoices("num_experts", "num_local_experts")


class Qwen3MoeConfig(Qwen3Config):
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt | None = None
    num_experts: NonNegativeInt = Field(128, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] = []

    def experts(self) -> MoESpec | None:
        layers = tuple(
            layer
            for layer in range(self.num_hidden_layers)
            if layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0
        )
        experts = MoESpec(
            layers,
            count=self.num_experts,
            top_k=self.num_experts_per_tok,
            size=self.moe_intermediate_size,
            min_score_sum=0 if self.norm_topk_prob else None,
        )
        return experts if layers and self.num_experts else None


def describe(settings: dict[str, Any]) -> Architecture:
    c = Qwen3MoeConfig.parse(settings, "config.json")
    in_all_layers = {"max_window_layers": 0, "layer_types": None}  # if there is a window
    model = build_architecture(c, c.attention(), settings | in_all_layers)
    return replace(model, experts=c.experts())
