"""NumPy references for attention's options: windows, sinks, soft caps, gates and head norms."""

import numpy as np

from tests.ops import oracles


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rms_norm(x, weight, eps, axis=-1):
    return x / np.sqrt(np.mean(x**2, axis, keepdims=True) + eps) * weight


def rotate_part(heads, positions, frequencies, interleaved, scale):
    """heads: [tokens, heads, dim], of which the values after the pairs stay as they are."""
    rotated, rest = np.split(heads, [2 * len(frequencies)], axis=-1)
    return np.dstack([scale * oracles.rotate(rotated, positions, frequencies, interleaved), rest])


def qwen_pair_positions(coordinates, sections, pairs):
    """[tokens, pairs]: the time, height or width that each pair follows."""
    positions = np.repeat(coordinates[:, :1], pairs, axis=1)
    for axis in (1, 2):
        positions[:, axis : 3 * sections[axis] : 3] = coordinates[:, axis : axis + 1]
    return positions


def attention(queries, keys, values, visible, scale, soft_cap=0.0, sinks=None):
    """queries: [tokens, heads, dim]; keys and values: [context, kv_heads, dim]; visible: [tokens,
    context]."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (np.repeat(x, group, axis=1).transpose(1, 0, 2) for x in (keys, values))
    scores = scale * queries.transpose(1, 0, 2) @ keys.transpose(0, 2, 1)
    scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
    extra = np.full(len(scores), -np.inf) if sinks is None else sinks
    extra = np.broadcast_to(extra[:, None, None], (*scores.shape[:2], 1))
    weights = oracles.softmax(np.dstack([np.where(visible, scores, -np.inf), extra]))
    return (weights[..., :-1] @ values).transpose(1, 0, 2)
