"""Gemma 4's unified models, such as the 12B: the same dense decoder, with no vision transformer."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from tandem.core.model_config import text_settings
from tandem.models.architecture import Architecture
from tandem.models.families.gemma4 import Gemma4Config, describe_config
from tandem.models.vision import gemma4_unified


class UnifiedConfig(Gemma4Config):
    max_position_embeddings: PositiveInt = 262144
    sliding_window: NonNegativeInt = 1024
    use_bidirectional_attention: Literal["vision", False] = "vision"
    hidden_size_per_layer_input: Literal[0] = 0
    enable_moe_block: Literal[False] = False

    @classmethod
    def parse(cls, settings: dict[str, Any], source: object) -> "UnifiedConfig":
        key = "use_bidirectional_attention"  # null switches it off, and absence does not
        return super().parse(settings | {key: settings.get(key, "vision") or False}, source)


def describe_text(settings: dict[str, Any]) -> Architecture:
    return describe_config(UnifiedConfig.parse(settings, "config.json"))


def describe(settings: dict[str, Any], image_config: dict[str, Any]) -> Architecture:
    c = UnifiedConfig.parse(text_settings(settings), "config.json")
    sees_ahead = c.use_bidirectional_attention == "vision"
    tower = gemma4_unified.describe(settings, image_config, c.hidden_size, sees_ahead)
    model = describe_config(c, has_pictures=bool(tower))
    return replace(model, tower=tower, stored=replace(model.stored, renames=gemma4_unified.RENAMES))
