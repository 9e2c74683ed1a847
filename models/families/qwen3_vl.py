"""Qwen3-VL: Qwen3, dense or with experts, with M-RoPE and a tower that feeds several layers."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from tandem.core.model_config import ModelFile, text_settings
from tandem.models.architecture import Architecture
from tandem.models.families.qwen3 import Qwen3Config
from tandem.models.families.qwen3_moe import EXPERT_COUNT, Qwen3MoeConfig
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.stored_layout import StoredLayout
from tandem.models.vision import qwen3_vl

_Sections = tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]  # time, height and width


class DenseConfig(Qwen3Config):
    max_position_embeddings: PositiveInt = 128000
    rope_theta: PositiveFloat = 500000.0


class MoeConfig(Qwen3MoeConfig):
    num_key_value_heads: PositiveInt = 16
    max_position_embeddings: PositiveInt = 128000
    rope_theta: PositiveFloat = 500000.0
    num_experts: NonNegativeInt = Field(60, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1408
    norm_topk_prob: Literal[True] = True


class _Mrope(ModelFile):
    mrope_section: _Sections | None = None
    mrope_interleaved: Literal[True] = True


def describe(settings: dict[str, Any], image_config: dict[str, Any]) -> Architecture:
    c = DenseConfig.parse(text_settings(settings), "config.json")
    return add_tower(Architecture(c, (c.attention(),)), settings, image_config)


def describe_moe(settings: dict[str, Any], image_config: dict[str, Any]) -> Architecture:
    c = MoeConfig.parse(text_settings(settings), "config.json")
    stored = StoredLayout(transposed_experts=True)
    model = Architecture(c, (c.attention(),), experts=c.experts(), stored=stored)
    return add_tower(model, settings, image_config)


def add_tower(
    model: Architecture,
    settings: dict[str, Any],
    image_config: dict[str, Any],
    default_sections: _Sections = (24, 20, 20),
    has_deepstack: bool = True,
) -> Architecture:
    c = model.config
    given = _Mrope.parse(c.rope_parameters | c.rope_scaling, "config.json")
    sections = given.mrope_section or default_sections
    mixers = tuple(
        replace(mixer, mrope_section=sections) if isinstance(mixer, AttentionSpec) else mixer
        for mixer in model.mixers
    )
    tower = qwen3_vl.describe(settings, image_config, c.hidden_size, has_deepstack)
    return replace(model, mixers=mixers, tower=tower)
