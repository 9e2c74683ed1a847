"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values, and optional windows."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from tandem.core.model_config import ModelConfig, ModelFile
from tandem.models.architecture import Architecture
from tandem.models.layer_types import FULL, SLIDING, windowed_mixers
from tandem.models.specs.attention import AttentionSpec


class Qwen2Config(ModelConfig):
    max_position_embeddings: PositiveInt = 32768


class _WindowConfig(ModelFile):
    zero_if_null = ("sliding_window",)

    sliding_window: NonNegativeInt = 4096
    max_window_layers: NonNegativeInt = 28  # the first layer that has the window
    layer_types: list[str] = []


def describe(settings: dict[str, Any]) -> Architecture:
    config = Qwen2Config.parse(settings, "config.json")
    return build_architecture(config, replace(AttentionSpec.of(config), qkv_bias=True), settings)


def build_architecture(
    c: Qwen2Config, attention: AttentionSpec, settings: dict[str, Any]
) -> Architecture:
    """The window's keys in `settings` mean nothing without use_sliding_window."""
    if not c.use_sliding_window:
        return Architecture(c, (attention,))
    given = _WindowConfig.parse(settings, "config.json")
    types = given.layer_types or [
        SLIDING if given.sliding_window and layer >= given.max_window_layers else FULL
        for layer in range(c.num_hidden_layers)
    ]
    mixers = windowed_mixers(types, c, given.sliding_window, attention)
    return Architecture(c.model_copy(update={"use_sliding_window": False}), mixers)
