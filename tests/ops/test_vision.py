"""The ops of a vision tower."""

import math

import numpy as np
import pytest

from tests.ops.harness import normal


def test_patches_are_cut_from_bytes_and_normalized(harness, rng):
    image, palette = rng.integers(0, 256, (28, 42, 3)), normal(rng, 3, 256)
    corners = [(14, 28), (0, 0), (14, 0)]
    positions = [(5 + 3 * (42 * y + x), 3 * 42, 0, 0) for y, x in corners]
    pixels, out = harness.put([0] * 5 + list(image.flat), "uint8"), harness.poisoned(4, 592)

    harness.kernels.patchify(
        pixels, harness.put(positions, "int32"), harness.put(palette, "float32"), 14, out, 3
    )

    values = palette[np.arange(3), image].transpose(2, 0, 1)
    expected = [[*values[:, y : y + 14, x : x + 14].flat, 0, 0, 0, 0] for y, x in corners]
    np.testing.assert_array_equal(harness.get(out), [*expected, [np.nan] * 592])


@pytest.mark.parametrize("width", [8, 264, 1280, 8192])
@pytest.mark.parametrize("given", ["residual", "delta", "residual and delta"])
def test_layer_norm(harness, rng, width, given):
    x, change = normal(rng, 3, width) + 32, normal(rng, 3, width)
    weight, bias = normal(rng, 2, width)
    residual = harness.put(x, "float32") if "residual" in given else None
    delta, out = harness.put(change) if "delta" in given else None, harness.poisoned(4, width)

    harness.kernels.layer_norm(
        residual, delta, harness.put(weight, "bfloat16"), harness.put(bias, "bfloat16"), 0.5, out, 3
    )

    total = x * ("residual" in given) + change * ("delta" in given)
    centered = total - total.mean(-1, keepdims=True)
    normed = centered / np.sqrt(total.var(-1, keepdims=True) + 0.5)
    harness.assert_close(harness.get(out)[:3], normed * weight + bias)
    assert np.isnan(harness.get(out)[3]).all()
    if residual is not None:
        harness.assert_close(harness.get(residual), total)


ACTIVATIONS = {
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    "gelu_pytorch_tanh": lambda x: (
        x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    ),
    "quick_gelu": lambda x: x / 2 * (1 + np.tanh(1.702 * x / 2)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(harness, rng, name):
    x = normal(rng, 5, 1032, scale=2)
    x[3, :4] = [-256, -48, 48, 256]
    tensor = harness.put(x)
    harness.kernels.activate(tensor, name, 4)
    harness.assert_close(harness.get(tensor), [*ACTIVATIONS[name](x[:4]), x[4]])


@pytest.mark.parametrize(("heads", "dim"), [(1, 64), (17, 72), (17, 80)])
def test_queries_and_keys_rotate_by_row_and_by_column(harness, rng, heads, dim):
    x, positions = normal(rng, 6, 3, heads, dim), rng.integers(0, 90, (6, 4))
    frequencies, qkv = 1e4 ** -np.linspace(0, 1, dim // 4), harness.put(x.reshape(6, -1))

    harness.kernels.vision_rope(
        qkv, heads, harness.put(positions, "int32"), harness.put(frequencies, "float32"), 5
    )

    angles = (positions[:5, 2:, None] * frequencies).reshape(5, 1, 1, -1)
    rotated = (x[:5, :2, :, : dim // 2] + 1j * x[:5, :2, :, dim // 2 :]) * np.exp(1j * angles)
    x[:5, :2] = np.concatenate([rotated.real, rotated.imag], -1)
    harness.assert_close(harness.get(qkv).reshape(x.shape), x)


@pytest.mark.parametrize(("heads", "dim"), [(1, 128), (5, 72)])
def test_heads_are_normed_and_then_each_half_rotates_by_itself(harness, rng, heads, dim):
    x, positions = normal(rng, 6, 3, heads, dim, scale=3), rng.integers(0, 90, (6, 4))
    frequencies, weights = 100 ** -np.linspace(0, 1, dim // 4), normal(rng, 2, dim)
    qkv, places = harness.put(x.reshape(6, -1)), harness.put(positions, "int32")
    tables = (harness.put(frequencies, "float32"), harness.put(weights.ravel(), "bfloat16"))

    harness.kernels.vision_norm_rope(qkv, heads, places, *tables, 0.5, 1.5, 5)

    x[:5] /= np.sqrt((x[:5] ** 2).mean(-1, keepdims=True) + 0.5)
    halves = (x[:5, :2] * (weights * [[1.5], [1]])[:, None]).reshape(5, 2, heads, 2, 2, -1)
    angles = positions[:5, None, None, [3, 2], None] * frequencies
    rotated = (halves[..., 0, :] + 1j * halves[..., 1, :]) * np.exp(1j * angles)
    x[:5, :2] = np.stack([rotated.real, rotated.imag], -2).reshape(5, 2, heads, dim)
    harness.assert_close(harness.get(qkv).reshape(x.shape), x)


@pytest.mark.parametrize("taps", [2, 4])
def test_a_position_embedding_is_a_weighted_sum_of_rows(harness, rng, taps):
    table, weights, x = normal(rng, 50, 264), normal(rng, 4, taps), normal(rng, 4, 264)
    indices, out = rng.integers(0, 50, (4, taps)), harness.put(x, "float32")
    inputs = (harness.put(indices, "int32"), harness.put(weights, "float32"))

    harness.kernels.embed_positions(harness.put(table, "bfloat16"), *inputs, out, 3)

    x[:3] = (table[indices] * weights[..., None]).sum(1)[:3]
    harness.assert_close(harness.get(out), x)


@pytest.mark.parametrize("is_plain", [True, False])
def test_a_tokens_patches_are_averaged_and_standardized(harness, rng, is_plain):
    (x, change), (bias, weight) = normal(rng, 2, 27, 264), normal(rng, 2, 264)
    out, residual = harness.put(x[:3], "float32"), None if is_plain else harness.put(x, "float32")
    affine = (harness.put(bias, "bfloat16"), harness.put(weight, "bfloat16"))
    options = {} if is_plain else {"scale": 3.0, "standardization": affine}

    harness.kernels.pool_patches(residual, harness.put(change), 9, out, 2, **options)

    patches = change if is_plain else (3 * (x + change) - bias) * weight
    harness.assert_close(harness.get(out), [*patches.reshape(3, 9, -1).mean(1)[:2], x[2]])


def attend(harness, x, sizes):
    """NaN follows the last frame."""
    patches, _, heads, dim = x.shape
    qkv = harness.put([*x.reshape(patches, -1), np.full(3 * heads * dim, np.nan)])
    starts, out = (
        harness.put(np.cumsum([0, *sizes]), "int32"),
        harness.poisoned(patches + 1, heads * dim),
    )
    harness.kernels.vision_attention(qkv, heads, starts, len(sizes), out, patches)
    assert np.isnan(harness.get(out)[-1]).all()
    return harness.get(out)[:-1].reshape(patches, heads, dim)


@pytest.mark.parametrize("dim", [64, 72, 80])
@pytest.mark.parametrize("sizes", [[1], [63, 128, 4, 129, 65, 520], [12] * 90], ids=len)
def test_a_patch_attends_to_all_of_its_frame_and_no_other(harness, rng, dim, sizes):
    x = normal(rng, sum(sizes), 3, 2, dim, scale=1.5)
    got, edges = attend(harness, x, sizes), np.cumsum(sizes)[:-1]
    for frame, own in zip(np.split(x, edges), np.split(got, edges), strict=True):
        q, k, v = frame.transpose(1, 2, 0, 3)
        weights = np.exp(q @ k.swapaxes(1, 2) / dim**0.5)
        harness.assert_close(own, (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1))
    assert np.array_equal(attend(harness, x[-sizes[-1] :], sizes[-1:]), got[-sizes[-1] :])


@pytest.mark.parametrize("bounds", [(-0.5, 1.25), (-np.inf, 0.5)])
def test_clamp_writes_its_columns_and_hides_no_nan(harness, rng, bounds):
    x, out = normal(rng, 3, 200), harness.put(np.zeros((3, 608)))
    x[1, 5] = np.nan
    harness.kernels.clamp(harness.put(x), harness.put(bounds, "bfloat16"), out, 2, 400)
    expected = np.zeros((3, 608))
    expected[:2, 400:600] = x[:2].clip(*bounds)
    np.testing.assert_array_equal(harness.get(out), expected)
