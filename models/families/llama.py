"""Llama, and the many models that keep its layout, such as SmolLM2."""

from typing import Any

from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture


class LlamaConfig(ModelConfig):
    attention_bias: bool = False
    mlp_bias: bool = False


def describe(settings: dict[str, Any]) -> Architecture:
    config = LlamaConfig.parse(settings, "config.json")
    bias = config.attention_bias
    return Architecture(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)
