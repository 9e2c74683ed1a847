"""Mistral: Llama with a sliding window, in all layers or, as in Ministral, in some."""

from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.layer_types import FULL, SLIDING, windowed_mixers
from tandem.models.specs.attention import AttentionSpec


class MistralConfig(ModelConfig):
    zero_if_null = ("sliding_window",)

    num_key_value_heads: PositiveInt = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: NonNegativeInt = 4096
    layer_types: list[str] = Field([], exclude=True)


def describe(settings: dict[str, Any]) -> Architecture:
    c = MistralConfig.parse(settings, "config.json")
    types = c.layer_types or [SLIDING if c.sliding_window else FULL] * c.num_hidden_layers
    return Architecture(c, windowed_mixers(types, c, c.sliding_window, AttentionSpec.of(c)))
