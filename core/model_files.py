"""A model's small files as the settings leave them. config.json is read here and nowhere else."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tandem.core.files import read_json
from tandem.core.generation_config import GenerationConfig
from tandem.core.model_config import FULL_ATTENTION, ModelConfig, end_tokens, text_settings

MODELOPT_CONFIG = "hf_quant_config.json"
_NESTED_CONFIGS = ("text_config", "vision_config")
_OUTER_KEYS = ("model_type", "architectures", *_NESTED_CONFIGS)
_ROPE_KEYS = {"rope_parameters", "rope_scaling", "rope_theta"}
_ROPE_TYPE_KEYS = {"rope_type", "type"}


@dataclass(frozen=True)
class ModelFiles:
    """All that turns text into a model's tokens and back."""

    folder: Path
    config: dict[str, Any]  # config.json, with its overrides
    tokenizer_folder: Path  # which also has the chat template
    generation: GenerationConfig
    reasoning_parser: str | None = None

    @classmethod
    def of(cls, folder: Path) -> "ModelFiles":
        """With no setting that overrides them."""
        return cls(folder, read_config(folder), folder, GenerationConfig.read(folder))

    @property
    def end_tokens(self) -> frozenset[int]:
        """Chat models often name their end-of-turn token in only one of their files."""
        path, parts = self.folder / "config.json", (self.config, text_settings(self.config))
        return self.generation.end_tokens.union(*(end_tokens(part, path) for part in parts))


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """As in vLLM, an override replaces its key's whole value, but one for a nested config is merged
    into it. An override for the decoder reaches it even if its settings are nested."""
    settings, overrides = _read_settings(folder), overrides or {}
    nested = {
        key: value
        for key, value in overrides.items()
        if key in _NESTED_CONFIGS
        and isinstance(value, dict)
        and isinstance(settings.get(key), dict)
    }
    flat = {key: value for key, value in overrides.items() if key not in nested}
    if isinstance(text := settings.get("text_config"), dict):
        inner = {key: value for key, value in flat.items() if key not in _OUTER_KEYS}
        settings["text_config"] = _override(text, inner)
    settings = _override(settings, flat)
    return settings | {key: _override(settings[key], nested[key], merges=True) for key in nested}


def _read_settings(folder: Path) -> dict[str, Any]:
    """config.json, with the `quantization_config` that older tools saved elsewhere."""
    settings = read_json(folder / "config.json")
    if settings.get("quantization_config") or text_settings(settings).get("quantization_config"):
        return settings
    compression = settings.get("compression_config")
    if isinstance(compression, dict) and compression.get("config_groups"):  # not sparsity alone
        return settings | {"quantization_config": compression}
    if modelopt := read_json(folder / MODELOPT_CONFIG):
        return settings | {"quantization_config": modelopt | {"quant_method": "modelopt"}}
    return settings


def unknown_keys(folder: Path, overrides: Mapping[str, Any]) -> list[str]:
    """The overrides that neither the file nor the families' shared settings have."""
    settings = read_config(folder)
    known = {*settings, *text_settings(settings), *ModelConfig.model_fields, "eos_token_id"}
    return [key for key in overrides if key not in known]


def _override(
    settings: dict[str, Any], overrides: dict[str, Any], merges: bool = False
) -> dict[str, Any]:
    """RoPE's settings have two spellings, and an override in one must not lose to the other."""
    if _ROPE_KEYS.isdisjoint(overrides):
        return settings | overrides
    older, newer = (_as_dict(settings.get(key)) for key in ("rope_scaling", "rope_parameters"))
    if FULL_ATTENTION in newer:
        return _override_by_layer_type(settings, overrides, merges)
    theta = older.get("rope_theta") or newer.get("rope_theta") or settings.get("rope_theta")
    rope: Any = {key: value for key, value in (older or newer).items() if key != "rope_theta"}
    if "rope_scaling" in overrides or "rope_parameters" in overrides:
        given = overrides.get("rope_scaling") or overrides.get("rope_parameters")
        is_partial = merges and isinstance(given, dict)
        if is_partial and not _ROPE_TYPE_KEYS.isdisjoint(_as_dict(given)):
            rope = {key: value for key, value in rope.items() if key not in _ROPE_TYPE_KEYS}
        rope = rope | given if is_partial else given
    theta = overrides.get("rope_theta") or theta
    rope = {"rope_theta": theta} | (rope or {}) if isinstance(rope, dict | None) else rope
    spelled = {"rope_scaling": None, "rope_parameters": rope, "rope_theta": theta}
    return settings | overrides | spelled


def _override_by_layer_type(
    settings: dict[str, Any], overrides: dict[str, Any], merges: bool
) -> dict[str, Any]:
    """For rope_parameters with an entry for each type of layer. An override that names no type is
    for full attention, as rope_scaling and rope_theta are in such a model's older files."""
    entries = dict(settings["rope_parameters"])
    given = _as_dict(overrides.get("rope_scaling") or overrides.get("rope_parameters"))
    changes = {name: {"rope_parameters": given[name]} for name in entries if name in given}
    plain = {key: value for key, value in overrides.items() if key in _ROPE_KEYS}
    for name, change in (changes or {FULL_ATTENTION: plain}).items():
        entry = _override({"rope_parameters": entries[name]}, change, merges)
        entries[name] = entry["rope_parameters"]
    return settings | overrides | {"rope_scaling": None, "rope_parameters": entries}


def _as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
