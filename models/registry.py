"""Maps a config.json's model_type to its family. A new family is registered here."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tandem.core.errors import TandemError, short_repr
from tandem.core.model_config import image_settings, text_settings
from tandem.core.model_files import read_config
from tandem.models.architecture import Architecture
from tandem.models.families import (
    deepseek_v3,
    ernie4_5,
    ernie4_5_moe,
    ernie4_5_vl,
    idefics3,
    llama,
    pangu_ultra_moe,
    qwen2,
    qwen3,
    qwen3_moe,
)

_FAMILIES = {
    "llama": llama.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3_moe.describe,
    "ernie4_5": ernie4_5.describe,
    "ernie4_5_moe": ernie4_5_moe.describe,
    "deepseek_v3": deepseek_v3.describe,
    "pangu_ultra_moe": pangu_ultra_moe.describe,
}
_VISION_FAMILIES = {
    "ernie4_5_vl_moe": ernie4_5_vl.describe,
    "ernie4_5_moe_vl": ernie4_5_vl.describe,
    "idefics3": idefics3.describe,
}
_NOT_A_GENERATOR = re.compile("Classification|QuestionAnswering|MaskedLM|Reward|ForScore")
_GENERATOR = re.compile("CausalLM|ConditionalGeneration|LMHead")


def read_architecture(folder: Path, overrides: Mapping[str, Any] | None = None) -> Architecture:
    path = folder / "config.json"
    settings = read_config(folder, overrides)
    _require_generator(settings, path)
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES | _VISION_FAMILIES:
        raise TandemError(
            f"{path}: model_type {short_repr(family)} is not supported; "
            f"these are: {', '.join([*_FAMILIES, *_VISION_FAMILIES])}"
        )
    if family in _VISION_FAMILIES:
        return _VISION_FAMILIES[family](settings, image_settings(folder))
    return _FAMILIES[family](settings)


def names_a_generator(settings: dict[str, Any]) -> bool:
    """Whether config.json says that the model generates. A bare Qwen3Model may do anything."""
    return any(map(_GENERATOR.search, _class_names(settings)))


def _class_names(settings: dict[str, Any]) -> list[str]:
    classes = settings.get("architectures")
    return [*map(str, classes)] if isinstance(classes, list) else []


def _require_generator(settings: dict[str, Any], path: Path) -> None:
    """A classifier or an encoder with tied embeddings has all the weights that generating needs."""
    if any(part.get("is_causal") is False for part in (settings, text_settings(settings))):
        raise TandemError(
            f"{path}: is_causal is false, so tokens attend to later ones, as in an embedding "
            "model; Tandem serves only causal language models"
        )
    names = _class_names(settings)
    if names and all(map(_NOT_A_GENERATOR.search, names)):
        raise TandemError(
            f"{path}: architectures names {short_repr(names[0])}, which scores text and does not "
            "generate it; Tandem serves only causal language models"
        )
