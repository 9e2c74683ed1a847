"""ERNIE-4.5 with experts: softmax scores, a bias on the choice, and shared experts."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt

from tandem.core.errors import TandemError
from tandem.models.architecture import Architecture
from tandem.models.families.ernie4_5 import ErnieConfig, build_architecture
from tandem.models.specs.feed_forward import MoESpec


class ErnieMoeConfig(ErnieConfig):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1536
    moe_k: PositiveInt = Field(6, validation_alias=AliasChoices("moe_k", "num_experts_per_tok"))
    moe_num_experts: PositiveInt = Field(
        64, validation_alias=AliasChoices("moe_num_experts", "num_experts")
    )
    moe_num_shared_experts: NonNegativeInt = 2
    moe_layer_start_index: int = 1
    moe_layer_end_index: int = -1  # the last layer
    moe_layer_interval: PositiveInt = 1
    moe_norm_min: PositiveFloat = 1e-12
    moe_use_aux_free: bool = True  # whether there is a bias
    remove_tail_layer: NonNegativeInt = 0  # num_hidden_layers counts these too; true means one


def describe(settings: dict[str, Any]) -> Architecture:
    if "moe_gate" in settings:  # a key of Paddle's tools, whose default is not transformers'
        settings = {"moe_num_shared_experts": 0} | settings
    c = ErnieMoeConfig.parse(settings, "config.json")
    if (count := c.num_hidden_layers - c.remove_tail_layer) < 1:
        raise TandemError("config.json: remove_tail_layer leaves no layer")
    last = count - 1 if c.moe_layer_end_index == -1 else c.moe_layer_end_index
    layers = tuple(
        layer
        for layer in range(count)
        if c.moe_layer_start_index <= layer <= last and (layer + 1) % c.moe_layer_interval == 0
    )
    bias = ("moe_statics.e_score_correction_bias", (1, c.moe_num_experts))
    experts = MoESpec(
        layers,
        count=c.moe_num_experts,
        top_k=c.moe_k,
        size=c.moe_intermediate_size,
        shared_size=c.moe_intermediate_size * c.moe_num_shared_experts,
        bias=bias if c.moe_use_aux_free else None,
        min_score_sum=c.moe_norm_min,
    )
    tail = tuple(range(count, c.num_hidden_layers))
    c = c.model_copy(update={"num_hidden_layers": count, "remove_tail_layer": 0})
    return replace(build_architecture(c, experts if layers else None), skipped_layers=tail)
