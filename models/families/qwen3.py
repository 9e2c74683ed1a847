"""Dense Qwen3: Llama with an RMSNorm on each query and key head."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from tandem.models.architecture import Architecture
from tandem.models.families.qwen2 import Qwen2Config, build_architecture
from tandem.models.specs.attention import AttentionSpec


class Qwen3Config(Qwen2Config):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def attention(self) -> AttentionSpec:
        bias = self.attention_bias
        return replace(AttentionSpec.of(self), qkv_bias=bias, output_bias=bias, qk_norm=True)


def describe(settings: dict[str, Any]) -> Architecture:
    config = Qwen3Config.parse(settings, "config.json")
    return build_architecture(config, config.attention(), settings)
