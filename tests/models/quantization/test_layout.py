"""A matrix keeps its values in the kernels' format, whatever part of it a rank holds."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tandem.models.quantization.gptq import GptqMethod
from tandem.models.quantization.host_matrix import HostMatrix, code_values, random_matrix
from tandem.models.quantization.layout import common_format, sorted_layout
from tandem.models.quantization.packed_codes import PackedCodes
from tandem.ops.quant_gemm import QuantFormat

ROWS = 5


def integers(rng, groups):
    shape = (ROWS, groups.max() + 1)
    codes = rng.integers(0, 16, (ROWS, len(groups)), np.uint8)
    scales, zeros = rng.random(shape, np.float32), rng.integers(0, 16, shape).astype(np.float32)
    return HostMatrix("int4", codes, groups, scales, zeros)


def as_the_kernels_read_it(matrix, format, order):
    """The weight of each input."""
    codes, scales, zeros, _ = matrix.arrange(format, order)
    groups = np.arange(codes.shape[1]) // format.group_size
    values = (codes - zeros[:, groups]) * scales[:, groups]
    if order is None:
        return values
    assert sorted(order[order >= 0]) == list(range(matrix.codes.shape[1]))
    return values[:, order >= 0][:, np.argsort(order[order >= 0])]


def test_codes_stand_for_their_floats():
    fp8 = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn)
    np.testing.assert_array_equal(code_values("fp8"), fp8.float())
    fp4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert code_values("fp4").tolist() == fp4 + [-value for value in fp4]


@pytest.mark.parametrize(
    ("stored", "span", "expected"),
    [
        (128, range(384), 128),
        (96, range(192, 384), 32),
        (192, range(192, 384), 64),
        (-1, range(384), 512),
        (-1, range(24, 48), 32),
    ],
)
def test_any_group_becomes_one_that_the_kernels_have(stored, span, expected):
    method = GptqMethod.of(4, stored, is_v1=True)
    whole = integers(np.random.default_rng(0), method.column_groups({}, 384))
    format = method.kernel_format(len(span))
    assert format == QuantFormat("int4", expected)
    got = as_the_kernels_read_it(whole.part(1, span), format, None)
    np.testing.assert_array_equal(got, whole.dequantize()[:, span])


@pytest.mark.parametrize(("span", "group_size"), [(range(448), 128), (range(128, 256), 32)])
def test_experts_sorted_by_group_have_equally_many_columns(span, group_size):
    rng = np.random.default_rng(0)
    experts = [integers(rng, rng.permutation(448) // 128) for _ in range(3)]
    experts.append(replace(experts[0], groups=np.arange(448) // 128))
    parts = [expert.part(1, span) for expert in experts]
    layout = sorted_layout(QuantFormat("int4", 128), [part.groups for part in parts])
    assert layout.format.group_size == group_size
    assert layout.orders.shape[1] < len(span) + 4 * 32
    for expert, part, order in zip(experts, parts, layout.orders, strict=True):
        got = as_the_kernels_read_it(part, layout.format, order)
        np.testing.assert_array_equal(got, expert.dequantize()[:, span])


def test_only_formats_that_hold_each_other_are_fused():
    int4, fp8 = QuantFormat("int4", 32), QuantFormat("fp8")
    assert common_format([int4, QuantFormat("int8", 128)]) == QuantFormat("int8", 32)
    assert common_format([fp8, QuantFormat("fp8", 128)]) == QuantFormat("fp8", 128)
    assert common_format([fp8, int4]) is None


@pytest.mark.parametrize("element", ["int4", "int8", "fp8", "fp4"])
def test_random_weights_have_the_deviation_asked_for(element):
    groups = np.arange(2048) // 128
    values = random_matrix(element, 2048, groups, element != "fp8", 0.02, seed=0).dequantize()
    assert abs(values.mean()) < 0.002
    assert values.std() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "part", [np.s_[:, :], np.s_[3:290, :], np.s_[:, 13:2070], np.s_[299:, 7:9]]
)
def test_any_part_of_packed_codes_unpacks_alone(bits, part):
    codes = np.random.default_rng(0).integers(0, 1 << bits, (300, 2104), np.uint8)
    words = (codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4).view(np.int32)
    packed = PackedCodes.along_rows(np.asfortranarray(words), bits, 2100)
    np.testing.assert_array_equal(np.asarray(packed[part]), codes[:, :2100][part])
