"""ERNIE-4.5-VL: ERNIE-4.5 with a tower, a second set of experts for pictures, and M-RoPE.

transformers nests the decoder's settings. Baidu's config is flat, and has pairs of values, for text
and for pictures.
"""

from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt

from tandem.core.errors import TandemError
from tandem.core.model_config import ModelFile, text_settings
from tandem.models.architecture import Architecture
from tandem.models.families import ernie4_5_moe
from tandem.models.specs.attention import AttentionSpec
from tandem.models.vision import ernie

_Value = TypeVar("_Value")
_Pair = Annotated[
    tuple[_Value, _Value], BeforeValidator(lambda x: (x, x) if isinstance(x, int) else x)
]


class _ModalityConfig(ModelFile):
    moe_intermediate_size: _Pair[PositiveInt] = (1536, 512)
    moe_num_experts: _Pair[PositiveInt] = (64, 64)
    moe_layer_start_index: _Pair[int] = (1, 1)
    moe_layer_end_index: _Pair[int] = (-1, -1)
    mlp_layer_types: list[Literal["dense", "sparse"]] = []
    freq_allocation: NonNegativeInt = 20
    rope_3d: bool = True


class _MropeConfig(ModelFile):
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None


def describe(settings: dict[str, Any], image_config: dict[str, Any]) -> Architecture:
    text = text_settings(settings)
    modalities = _ModalityConfig.parse(text, "config.json")
    pairs = {name: pair for name, pair in modalities if isinstance(pair, tuple)}
    model, vision = (
        ernie4_5_moe.describe(text | {name: pair[index] for name, pair in pairs.items()})
        for index in range(2)
    )
    if not model.experts or not vision.experts:
        raise TandemError("config.json: ERNIE-4.5-VL with no layer of experts is not supported")
    if (model.experts.layers, model.experts.count) != (vision.experts.layers, vision.experts.count):
        raise TandemError("config.json: text and vision experts must agree in layers and number")
    sparse = tuple(
        layer for layer, kind in enumerate(modalities.mlp_layer_types) if kind == "sparse"
    )
    bias = model.experts.bias
    experts = replace(
        model.experts,
        layers=sparse if modalities.mlp_layer_types else model.experts.layers,
        bias=bias and (bias[0], (2, model.experts.count)),
        vision_size=vision.experts.size,
    )
    tower, spatial_pairs = ernie.describe(settings, image_config), _spatial_pairs(model, modalities)
    [attention] = model.mixers
    assert isinstance(attention, AttentionSpec)
    attention = replace(attention, spatial_pairs=spatial_pairs)
    return replace(model, mixers=(attention,), experts=experts, tower=tower)


def _spatial_pairs(model: Architecture, modalities: _ModalityConfig) -> int:
    if not modalities.rope_3d:
        return 0
    config, pairs = model.config, model.config.head_size // 2
    given = _MropeConfig.parse(config.rope_scaling or config.rope_parameters, "config.json")
    per_axis = (pairs - modalities.freq_allocation) // 2
    sections = given.mrope_section or (per_axis, per_axis, modalities.freq_allocation)
    if sections[0] != sections[1] or sum(sections) != pairs or sections[0] < 1:
        raise TandemError(
            f"config.json: mrope_section or freq_allocation gives {list(sections)} pairs to "
            f"height, width and time, but they must add up to {pairs}, with the first two equal"
        )
    return 2 * sections[0]
