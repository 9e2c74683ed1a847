"""Gemma 2: four norms a layer, GeGLU, a window in every other layer, and two soft caps."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.layer_types import full_every, windowed_mixers
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.mixer import MixerSpec


class GemmaConfig(ModelConfig):
    """What Gemma's generations share. Their config.json often leaves even sizes at the defaults."""

    zero_if_null = (
        "sliding_window",
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "hidden_size_per_layer_input",
    )

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    max_position_embeddings: PositiveInt = 131072
    hidden_act: Literal["gelu_pytorch_tanh", "gelu_new", "silu"] = Field(
        "gelu_pytorch_tanh", validation_alias="hidden_activation"
    )
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    sliding_window: NonNegativeInt = 4096
    layer_types: list[str] = Field([], exclude=True)
    final_logit_softcapping: NonNegativeFloat = 0.0


class Gemma2Config(GemmaConfig):
    vocab_size: PositiveInt = 256000
    max_position_embeddings: PositiveInt = 8192
    query_pre_attn_scalar: PositiveFloat = 256.0
    attn_logit_softcapping: NonNegativeFloat = 50.0
    final_logit_softcapping: NonNegativeFloat = 30.0
    use_bidirectional_attention: Literal[False] = False


def describe(settings: dict[str, Any]) -> Architecture:
    c = Gemma2Config.parse(settings, "config.json")
    attention = replace(
        AttentionSpec.of(c),
        qkv_bias=c.attention_bias,
        output_bias=c.attention_bias,
        scale=c.query_pre_attn_scalar**-0.5,
        soft_cap=c.attn_logit_softcapping,
    )
    mixers = windowed_mixers(c.layer_types or full_every(2, c), c, c.sliding_window, attention)
    return build_architecture(c, mixers)


def build_architecture(c: GemmaConfig, mixers: tuple[MixerSpec, ...]) -> Architecture:
    return Architecture(
        c,
        mixers,
        embedding_scale=c.hidden_size**0.5,
        norm_offset=1.0,
        feedforward_norms=True,
        logit_softcap=c.final_logit_softcapping,
    )
