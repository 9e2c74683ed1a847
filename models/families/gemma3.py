"""Gemma 3: Gemma 2 with norms on the heads, and five windowed layers in six, with their own RoPE.

All but the smallest models have a SigLIP tower.
"""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from tandem.core.model_config import text_settings
from tandem.models.architecture import Architecture
from tandem.models.families.gemma2 import GemmaConfig, build_architecture
from tandem.models.layer_types import FULL, SLIDING, full_every, windowed_mixers
from tandem.models.rope import RopeConfig
from tandem.models.specs.attention import AttentionSpec
from tandem.models.vision import gemma3


class Gemma3Config(GemmaConfig):
    rope_layer_types = (FULL, SLIDING)

    vocab_size: PositiveInt = 262208
    rope_theta: PositiveFloat = 1_000_000.0
    rope_local_base_freq: PositiveFloat = Field(10000.0, exclude=True)
    sliding_window_pattern: PositiveInt = Field(6, exclude=True)
    query_pre_attn_scalar: PositiveFloat = 256.0
    attn_logit_softcapping: Literal[0] = 0  # vLLM would apply it, and transformers would not
    use_bidirectional_attention: Literal[False] = False


def describe_text(settings: dict[str, Any], has_pictures: bool = False) -> Architecture:
    c = _with_rope_by_layer_type(Gemma3Config.parse(settings, "config.json"))
    full = replace(
        AttentionSpec.of(c, FULL),
        qkv_bias=c.attention_bias,
        output_bias=c.attention_bias,
        qk_norm=True,
        norm_offset=1.0,
        scale=c.query_pre_attn_scalar**-0.5,
        bidirectional_pictures=has_pictures,
    )
    sliding = replace(full, rope=RopeConfig.of(c, SLIDING))
    types = c.layer_types or full_every(c.sliding_window_pattern, c)
    return build_architecture(c, windowed_mixers(types, c, c.sliding_window, full, sliding))


def describe(settings: dict[str, Any], image_config: dict[str, Any]) -> Architecture:
    model = describe_text(text_settings(settings), has_pictures=True)
    return replace(model, tower=gemma3.describe(settings, image_config), stored=gemma3.STORED)


def _with_rope_by_layer_type(c: Gemma3Config) -> Gemma3Config:
    """transformers 4 saved the windowed layers' base in a key of its own."""
    given = c.rope_parameters
    if given.keys().isdisjoint((FULL, SLIDING)):
        given = {FULL: given}
    parameters: dict[str, Any] = {}
    for layer_type, theta in ((FULL, c.rope_theta), (SLIDING, c.rope_local_base_freq)):
        own = given.get(layer_type) or {}
        if isinstance(own, dict):
            parameters[layer_type] = own | {"rope_theta": own.get("rope_theta") or theta}
    c = c.model_copy(update={"rope_parameters": parameters})
    if (rope := RopeConfig.of(c)).rope_type != "linear":
        return c
    original = max(int(c.max_position_embeddings / rope.factor), 1)  # the limit is the scaled one
    return c.model_copy(update={"original_max_position_embeddings": original})
