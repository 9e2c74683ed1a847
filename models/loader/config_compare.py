"""Whether two config.json files describe the same network, however each was saved."""

import hashlib
import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from tandem.core.errors import TandemError, short_repr
from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.rope import RopeConfig
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.latent_attention import MLASpec
from tandem.models.specs.mixer import MixerSpec

# These are compared through RopeConfig, which holds their effect on the arithmetic.
_POSITION_KEYS = {
    "max_position_embeddings",
    "original_max_position_embeddings",
    "rope_parameters",
    "rope_scaling",
}
# Their frequencies do not depend on any length.
_UNBOUNDED_ROPES = ("default", "linear", "proportional")
_ENGINES_CHOICE = "uses_long_factor"  # follows from --max-model-len, and not from config.json
# An error does not name these, since tools differ in how they save them: transformers writes an end
# of -1 as the last index, and spells out the layer_types that a pattern implies.
_LAYER_KEYS = {
    "decoder_sparse_step",
    "full_attention_interval",
    "layer_types",
    "mlp_only_layers",
    "moe_layer_end_index",
    "moe_layer_interval",
    "moe_layer_start_index",
    "per_layer_config",
    "rope_local_base_freq",
    "sliding_window_pattern",
}


def require_same_architecture(found: Architecture, expected: Architecture, path: Path) -> None:
    """A family's own keys count by their effect alone, but an error names one if it can."""
    if _effective_settings(found) != _effective_settings(expected):
        new, running = (_stated_settings(a) | _effective_settings(a) for a in (found, expected))
        name = next(name for name in running | new if new.get(name) != running.get(name))
        raise TandemError(
            f"{path} is not the one that Tandem started with: {name} is "
            f"{short_repr(new.get(name))} and not {short_repr(running.get(name))}"
        )
    if matrix := _find_other_format(found, expected):
        raise TandemError(
            f"{path} is not the one that Tandem started with: its quantization_config gives "
            f"{matrix} another format; quantize the model as before, or start Tandem anew"
        )


def _find_other_format(found: Architecture, expected: Architecture) -> str | None:
    """Makers also save their version and how they calibrated, which may differ."""
    new, running = found.quantization, expected.quantization
    if new and running and found.config.quantization_config != expected.config.quantization_config:
        for name in expected.weight_shapes():
            if new.layer_method(name) != running.layer_method(name):
                return name
    return None


def architecture_digest(architecture: Architecture) -> str:
    """A hash of the values that the layers read. Those at their defaults are left out, so that it
    stays the same when a later version adds a field."""
    values = _canonical_fields(architecture)
    values["mixers"] = _canonical(mixers := _each_layers_mixer(architecture))
    if len(set(mixers)) == 1:
        del values["mixers"]
        values |= _lone_mixer(mixers[0], architecture.config)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _each_layers_mixer(architecture: Architecture) -> tuple[MixerSpec, ...]:
    """An MTP head's too. It is the same for a pattern and for the list that the pattern implies."""
    return tuple(map(architecture.mixer_in, range(architecture.config.num_hidden_layers + 1)))


def _lone_mixer(mixer: MixerSpec, config: ModelConfig) -> dict[str, object]:
    """What it adds to the config, in the form that releases hash."""
    implied = _canonical_fields(AttentionSpec.of(config))
    own = {name: v for name, v in _canonical_fields(mixer).items() if implied.get(name) != v}
    if not isinstance(mixer, MLASpec):
        return own
    latent = {n: v for n, v in own.items() if n not in ("rope_dim", "bias", "interleaved")}
    flags = {"qkv_bias": mixer.bias, "output_bias": mixer.bias, "interleaved": mixer.interleaved}
    return {"latent": latent | {"eps": mixer.eps}} | {n: 1.0 for n, on in flags.items() if on}


def _canonical_fields(spec: Any) -> dict[str, object]:
    pairs = ((f, getattr(spec, f.name)) for f in fields(spec) if f.compare)
    return {f.name: _canonical(v) for f, v in pairs if v != f.default}


def _canonical(value: object) -> object:
    if isinstance(value, ModelConfig):  # a family's own keys act through the Architecture
        shared = {n: f.default for n, f in ModelConfig.model_fields.items()}
        own = {
            n: getattr(value, n) for n, default in shared.items() if getattr(value, n) != default
        }
        rope = _rope_and_heads(value, exclude_defaults=True)
        return {n: _canonical(v) for n, v in own.items() if n not in _POSITION_KEYS} | rope
    if isinstance(value, RopeConfig):
        return _rope_settings(value, exclude_defaults=True)
    if is_dataclass(value):
        return _canonical_fields(value)
    if isinstance(value, tuple):
        return [*map(_canonical, value)]
    return float(value) if isinstance(value, int) else value  # since 1 equals 1.0


def _rope_and_heads(config: ModelConfig, exclude_defaults: bool = False) -> dict[str, object]:
    """The settings that config.json can state in several ways, each in one way."""
    heads = {"num_key_value_heads": config.kv_heads, "head_dim": config.head_size}
    return _rope_settings(RopeConfig.of(config), exclude_defaults) | heads


def _rope_settings(rope: RopeConfig, exclude_defaults: bool) -> dict[str, object]:
    unused = {"original_max_position_embeddings"} if rope.rope_type in _UNBOUNDED_ROPES else set()
    return rope.model_dump(exclude=unused, exclude_defaults=exclude_defaults)


def _stated_settings(architecture: Architecture) -> dict[str, object]:
    return architecture.config.model_dump(
        exclude=_POSITION_KEYS | _LAYER_KEYS | {"quantization_config"}
    )


def _effective_settings(architecture: Architecture) -> dict[str, object]:
    """All that the layers read, by names for an error."""
    config, experts = architecture.config, architecture.experts
    stated = _stated_settings(architecture)
    settings = {name: stated[name] for name in ModelConfig.model_fields if name in stated}
    settings["quant_method"] = architecture.quantization and architecture.quantization.name
    settings |= _rope_and_heads(config)
    settings["the list of layers with experts"] = experts.layers if experts else ()
    traits = (f.name for f in fields(architecture) if f.compare)
    settings |= {n: getattr(architecture, n) for n in traits if n not in ("config", "mixers")}
    for layer, mixer in enumerate(_each_layers_mixer(architecture)):
        own = {"module": mixer.module} | _mixer_settings(mixer)
        settings |= {f"layer {layer}'s {name}": value for name, value in own.items()}
    return {name: value for name, value in settings.items() if not name.endswith(_ENGINES_CHOICE)}


def _mixer_settings(mixer: Any) -> dict[str, object]:
    settings: dict[str, object] = {}
    for name in (f.name for f in fields(mixer) if f.compare):
        value = getattr(mixer, name)
        is_rope = isinstance(value, RopeConfig)
        settings |= _rope_settings(value, exclude_defaults=False) if is_rope else {name: value}
    return settings
