"""Qwen3.5 and Qwen3.6: Qwen3-Next's layers, dense or with experts, behind Qwen3-VL's tower."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from tandem.core.model_config import text_settings
from tandem.models.architecture import Architecture
from tandem.models.families import qwen3_vl
from tandem.models.families.qwen3_moe import EXPERT_COUNT
from tandem.models.families.qwen3_next import Qwen3NextConfig, build_architecture
from tandem.models.specs.stored_layout import Fused

_FUSED = (Fused("in_proj_qkv", ("in_proj_q", "in_proj_k", "in_proj_v")),)
_MROPE_SECTION = (11, 11, 10)


class DenseConfig(Qwen3NextConfig):
    num_key_value_heads: PositiveInt = 4
    num_experts: Literal[0] = 0


class MoeConfig(Qwen3NextConfig):
    intermediate_size: PositiveInt = 512  # no layer is dense, so config.json states none
    num_experts: NonNegativeInt = Field(256, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: Literal[True] = True


def describe_text(settings: dict[str, Any]) -> Architecture:
    return build_architecture(DenseConfig.parse(settings, "config.json"), _FUSED)


def describe_moe_text(settings: dict[str, Any]) -> Architecture:
    return build_architecture(MoeConfig.parse(settings, "config.json"), _FUSED)


def describe(settings: dict[str, Any], image_config: dict[str, Any]) -> Architecture:
    return _add_tower(describe_text(text_settings(settings)), settings, image_config)


def describe_moe(settings: dict[str, Any], image_config: dict[str, Any]) -> Architecture:
    return _add_tower(describe_moe_text(text_settings(settings)), settings, image_config)


def _add_tower(
    model: Architecture, settings: dict[str, Any], image_config: dict[str, Any]
) -> Architecture:
    return qwen3_vl.add_tower(model, settings, image_config, _MROPE_SECTION, has_deepstack=False)
