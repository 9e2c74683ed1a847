"""Dense Qwen3: Llama with an RMSNorm on each query and key head."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.specs.attention import AttentionSpec


class Qwen3Config(ModelConfig):
    head_dim: PositiveInt = 128
    max_position_embeddings: PositiveInt = 32768
    attention_bias: bool = False


def describe(settings: dict[str, Any]) -> Architecture:
    config = Qwen3Config.parse(settings, "config.json")
    bias = config.attention_bias
    attention = replace(AttentionSpec.of(config), qkv_bias=bias, output_bias=bias, qk_norm=True)
    return Architecture(config, (attention,))
