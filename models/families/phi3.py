"""Phi-3 and Phi-4: Llama with fused projections, and a window, long RoPE or partial RoPE."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.layer_types import with_window
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.stored_layout import Fused, StoredLayout

_STORED = StoredLayout(
    fused=(
        Fused("qkv_proj", ("q_proj", "k_proj", "v_proj")),
        Fused("gate_up_proj", ("gate_proj", "up_proj")),
    )
)


class Phi3Config(ModelConfig):
    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: NonNegativeInt = 0


def describe(settings: dict[str, Any]) -> Architecture:
    c = Phi3Config.parse(settings, "config.json")
    key = "rope_scaling" if c.rope_scaling else "rope_parameters"
    rope = getattr(c, key)
    if (rope.get("rope_type") or rope.get("type")) in ("longrope", "su", "yarn"):  # its old names
        original = settings.get("original_max_position_embeddings")
        stated = {"original_max_position_embeddings": original} if original else {}
        c = c.model_copy(update={key: rope | stated | {"rope_type": "longrope"}})
    attention = replace(AttentionSpec.of(c), partial_rope=True)
    return Architecture(c, (with_window(attention, c.sliding_window, c),), stored=_STORED)
