"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.specs.attention import AttentionSpec


class Qwen2Config(ModelConfig):
    max_position_embeddings: PositiveInt = 32768


def describe(settings: dict[str, Any]) -> Architecture:
    config = Qwen2Config.parse(settings, "config.json")
    return Architecture(config, (replace(AttentionSpec.of(config), qkv_bias=True),))
