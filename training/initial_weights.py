"""The head's initial weights: an identity layer, and a projection fitted by ridge regression."""

from collections.abc import Sequence

import numpy as np

from tandem.models.architecture import Architecture
from tandem.models.loader.mtp_weights import EMBEDDING_NORM, HIDDEN_NORM, PROJECTION, head_shapes
from tandem.ops.device import HostArray
from tandem.training.student import FrozenWeights
from tandem.training.teacher import Passage

_MAX_TOKENS = 32768
_RIDGE = 0.01


def initial_weights(
    architecture: Architecture, frozen: FrozenWeights, passages: Sequence[Passage], seed: int
) -> dict[str, HostArray]:
    rng, weights = np.random.default_rng(seed), {}
    for name, shape in head_shapes(architecture).items():
        if len(shape) == 1:
            weights[name] = np.full(shape, "norm" in name, np.float32)
        else:
            deviation = 0.0 if "o_proj" in name or "down_proj" in name else 0.5 / shape[1] ** 0.5
            weights[name] = rng.standard_normal(shape, np.float32) * np.float32(deviation)

    counts = np.cumsum([len(passage.tokens) - passage.start for passage in passages])
    passages = passages[: int(np.searchsorted(counts, _MAX_TOKENS)) + 1]
    embedded = frozen.embedding[np.concatenate([p.tokens[p.start :] for p in passages])]
    previous_states = np.concatenate(
        [p.states[p.start - 1 : -1] for p in passages], dtype=np.float32
    )
    next_states = np.concatenate([p.states[p.start :] for p in passages], dtype=np.float32)
    for name, half in ((EMBEDDING_NORM, embedded), (HIDDEN_NORM, previous_states)):
        half *= _inverse_rms(half, axis=1)[:, None]
        # A few of a model's channels are far larger than the rest, and would dominate the steps.
        weights[f"{name}.weight"] = scale = _inverse_rms(half, axis=0)
        half *= scale
    x = np.hstack([embedded, previous_states])
    y = next_states * frozen.final_norm / (frozen.final_norm**2 + 1e-6)
    gram = x.T @ x + np.eye(x.shape[1], dtype=np.float32) * (_RIDGE * len(x))
    weights[f"{PROJECTION}.weight"] = np.ascontiguousarray(np.linalg.solve(gram, x.T @ y).T)
    return weights


def _inverse_rms(x: HostArray, axis: int) -> HostArray:
    return 1 / np.sqrt(np.square(x).mean(axis) + 1e-6)
