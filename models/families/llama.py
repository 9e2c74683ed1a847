"""Llama, and the many models that keep its layout, such as SmolLM2."""

from dataclasses import replace
from typing import Any

from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.specs.attention import AttentionSpec


class LlamaConfig(ModelConfig):
    attention_bias: bool = False
    mlp_bias: bool = False


def describe(settings: dict[str, Any]) -> Architecture:
    config = LlamaConfig.parse(settings, "config.json")
    bias = config.attention_bias
    attention = replace(AttentionSpec.of(config), qkv_bias=bias, output_bias=bias)
    return Architecture(config, (attention,), mlp_bias=config.mlp_bias)
