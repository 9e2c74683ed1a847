"""What happens to a key of config.json that the model's family does not read.

Trainers leave all kinds of keys behind, so an unknown one passes. One that is known to change some
model's arithmetic passes in silence only with a value that describes what Tandem computes anyway.
With any other value it is refused, unless transformers ignores it too: then it gets a notice.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import AliasChoices

from tandem.core.errors import TandemError, short_repr
from tandem.core.model_config import ModelConfig, text_settings
from tandem.models.architecture import Architecture
from tandem.models.layer_types import FULL, SLIDING
from tandem.models.specs.attention import AttentionSpec

_Values = dict[str, tuple[object, ...]]  # by key, the values that change nothing, besides null
_OFF: tuple[object, ...] = (0, [], {})  # 0 equals false
_ONE: tuple[object, ...] = (1,)

# Switches that add tensors are missing here, since a checkpoint with unused tensors is refused.
_NEUTRAL: _Values = {
    # attention
    "alibi": _OFF,
    "attention_chunk_size": _OFF,
    "attention_value_scale": _ONE,
    "attn_logit_softcapping": _OFF,
    "clip_qkv": _OFF,
    "compression_ratio": _ONE,
    "dual_chunk_attention_config": _OFF,
    "index_topk": _OFF,
    "interleaved_sliding_window": _OFF,
    "key_multiplier": _ONE,
    "llama_4_scaling": _OFF,
    "no_rope_layer_interval": _OFF,
    "param_sink_number": _OFF,
    "position_embedding_type": ("rope", "rotary"),
    "rope_interleaved": _OFF,
    "rope_pct": _ONE,
    "rope_ratio": _ONE,
    "rotary_pct": _ONE,
    "sparse_attention_config": _OFF,
    "use_alibi": _OFF,
    "use_bidirectional_attention": _OFF,
    "use_dynamic_ntk": _OFF,
    "use_logn_attn": _OFF,
    # norms and the residual
    "apply_residual_connection_post_layernorm": _OFF,
    "layer_scale": _OFF,
    "parallel_attn": _OFF,
    "residual_multiplier": _ONE,
    "scale_depth": (),
    "use_parallel_residual": _OFF,
    "use_rmsnorm": _ONE,
    # feed-forward networks
    "activation_sparsity_pattern": _OFF,
    "moe_group_experts": _OFF,
    "swiglu_limit": _OFF,
    # the embedding and the logits
    "dim_model_base": (),
    "embedding_multiplier": _ONE,
    "final_logit_softcapping": _OFF,
    "lm_head_multiplier": _ONE,
    "logit_scale": _ONE,
    "logits_scaling": _ONE,
    "norm_head": _OFF,
    "output_multiplier_scale": _ONE,
    "scale_emb": _ONE,
    "scale_embedding": _OFF,
}
_NEUTRAL_IN_ROPE: _Values = {
    "alpha": _ONE,
    "apply_yarn_scaling": _ONE,
    "attn_factor": _ONE,
    "extrapolation_factor": _ONE,
    "llama_4_scaling_beta": _OFF,
    "long_mscale": (),
    "short_mscale": (),
}
# Of those, the keys that vLLM acts on, and where.
_APPLIED_BY_VLLM = {
    **dict.fromkeys(("apply_yarn_scaling", "attn_factor", "extrapolation_factor"), "with YaRN"),
    "dual_chunk_attention_config": "to Qwen's models",
}
# transformers acts on these whatever the model_type.
_ALWAYS_READ: _Values = {"per_layer_config": _OFF}
_ALWAYS_READ_IN_ROPE: _Values = {FULL: _OFF, SLIDING: _OFF}


def refuse_unread_keys(settings: dict[str, Any], architecture: Architecture) -> None:
    text, config = text_settings(settings), architecture.config
    family = f"model_type {settings['model_type']!r}"
    if unread := [*_unread(text, config, _ALWAYS_READ, _ALWAYS_READ_IN_ROPE)]:
        raise TandemError(f"config.json: {unread[0]} is not supported with {family}")
    if _has_own_code(settings) and (foreign := _foreign_keys(text, architecture)):
        raise TandemError(
            f"config.json: {foreign[0]} is not supported with {family}, and the code that "
            "auto_map names may act on it; if it does not, set it to null with --hf-overrides"
        )


def ignored_key_notices(settings: dict[str, Any], architecture: Architecture) -> list[str]:
    foreign = _foreign_keys(text_settings(settings), architecture)
    return [_notice(described, settings["model_type"]) for described in foreign]


def _notice(described: str, family: str) -> str:
    key = described.partition(" ")[0]
    start = f"config.json has {described}, which has no effect on model_type {family!r}"
    if key == "layer_types":  # transformers may fail on it
        return f"{start} with its other settings: all its layers are of one type."
    notice = f"{start}, here or in transformers."
    if where := _APPLIED_BY_VLLM.get(key):
        return f"{notice} vLLM applies it {where}, so answers will differ from vLLM's."
    return notice


def _has_own_code(settings: dict[str, Any]) -> bool:
    """Such code may read any key. Tandem does not run it."""
    classes = settings.get("auto_map")
    return isinstance(classes, dict) and any(name.startswith("AutoModel") for name in classes)


def _foreign_keys(text: dict[str, Any], architecture: Architecture) -> list[str]:
    neutral = _NEUTRAL | _values_in_effect(text, architecture)
    return [*_unread(text, architecture.config, neutral, _NEUTRAL_IN_ROPE)]


def _values_in_effect(text: dict[str, Any], architecture: Architecture) -> _Values:
    """Keys whose harmless value depends on the model."""
    c, experts = architecture.config, architecture.experts
    values: _Values = {
        "attention_multiplier": (c.head_size**-0.5,),
        "hidden_activation": (c.hidden_act,),
        "no_rope_layers": ([], [1] * c.num_hidden_layers),  # 1 is a layer that has RoPE
        "query_pre_attn_scalar": (c.head_size,),
        "rotary_dim": (c.head_size * c.partial_rotary_factor,),
        "use_gemma_norm": (architecture.norm_offset,),
    }
    if experts:
        values |= {
            "moe_gate_act": (experts.scoring,),
            "n_group": (0, experts.groups),
            "norm_topk_prob": (experts.min_score_sum is not None,),
            "routed_scaling_factor": (experts.scale,),
            "scoring_func": (experts.scoring,),
        }
    return values | _window_values(text, architecture)


def _window_values(text: dict[str, Any], architecture: Architecture) -> _Values:
    values: _Values = {}
    mixers, window = architecture.mixers, text.get("sliding_window")
    types = {SLIDING if isinstance(m, AttentionSpec) and m.window else FULL for m in mixers}
    if len(types) > 1:  # the family follows layer_types
        return values
    if FULL in types and isinstance(window, int) and text.get("use_sliding_window") is not False:
        if window >= architecture.config.max_position_embeddings:
            types.add(SLIDING)  # no context fills it, so the two types are the same
        elif window > 0:
            values["sliding_window"] = ()
    given = text.get("layer_types")
    if not (isinstance(given, list) and types.issuperset(map(str, given))):
        values["layer_types"] = ()
    return values


def _unread(
    text: dict[str, Any], config: ModelConfig, neutral: _Values, neutral_in_rope: _Values
) -> Iterator[str]:
    """Each key that the family does not read and whose value matters, with that value."""
    yield from _describe(text, neutral, _keys_of(config))
    for name in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := text.get(name), dict):
            for parameters in (rope, *(v for v in rope.values() if isinstance(v, dict))):
                found = _describe(parameters, neutral_in_rope, set(config.rope_layer_types))
                yield from (f"{key} in {name}" for key in found)


def _describe(given: dict[str, Any], neutral: _Values, read: set[str]) -> Iterator[str]:
    for key, value in given.items():
        if key in neutral and key not in read and value not in (None, *neutral[key]):
            yield f"{key} {short_repr(value)}"


def _keys_of(config: ModelConfig) -> set[str]:
    keys: set[str] = set()
    for name, field in type(config).model_fields.items():
        alias = field.validation_alias or name
        keys.update(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias]))
    return keys
