"""The config.json of an EAGLE-3 head, as SafeAILab's EAGLE, SpecForge, NVIDIA's Model Optimizer or
Red Hat's speculators saves it. The last nests the layer's settings, and the others do not."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from tandem.core.errors import TandemError, short_repr
from tandem.core.model_config import ModelFile
from tandem.models.architecture import Architecture
from tandem.models.config_keys import refuse_unread_keys
from tandem.models.eagle3_spec import Eagle3Spec
from tandem.models.families.llama import LlamaConfig
from tandem.models.layer_types import FULL, SLIDING
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.latent_attention import MLASpec

_LAYER_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe")  # only their tensors tell them apart
_AUX_KEY = "eagle_aux_hidden_state_layer_ids"


class _LayerConfig(LlamaConfig):
    layer_types: tuple[str, ...] = ()
    sliding_window: NonNegativeInt = 0


class _HeadConfig(ModelFile):
    """Each key may be at the top, or in `eagle_config`."""

    speculators_model_type: Literal["eagle3"] = "eagle3"
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] = ()
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    # NVIDIA's switches, whose other values make other kinds of head.
    use_aux_hidden_state: Literal[True] = True
    use_input_layernorm_in_first_layer: Literal[True] = True
    use_last_layernorm: Literal[True] = True
    use_mtp_layernorm: Literal[False] = False
    parallel_draft_step: Literal[1] = 1


def is_head(settings: dict[str, Any]) -> bool:
    is_plain = "draft_vocab_size" in settings and settings.get("num_hidden_layers") == 1
    return is_plain or settings.get("speculators_model_type") == "eagle3"


def describe(settings: dict[str, Any], target: Architecture) -> Eagle3Spec:
    """It guesses which optional tensors the head has. Its files decide, once they are opened."""
    nested = _section(settings, "eagle_config")
    head = _HeadConfig.parse(settings | nested, "config.json")
    decoder = _describe_layer(_section(settings, "transformer_layer_config") or settings)
    own, model = decoder.config, target.config
    unsupported = {
        "a quantized head": bool(settings.get("quantization_config") or own.quantization_config),
        "a head with both norm_before_fc and fc_norm": head.norm_before_fc and head.fc_norm,
        "a head for a model with latent attention": any(
            isinstance(mixer, MLASpec) for mixer in target.mixers
        ),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise TandemError(f"{feature} is not supported")
    sizes = {
        "a hidden_size": (head.target_hidden_size or own.hidden_size, model.hidden_size),
        "a vocab_size": (own.vocab_size, model.vocab_size),
    }
    for name, (expected, found) in sizes.items():
        if expected != found:
            raise TandemError(
                f"it was made for {name} of {expected:,}, but the model's is {found:,}; use the "
                "head that was trained for this model"
            )
    return Eagle3Spec(
        decoder,
        model.hidden_size,
        _aux_layers(settings, nested, model.num_hidden_layers),
        head.draft_vocab_size or own.vocab_size,
        norm_before_residual=head.norm_before_residual,
        norm_before_fc=head.norm_before_fc,
        fc_norm=head.fc_norm,
        norm_output=head.norm_output,
        has_embedding=own.hidden_size != model.hidden_size,
    )


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := settings.get(key) or {}, dict):
        raise TandemError(f"config.json: {key} must be an object")
    return {name: value for name, value in section.items() if value is not None}


def _describe_layer(settings: dict[str, Any]) -> Architecture:
    settings = {"model_type": "llama"} | settings
    if settings["model_type"] not in _LAYER_TYPES:
        raise TandemError(
            f"config.json: a head of model_type {short_repr(settings['model_type'])} is not "
            f"supported; these are: {', '.join(_LAYER_TYPES)}"
        )
    c = _LayerConfig.parse(settings, "config.json")
    if c.num_hidden_layers != 1:
        raise TandemError(
            f"config.json: num_hidden_layers is {c.num_hidden_layers}, but only a head of one "
            "layer is supported"
        )
    kind = c.layer_types[0] if c.layer_types else SLIDING if c.use_sliding_window else FULL
    if kind not in (FULL, SLIDING):
        raise TandemError(f"config.json: the layer type {short_repr(kind)} is not supported")
    attention = replace(AttentionSpec.of(c), window=c.sliding_window * (kind == SLIDING))
    decoder = Architecture(c.model_copy(update={"use_sliding_window": False}), (attention,))
    refuse_unread_keys(settings, decoder)
    return decoder


def _aux_layers(top: dict[str, Any], nested: dict[str, Any], layers: int) -> tuple[int, ...]:
    """The same key counts in two ways. In `eagle_config` it names the layers whose outputs are
    read, and at the top those whose inputs are. The head gets them in the order that they run."""
    inputs, outputs = (
        sorted(_HeadConfig.parse(part, "config.json").eagle_aux_hidden_state_layer_ids)
        for part in ({_AUX_KEY: top.get(_AUX_KEY)}, nested)
    )
    after_outputs = [layer + 1 for layer in outputs]
    if inputs and outputs and inputs != after_outputs:
        raise TandemError(
            f"config.json: {_AUX_KEY} names the inputs of layers {inputs} at the top, but the "
            f"outputs of {outputs} in eagle_config; keep the one that the head was trained with"
        )
    chosen = inputs or after_outputs or sorted([2, layers // 2, layers - 3])
    if len(set(chosen)) < len(chosen) or min(chosen + outputs) < 0 or chosen[-1] > layers:
        subject = _AUX_KEY if inputs or outputs else f"without {_AUX_KEY}, the default"
        raise TandemError(
            f"config.json: {subject} is {inputs or outputs or chosen}, which are not different "
            f"layers among the model's {layers}"
        )
    return tuple(chosen)
