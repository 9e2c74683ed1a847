"""Gemma 4: wider heads in the layers with full attention, and experts beside the dense MLP.

Its norms add nothing to their weights, its scores are not scaled, and its values are normed. The
small models have per-layer embeddings, and their last layers read the KV of earlier ones.
"""

from dataclasses import replace
from itertools import cycle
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
from tandem.models.specs.mixer import MixerSpec
from tandem.models.specs.per_layer_embedding import PerLayerEmbeddingSpec
from tandem.models.specs.stored_layout import StoredLayout
from tandem.models.vision import gemma4

_ROPE: JsonObject = {
    SLIDING: {"rope_theta": 10000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}
_STORED = StoredLayout(
    renames={"moe.experts": "experts", "experts": "experts"},
    unused=("model.audio_tower.", "model.embed_audio."),
    may_be_infinite=gemma4.BOUNDS,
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
    vocab_size_per_layer_input: NonNegativeInt = 262144
    use_double_wide_mlp: bool = False
    pad_token_id: int | None = Field(0, exclude=True)
    enable_moe_block: bool = False
    num_experts: NonNegativeInt = 0
    top_k_experts: NonNegativeInt = 0
    moe_intermediate_size: NonNegativeInt = Field(
        0, validation_alias=AliasChoices("moe_intermediate_size", "expert_intermediate_size")
    )


def describe_text(settings: dict[str, Any], has_pictures: bool = False) -> Architecture:
    return describe_config(Gemma4Config.parse(settings, "config.json"), has_pictures)


def describe_config(c: Gemma4Config, has_pictures: bool = False) -> Architecture:
    sharing = range(_first_sharing_layer(c), c.num_hidden_layers)
    model = describe_layers(c, kv_layers(c), sharing, has_pictures)
    if not sharing:
        return model
    head = _attention(c, _layer_types(c), FULL)  # a trained one has its own KV
    return replace(model, mixers=(*model.mixers, head))


def kv_layers(c: Gemma4Config) -> dict[str, int]:
    """Of each type, the last layer that has its own KV."""
    owners = _layer_types(c)[: _first_sharing_layer(c)]
    return {layer_type: layer for layer, layer_type in enumerate(owners)}


def describe_layers(
    c: Gemma4Config, owners: dict[str, int], sharing: range, has_pictures: bool = False
) -> Architecture:
    """The `sharing` layers read the cache of the owner of their type."""
    types = _layer_types(c)
    full, sliding = (_attention(c, types, layer_type) for layer_type in (FULL, SLIDING))
    sees_ahead = has_pictures and c.use_bidirectional_attention == "vision"
    sliding = replace(sliding, bidirectional_pictures=sees_ahead)
    mixers = windowed_mixers(types, c, c.sliding_window, full, sliding)
    if sharing:
        if lacking := set(types[sharing.start :]) - set(owners):
            raise TandemError(
                f"config.json: with this num_kv_shared_layers, no {min(lacking)} layer "
                "has KV of its own for the others to read"
            )
        mixers = tuple(
            _reading(mixer, owners[layer_type]) if layer in sharing else mixer
            for layer, (layer_type, mixer) in enumerate(zip(types, cycle(mixers)))
        )
    if c.use_double_wide_mlp and sharing and c.enable_moe_block:
        raise TandemError("config.json: use_double_wide_mlp with enable_moe_block is not supported")
    # Some checkpoints hold the projections that these layers do not use.
    unread = (f"model.layers.{i}.self_attn.{name}_" for i in sharing for name in "kv")
    return replace(
        build_architecture(c, mixers),
        norm_offset=0.0,
        layer_scalar=True,
        has_assistant=True,
        experts=_experts(c),
        per_layer_embedding=_per_layer_embedding(c, has_pictures),
        double_mlp_layers=tuple(sharing) if c.use_double_wide_mlp else (),
        stored=replace(_STORED, unused=(*_STORED.unused, *unread)),
    )


def describe(settings: dict[str, Any], image_config: dict[str, Any]) -> Architecture:
    tower = gemma4.describe(settings, image_config)
    return replace(describe_text(text_settings(settings), has_pictures=bool(tower)), tower=tower)


def _first_sharing_layer(c: Gemma4Config) -> int:
    return max(c.num_hidden_layers - c.num_kv_shared_layers, 0)


def _layer_types(c: Gemma4Config) -> list[str]:
    return [*(c.layer_types or full_every(6, c))[:-1], FULL]  # as transformers insists


def _reading(mixer: MixerSpec, layer: int) -> MixerSpec:
    assert isinstance(mixer, AttentionSpec)
    return replace(mixer, kv_layer=layer)


def _per_layer_embedding(c: Gemma4Config, has_pictures: bool) -> PerLayerEmbeddingSpec | None:
    size, rows = c.hidden_size_per_layer_input, c.vocab_size_per_layer_input
    pad_id = c.pad_token_id if has_pictures else 0
    if not size:
        return None
    if rows < c.vocab_size:
        raise TandemError(
            f"config.json: vocab_size_per_layer_input {rows:,} is less than vocab_size "
            f"{c.vocab_size:,}, so some tokens would have no per-layer embedding"
        )
    if pad_id is None or not 0 <= pad_id < rows:
        raise TandemError(
            f"config.json: pad_token_id {pad_id} is no token, but pictures take its per-layer "
            "embedding"
        )
    return PerLayerEmbeddingSpec(size, rows, size**0.5, pad_id)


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
