"""A vision tower's ops in NumPy."""

import numpy as np

from tandem.commands.doctor.reference import Floats


def layer_norm(x: Floats, weight: Floats, bias: Floats) -> Floats:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(
        x.var(-1, keepdims=True) + 1e-6
    ) * weight + bias


def rotate(heads: Floats, angles: Floats) -> Floats:
    """[patches, heads, head_dim] by [patches, head_dim / 2]."""
    a, b = np.split(heads, 2, -1)
    rotated = (a + 1j * b) * np.exp(1j * angles[:, None])
    return np.dstack([rotated.real, rotated.imag])


def attend(frame: Floats) -> Floats:
    """[patches, 3, heads, head_dim] to [patches, heads * head_dim]."""
    q, k, v = frame.transpose(1, 2, 0, 3)
    weights = np.exp(q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[-1]))
    return np.hstack(list(weights / weights.sum(-1, keepdims=True) @ v))
