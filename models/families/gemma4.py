"""Gemma 4: wider heads in the layers with full attention, and experts beside the dense MLP.

Its norms add nothing to their weights, its scores are not scaled, and its values are normed.
"""

from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, ConfigDict, Field, NonNegativeInt, PositiveInt

from tandem.core.errors import TandemError
from tandem.core.json_types import JsonObject
from tandem.core.model_config import ModelFile, text_settings
from tandem.models.architecture import Architecture
from tandem.models.families.gemma2 import GemmaConfig, build_architecture
from tandem.models.layer_types import FULL, SLIDING, full_every, windowed_mixers
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.feed_forward import MoESpec
from tandem.models.specs.stored_layout import StoredLayout
from tandem.models.vision import gemma4

_ROPE: JsonObject = {
    SLIDING: {"rope_theta": 10000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}
_STORED = StoredLayout(
    renames={"moe.experts": "experts", "experts": "experts"},
    unused=("model.audio_tower.", "model.embed_audio."),
)


class _Heads(ModelFile):
    model_config = ConfigDict(extra="forbid")

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4Config(GemmaConfig):
    rope_layer_types = (FULL, SLIDING)

    vocab_size: PositiveInt = 262144
    num_hidden_layers: PositiveInt = 30
    rope_parameters: JsonObject = _ROPE
    sliding_window: NonNegativeInt = 512
    attention_k_eq_v: bool = False
    # The published files have the first two. transformers turns them into the third.
    global_head_dim: PositiveInt = Field(512, exclude=True)
    num_global_key_value_heads: PositiveInt | None = Field(None, exclude=True)
    per_layer_config: dict[int, _Heads] | None = Field(None, exclude=True)
    attn_logit_softcapping: Literal[0] = 0
    use_bidirectional_attention: Literal["vision", False] = False
    hidden_size_per_layer_input: NonNegativeInt = 256
    num_kv_shared_layers: NonNegativeInt = 0
    enable_moe_block: bool = False
    num_experts: NonNegativeInt = 0
    top_k_experts: NonNegativeInt = 0
    moe_intermediate_size: NonNegativeInt = Field(
        0, validation_alias=AliasChoices("moe_intermediate_size", "expert_intermediate_size")
    )


def describe_text(settings: dict[str, Any], has_pictures: bool = False) -> Architecture:
    c = Gemma4Config.parse(settings, "config.json")
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if value := getattr(c, key):
            raise TandemError(
                f"config.json: {key} {value} is not supported; Tandem serves the larger Gemma 4 "
                "models, which have no per-layer embeddings and share no layer's KV"
            )
    types = [*(c.layer_types or full_every(6, c))[:-1], FULL]  # as transformers insists
    full, sliding = (_attention(c, types, layer_type) for layer_type in (FULL, SLIDING))
    sees_ahead = has_pictures and c.use_bidirectional_attention == "vision"
    sliding = replace(sliding, bidirectional_pictures=sees_ahead)
    model = build_architecture(c, windowed_mixers(types, c, c.sliding_window, full, sliding))
    return replace(model, norm_offset=0.0, layer_scalar=True, experts=_experts(c), stored=_STORED)


def describe(settings: dict[str, Any], image_config: dict[str, Any]) -> Architecture:
    tower = gemma4.describe(settings, image_config)
    return replace(describe_text(text_settings(settings), has_pictures=bool(tower)), tower=tower)


def _attention(c: Gemma4Config, types: list[str], layer_type: str) -> AttentionSpec:
    heads = _heads(c, types, layer_type)
    return replace(
        AttentionSpec.of(c, layer_type),
        kv_heads=heads.num_key_value_heads or c.kv_heads,
        head_size=heads.head_dim or c.head_size,
        qkv_bias=c.attention_bias,
        output_bias=c.attention_bias,
        qk_norm=True,
        value_norm=True,
        keys_as_values=c.attention_k_eq_v and layer_type == FULL,
        scale=1.0,
    )


def _heads(c: Gemma4Config, types: list[str], layer_type: str) -> _Heads:
    """How the layers of one type differ from the config's own sizes."""
    if c.per_layer_config is None:
        kv_heads = c.num_global_key_value_heads if c.attention_k_eq_v else None
        wide = _Heads(head_dim=c.global_head_dim, num_key_value_heads=kv_heads)
        return wide if layer_type == FULL else _Heads()
    layers = (layer for layer, each in enumerate(types) if each == layer_type)
    found = {c.per_layer_config.get(layer, _Heads()) for layer in layers}
    if len(found) > 1:
        raise TandemError(
            f"config.json: a per_layer_config that differs among {layer_type} layers "
            "is not supported"
        )
    return next(iter(found), _Heads())


def _experts(c: Gemma4Config) -> MoESpec | None:
    if not c.enable_moe_block:
        return None
    for key in ("num_experts", "top_k_experts", "moe_intermediate_size"):
        if not getattr(c, key):
            raise TandemError(f"config.json: enable_moe_block needs {key}")
    return MoESpec(
        tuple(range(c.num_hidden_layers)),
        count=c.num_experts,
        top_k=c.top_k_experts,
        size=c.moe_intermediate_size,
        min_score_sum=0.0,
        router="router.proj",
        beside_mlp=True,
    )
