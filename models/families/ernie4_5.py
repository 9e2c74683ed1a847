"""Dense ERNIE-4.5: Llama that rotates neighbouring pairs, with one switch for all biases."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.feed_forward import MoESpec


class ErnieConfig(ModelConfig):
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 500000.0
    tie_word_embeddings: bool = True
    use_bias: bool = False


def describe(settings: dict[str, Any]) -> Architecture:
    return build_architecture(ErnieConfig.parse(settings, "config.json"))


def build_architecture(config: ErnieConfig, experts: MoESpec | None = None) -> Architecture:
    bias = config.use_bias
    attention = replace(AttentionSpec.of(config), qkv_bias=bias, output_bias=bias, interleaved=True)
    return Architecture(config, (attention,), mlp_bias=bias, experts=experts)
