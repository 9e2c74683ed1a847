"""Gemma 4's assistant, which is that family's MTP head: a few narrow layers of the same kind.

All drafts of a step have the position of the row's last token. The target has yet to compute that
token, so they attend to the keys before it, within its window.
"""

from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from tandem.core.errors import TandemError
from tandem.core.model_config import ModelFile, text_settings
from tandem.models.architecture import Architecture
from tandem.models.assistant_spec import TOKEN_ORDER, AssistantSpec
from tandem.models.families.gemma4 import Gemma4Config, describe_layers, kv_layers
from tandem.models.families.gemma4_unified import UnifiedConfig
from tandem.models.specs.attention import AttentionSpec

CONFIGS = {"gemma4_assistant": Gemma4Config, "gemma4_unified_assistant": UnifiedConfig}


class _Config(ModelFile):
    text_config: dict[str, Any]
    backbone_hidden_size: PositiveInt = 1536
    use_ordered_embeddings: bool = False
    num_centroids: PositiveInt = 2048
    centroid_intermediate_top_k: PositiveInt = 32


def describe(settings: dict[str, Any], target: Architecture) -> AssistantSpec:
    if not isinstance(target.config, Gemma4Config):
        raise TandemError("it is a Gemma 4 assistant, which drafts only for a Gemma 4")
    own, c = _Config.parse(settings, "config.json"), target.config
    text = CONFIGS[settings["model_type"]].parse(text_settings(settings), "config.json")
    _require_equal("backbone_hidden_size", own.backbone_hidden_size, c.hidden_size)
    _require_equal("vocab_size", text.vocab_size, c.vocab_size)
    for key in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
        if getattr(text, key):
            raise TandemError(f"config.json: {key} is not supported in an assistant")
    if text.num_kv_shared_layers not in (0, text.num_hidden_layers):
        raise TandemError("config.json: num_kv_shared_layers must count all an assistant's layers")
    model = describe_layers(text, kv_layers(c), range(text.num_hidden_layers))
    decoder = replace(
        model,
        mixers=tuple(_reading(mixer, target) for mixer in model.mixers),
        logit_softcap=0.0,  # transformers applies none
        stored=replace(model.stored, unused=(*model.stored.unused, TOKEN_ORDER)),
    )
    if not own.use_ordered_embeddings:
        return AssistantSpec(decoder, c.hidden_size)
    clusters, kept = own.num_centroids, own.centroid_intermediate_top_k
    if c.vocab_size % clusters or kept > clusters:
        raise TandemError(
            f"config.json: num_centroids {clusters:,} must divide the vocab_size of "
            f"{c.vocab_size:,}, and be at least centroid_intermediate_top_k, which is {kept:,}"
        )
    return AssistantSpec(decoder, c.hidden_size, clusters, kept)


def _reading(mixer: object, target: Architecture) -> AttentionSpec:
    """It runs as the target's last computed token, which is one before the position of a draft."""
    assert isinstance(mixer, AttentionSpec) and mixer.kv_layer is not None
    owner = target.mixer_in(mixer.kv_layer)
    assert isinstance(owner, AttentionSpec)
    _require_equal("a layer's number of KV heads", mixer.kv_heads, owner.kv_heads)
    _require_equal("a layer's head_dim", mixer.head_size, owner.head_size)
    windows = [each for each in (mixer.window, owner.window) if each]
    return replace(mixer, window=max(min(windows) - 1, 1) if windows else 0, position_offset=1)


def _require_equal(name: str, own: int, targets: int) -> None:
    if own != targets:
        raise TandemError(
            f"{name} is {own:,} but the model's is {targets:,}; use the assistant that was made "
            "for this model"
        )
