"""Which models `tandem train-mtp` takes: those whose head the student computes in full."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from tandem.core.errors import TandemError
from tandem.models.architecture import Architecture
from tandem.models.loader.mtp_weights import with_trained_head
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.latent_attention import MLASpec

# The fields that the student implements, or that do not act on a head's states over text. Any other
# is refused if it is set, so a new field cannot make the served head differ from the trained one.
_MODEL_FIELDS = {
    "config", "mixers", "mlp_bias", "experts", "tower", "swiglu_clamp", "embedding_scale",
    "norm_offset", "feedforward_norms", "layer_scalar", "logit_softcap",
    "per_layer_embedding", "double_mlp_layers", "sandwich_norm",
}  # fmt: skip
_ATTENTION_FIELDS = {
    "heads", "kv_heads", "head_size", "rope", "eps", "qkv_bias", "output_bias", "qk_norm",
    "interleaved", "spatial_pairs", "window", "scale", "soft_cap", "sinks", "qk_norm_spans_heads",
    "norm_offset", "value_norm", "keys_as_values", "partial_rope", "mrope_section",
    "bidirectional_pictures",
}  # fmt: skip
_LATENT_FIELDS = {
    "heads", "rank", "query_rank", "key_size", "rope_dim", "value_size", "rope", "eps", "bias",
    "interleaved",
}  # fmt: skip


def check_trainable(architecture: Architecture) -> None:
    if feature := next(_untrainable_features(with_trained_head(architecture)), None):
        own = "serve the head in its checkpoint with --speculative mtp, or "
        raise TandemError(
            f"this model's MTP head has {feature}, which `tandem train-mtp` cannot train; "
            f"{own * _has_published_layout(architecture)}use --speculative ngram"
        )


def _has_published_layout(architecture: Architecture) -> bool:
    return architecture.mtp_is_extra_layer or architecture.stored.has_mtp_module


def _untrainable_features(architecture: Architecture) -> Iterator[str]:
    layer = architecture.config.num_hidden_layers
    mixer = architecture.mixer_in(layer)
    if not isinstance(mixer, AttentionSpec | MLASpec):
        yield "a recurrent layer"
        return
    if architecture.experts_in(layer):
        yield "experts"
    if mixer.rope.rope_type == "longrope":
        yield "long RoPE, with factors that depend on --max-model-len"
    known = _LATENT_FIELDS if isinstance(mixer, MLASpec) else _ATTENTION_FIELDS
    yield from (f"attention with `{name}`" for name in _other_fields(mixer, known))
    yield from (f"`{name}`" for name in _other_fields(architecture, _MODEL_FIELDS))
    if _has_published_layout(architecture):
        yield "a final norm of its own"


def _other_fields(spec: Any, known: set[str]) -> list[str]:
    others = (f for f in fields(spec) if f.compare and f.name not in known)
    return [f.name for f in others if getattr(spec, f.name) != f.default]
