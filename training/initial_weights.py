"""The head's initial weights: an identity layer, and a projection fitted by ridge regression."""

from collections.abc import Sequence

import numpy as np

from tandem.models.architecture import Architecture
from tandem.models.loader.mtp_weights import (
    BLOCK,
    EMBEDDING_NORM,
    HIDDEN_NORM,
    PROJECTION,
    head_shapes,
    with_trained_head,
)
from tandem.models.specs.attention import AttentionSpec
from tandem.ops.device import HostArray
from tandem.training.student import FrozenWeights
from tandem.training.teacher import Passage

_MAX_TOKENS = 32768
_RIDGE = 0.01
_OUTPUT_GAIN = 0.1  # of a norm on a branch's output


def initial_weights(
    architecture: Architecture, frozen: FrozenWeights, passages: Sequence[Passage], seed: int
) -> dict[str, HostArray]:
    weights, offset = _identity_layer(architecture, seed), architecture.norm_offset
    counts = np.cumsum([len(passage.tokens) - passage.start for passage in passages])
    passages = passages[: int(np.searchsorted(counts, _MAX_TOKENS)) + 1]
    embedded = frozen.embedding[np.concatenate([p.tokens[p.start :] for p in passages])]
    embedded *= architecture.embedding_scale
    previous_states = np.concatenate(
        [p.states[p.start - 1 : -1] for p in passages], dtype=np.float32
    )
    next_states = np.concatenate([p.states[p.start :] for p in passages], dtype=np.float32)
    for name, half in ((EMBEDDING_NORM, embedded), (HIDDEN_NORM, previous_states)):
        half *= _inverse_rms(half, axis=1)[:, None]
        # A few of a model's channels are far larger than the rest, and would dominate the steps.
        half *= (scale := _inverse_rms(half, axis=0))
        weights[f"{name}.weight"] = scale - offset
    x = np.hstack([embedded, previous_states])
    gains = frozen.final_norm + offset
    y = next_states * gains / (gains**2 + 1e-6)
    gram = x.T @ x + np.eye(x.shape[1], dtype=np.float32) * (_RIDGE * len(x))
    weights[f"{PROJECTION}.weight"] = np.ascontiguousarray(np.linalg.solve(gram, x.T @ y).T)
    return weights


def _identity_layer(architecture: Architecture, seed: int) -> dict[str, HostArray]:
    """Its branches add nothing, or little if a norm ends them: that would blow zeros up."""
    attention, norms = architecture.mixers[-1], architecture.norm_names
    output_norms = [f"{BLOCK}.{name}.weight" for name in norms[1::2] if len(norms) > 2]
    query_gain, attention_offset = 1.0, 0.0
    if isinstance(attention, AttentionSpec):
        # Gemma 4 leaves the scale of its scores to the queries' norm.
        query_gain = attention.head_size**-0.5 / attention.scale if attention.scale else 1
        attention_offset = attention.norm_offset
    rng, weights = np.random.default_rng(seed), {}
    for name, shape in head_shapes(with_trained_head(architecture)).items():
        if len(shape) > 1:
            is_zero = ("o_proj" in name or "down_proj" in name) and not output_norms
            deviation = 0.0 if is_zero else 0.5 / shape[1] ** 0.5
            weights[name] = rng.standard_normal(shape, np.float32) * np.float32(deviation)
        elif "norm" in name:
            gain = _OUTPUT_GAIN if name in output_norms else query_gain if "q_norm" in name else 1
            offset = attention_offset if ".self_attn." in name else architecture.norm_offset
            weights[name] = np.full(shape, gain - offset, np.float32)
        else:
            weights[name] = np.full(shape, name.endswith("layer_scalar"), np.float32)
    return weights


def _inverse_rms(x: HostArray, axis: int) -> HostArray:
    return 1 / np.sqrt(np.square(x).mean(axis) + 1e-6)
