"""Rounding a bfloat16 matrix to integers or FP8, and measuring its columns."""

import numpy as np
import pytest
import torch

from tandem.commands.doctor.quant_reference import QuantMatrix
from tandem.ops.backend import Backend
from tandem.ops.quant_gemm import PlainWeight, QuantFormat
from tests.ops.harness import Harness, bfloat16_bits, from_bits, normal

INT4, INT8, FP8 = QuantFormat("int4", 64), QuantFormat("int8", 64), QuantFormat("fp8")
INTEGERS = [QuantFormat("int4", 32), INT4, QuantFormat("int4", 128), INT8]


def name_of(format):
    return f"{format.element}-{format.group_size}"


def rounded(harness, weight, format, importance=None):
    rows, columns = weight.shape
    codes = harness.put(np.full(weight.shape, 255), "uint8")
    if format.is_integer:
        groups = (rows, format.groups(columns))
        out = PlainWeight(codes, *(harness.poisoned(*groups, dtype="float32") for _ in range(2)))
    else:
        out = PlainWeight(codes, row_scales=harness.poisoned(rows, dtype="float32"))
    matrix = harness.put(weight, "bfloat16")
    costs = None if importance is None else harness.put(importance, "float32")
    harness.kernels.round_weight(matrix, format, out, costs)
    return QuantMatrix(*(None if part is None else harness.get(part) for part in out))


def measured(harness, weight):
    matrix = harness.put(weight, "bfloat16")
    out = harness.poisoned(2, weight.shape[1], dtype="float32")
    harness.kernels.measure_columns(matrix, out)
    return harness.get(out)


def heavy_tailed(rng, *shape):
    return from_bits(bfloat16_bits(rng.standard_t(5, shape) / 50)).astype(np.float64)


def uneven_importance(rng, columns):
    return np.clip(rng.lognormal(0, 2.5, columns), 1, 1000)


def min_max(weight, format):
    """The values that one group a row gets from its plain range."""
    top = 15 if format.element == "int4" else 255
    low = weight.min(1, keepdims=True, initial=0)
    scale = (weight.max(1, keepdims=True, initial=0) - low) / top
    return np.rint((weight - low) / scale) * scale + low


@pytest.mark.parametrize("scale", [2.0**-40, 1, 2.0**30])
def test_every_bfloat16_becomes_the_nearest_e4m3(harness, scale):
    values = from_bits(np.arange(1 << 16, dtype=np.uint16))
    values = values[np.abs(values) <= 448 * scale][None]
    result = rounded(harness, values, FP8)
    assert result.row_scales.tolist() == [scale]
    expected = torch.tensor(values / np.float32(scale)).to(torch.float8_e4m3fn)
    np.testing.assert_array_equal(result.codes, expected.view(torch.uint8).numpy())


def test_an_fp8_row_has_the_least_power_of_two_that_clips_nothing(harness, rng):
    weight = normal(rng, 4, 1500, scale=0.01)
    weight[:, -1] = [448, -450, 224, 226]
    assert rounded(harness, weight, FP8).row_scales.tolist() == [1, 2, 0.5, 1]


def test_with_importance_an_fp8_row_gets_the_best_of_sixteen_scales(harness, rng):
    weight, costs = heavy_tailed(rng, 40, 1100), uneven_importance(rng, 1100)
    plain, errors = rounded(harness, weight, FP8).row_scales[:, None], []
    for scale in plain * (1 + np.arange(16) / 16)[:, None, None]:
        values = torch.tensor(weight / scale).to(torch.float8_e4m3fn).double().numpy() * scale
        errors.append((values - weight) ** 2 @ costs)
    own = (rounded(harness, weight, FP8, costs).values(FP8) - weight) ** 2 @ costs
    np.testing.assert_allclose(own, np.min(errors, 0), rtol=1e-3)


@pytest.mark.parametrize("format", INTEGERS, ids=name_of)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_no_group_is_worse_than_with_its_plain_range(harness, rng, format, is_weighted):
    weight = heavy_tailed(rng, 400, format.group_size)
    costs = uneven_importance(rng, format.group_size) if is_weighted else None
    values = rounded(harness, weight, format, costs).values(format)
    own, plain = (
        np.average((x - weight) ** 2, 1, costs) for x in (values, min_max(weight, format))
    )
    if format.element == "int8":  # a bfloat16 scale moves its codes, so only the mean compares
        assert own.mean() < (2 if is_weighted else 1.1) * plain.mean()
    else:
        assert (own < 1.1 * plain).all()  # the reference's scale is not rounded
        assert own.mean() < (0.6 if is_weighted else 0.9) * plain.mean()


def test_an_important_column_is_held_closely(harness, rng):
    weight, costs = heavy_tailed(rng, 200, 128), np.ones(128)
    costs[[5, 100]] = 1000
    plain, own = (
        ((rounded(harness, weight, INT4, c).values(INT4) - weight) ** 2).mean(0)
        for c in (None, costs)
    )
    assert (own[[5, 100]] < plain[[5, 100]] / 100).all()
    assert own.mean() < 1.2 * plain.mean()


@pytest.mark.parametrize("format", [INT4, INT8], ids=name_of)
def test_weights_on_a_grid_are_kept(harness, rng, format):
    top = 15 if format.element == "int4" else 255
    codes = rng.integers(0, top + 1, (50, 64))
    codes[:, :2] = 0, top
    weight = (codes - rng.integers(0, top + 1, (50, 1))) * 2.0 ** rng.integers(-12, 3, (50, 1))
    result = rounded(harness, weight, format, uneven_importance(rng, 64))
    np.testing.assert_array_equal(result.values(format), weight)


@pytest.mark.parametrize("format", [INT4, INT8, FP8], ids=name_of)
def test_zero_constant_and_one_sided_groups(harness, rng, format):
    weight = np.zeros((6, 64))
    weight[1], weight[2], weight[3, 7] = 0.75, -3, 5
    weight[4], weight[5] = np.abs(normal(rng, 64)), -np.abs(normal(rng, 64))
    values = rounded(harness, weight, format).values(format)
    np.testing.assert_allclose(values[:4], weight[:4], rtol=2**-8, atol=0)
    assert np.abs(values - weight)[4:].max() < np.abs(weight[4:]).max() / 15


@pytest.mark.parametrize("format", [INT4, INT8, FP8], ids=name_of)
@pytest.mark.parametrize("factor", [2.0**-80, 2.0**125])
def test_huge_and_tiny_weights_get_the_same_codes(harness, rng, format, factor):
    weight, costs = normal(rng, 20, 128), uneven_importance(rng, 128)
    usual, scaled = (rounded(harness, weight * x, format, costs) for x in (1, factor))
    np.testing.assert_array_equal(scaled.codes, usual.codes)
    np.testing.assert_array_equal(scaled.values(format), usual.values(format) * factor)


@pytest.mark.parametrize("format", [INT4, INT8, FP8], ids=name_of)
def test_subnormal_weights_become_zero(harness, rng, format):
    assert not rounded(harness, normal(rng, 4, 64, scale=2.0**-130), format).values(format).any()


@pytest.mark.parametrize("format", INTEGERS, ids=name_of)
def test_scales_and_zero_points_fit_the_packed_layouts(harness, rng, format):
    codes, scales, zeros, _ = rounded(harness, heavy_tailed(rng, 50, 256), format)
    levels = 16 if format.element == "int4" else 256
    np.testing.assert_array_equal(from_bits(bfloat16_bits(scales)), scales)
    assert codes.max() < levels and zeros.min() >= 0 and zeros.max() < levels
    assert not (zeros * 4096 / levels % 1).any()


@pytest.mark.parametrize("format", INTEGERS, ids=name_of)
@pytest.mark.parametrize("last", [1, 24])
def test_a_slice_and_a_short_last_group_round_as_in_the_whole(harness, rng, format, last):
    size = format.group_size
    weight = heavy_tailed(rng, 9, 3 * size + last)
    costs = uneven_importance(rng, weight.shape[1])
    whole = rounded(harness, weight, format, costs).values(format)
    for rows, columns in [np.s_[2:5, size : 3 * size], np.s_[8:, 3 * size :]]:
        part = rounded(harness, weight[rows, columns], format, costs[columns])
        np.testing.assert_array_equal(part.values(format), whole[rows, columns])
    assert np.linalg.norm((whole - weight)[:, -last:]) < 0.15 * np.linalg.norm(weight[:, -last:])


def test_columns_are_measured(harness, rng):
    weight = heavy_tailed(rng, 70, 300)
    squares, peaks = measured(harness, weight)
    np.testing.assert_allclose(squares, (weight**2).sum(0), rtol=1e-5)
    np.testing.assert_array_equal(peaks, np.abs(weight).max(0))


def test_every_back_end_gives_the_bits_of_the_native_cpu_build(harness, rng):
    cpu = Harness(Backend.choose("cpu", None).open(2))
    weight, costs = heavy_tailed(rng, 200, 1100), uneven_importance(rng, 1100)
    np.testing.assert_array_equal(measured(harness, weight), measured(cpu, weight))
    for format in (*INTEGERS, FP8):
        own, expected = (rounded(each, weight, format, costs) for each in (harness, cpu))
        np.testing.assert_equal(tuple(own), tuple(expected))
