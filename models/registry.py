"""Maps a config.json's model_type to its family. A new family is registered here."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tandem.core.errors import TandemError, short_repr
from tandem.core.model_config import image_settings, text_settings
from tandem.core.model_files import read_config
from tandem.models.architecture import Architecture
from tandem.models.assistant_spec import AssistantSpec
from tandem.models.config_keys import ignored_key_notices, refuse_unread_keys
from tandem.models.eagle3_spec import Eagle3Spec
from tandem.models.families import (
    deepseek_v3,
    eagle3,
    ernie4_5,
    ernie4_5_moe,
    ernie4_5_vl,
    gemma2,
    gemma3,
    gemma4,
    gemma4_assistant,
    gemma4_unified,
    glm4_moe,
    gpt_oss,
    idefics3,
    llama,
    minimax_m2,
    mistral,
    mixtral,
    pangu_ultra_moe,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
)
from tandem.models.missing_features import find_missing_feature

_FAMILIES: dict[str, Callable[[dict[str, Any]], Architecture]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "ministral": mistral.describe,
    "mixtral": mixtral.describe,
    "phi3": phi3.describe,
    "gemma2": gemma2.describe,
    "gemma3_text": gemma3.describe_text,
    "gemma4_text": gemma4.describe_text,
    "gemma4_unified_text": gemma4_unified.describe_text,
    "gpt_oss": gpt_oss.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3_moe.describe,
    "qwen3_next": qwen3_next.describe,
    "qwen3_5_text": qwen3_5.describe_text,
    "qwen3_5_moe_text": qwen3_5.describe_moe_text,
    "ernie4_5": ernie4_5.describe,
    "ernie4_5_moe": ernie4_5_moe.describe,
    "deepseek_v3": deepseek_v3.describe,
    "kimi_k2": deepseek_v3.describe,
    "glm4_moe": glm4_moe.describe,
    "minimax_m2": minimax_m2.describe,
    "pangu_ultra_moe": pangu_ultra_moe.describe,
}
_VISION_FAMILIES = {
    "ernie4_5_vl_moe": ernie4_5_vl.describe,
    "ernie4_5_moe_vl": ernie4_5_vl.describe,
    "idefics3": idefics3.describe,
    "gemma3": gemma3.describe,
    "gemma4": gemma4.describe,
    "gemma4_unified": gemma4_unified.describe,
    "qwen3_vl": qwen3_vl.describe,
    "qwen3_vl_moe": qwen3_vl.describe_moe,
    "qwen3_5": qwen3_5.describe,
    "qwen3_5_moe": qwen3_5.describe_moe,
}
MODEL_TYPES = (*_FAMILIES, *_VISION_FAMILIES)
_NOT_A_GENERATOR = re.compile("Classification|QuestionAnswering|MaskedLM|Reward|ForScore")
_GENERATOR = re.compile("CausalLM|ConditionalGeneration|LMHead")


def read_architecture(folder: Path, overrides: Mapping[str, Any] | None = None) -> Architecture:
    """Needs only config.json. A tower's image settings have defaults."""
    path, settings = folder / "config.json", read_config(folder, overrides)
    _require_generator(settings, path)
    family = _supported_family(settings, path)
    if family in _VISION_FAMILIES:
        architecture = _VISION_FAMILIES[family](settings, image_settings(folder))
    else:
        architecture = _FAMILIES[family](settings)
    refuse_unread_keys(settings, architecture)
    return architecture


def read_assistant(location: Path, target: Architecture) -> AssistantSpec | None:
    """None unless it is a folder whose config.json describes an assistant."""
    if not (location / "config.json").is_file():
        return None
    settings = read_config(location)
    if eagle3.is_head(settings):
        raise TandemError("it is an EAGLE-3 head; use --speculative eagle3")
    if str(settings.get("model_type")) not in gemma4_assistant.CONFIGS:
        return None
    assistant = gemma4_assistant.describe(settings, target)
    refuse_unread_keys(settings, assistant.decoder)
    return assistant


def read_eagle3(folder: Path, target: Architecture) -> Eagle3Spec:
    return eagle3.describe(read_config(folder), target)


def config_notices(folder: Path, overrides: Mapping[str, Any] | None = None) -> list[str]:
    """About keys that would change another family's arithmetic."""
    return ignored_key_notices(read_config(folder, overrides), read_architecture(folder, overrides))


def _supported_family(settings: dict[str, Any], path: Path) -> str:
    if eagle3.is_head(settings):
        raise TandemError(
            f"{path} describes an EAGLE-3 head, which cannot generate alone; serve the model that "
            "it drafts for, with --speculative eagle3 and this head as --mtp-weights"
        )
    family = settings.get("model_type")
    if isinstance(family, str) and family in MODEL_TYPES:
        return family
    subject = f"{path}: model_type {short_repr(family)}"
    if str(family) in gemma4_assistant.CONFIGS:
        raise TandemError(
            f"{subject} is a draft model, which cannot generate alone; serve the model that it "
            "drafts for, with --speculative mtp and this folder as --mtp-weights"
        )
    if feature := find_missing_feature(settings):
        raise TandemError(f"{subject} is not supported: Tandem does not implement {feature}")
    raise TandemError(f"{subject} is not supported; these are: {', '.join(MODEL_TYPES)}")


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
