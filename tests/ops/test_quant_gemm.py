"""Weight-only quantization, and matmul with quantized weights."""

import numpy as np
import pytest

from tandem.ops.quant_gemm import QuantWeights
from tests.ops.harness import normal

GROUP_SIZE = 64


def quantize(harness, weights, bits):
    """Quantizes weights of [count, outputs, inputs]."""
    size = harness.kernels.quant_weight_bytes(*weights.shape[1:], bits)
    matrices = QuantWeights(harness.device.allocate_weights(len(weights), size), bits)
    for index, weight in enumerate(weights):
        harness.kernels.quantize_weight(plain := harness.put(weight, "bfloat16"), matrices, index)
        harness.get(plain)  # waits
    return matrices


def exact_weights(rng, count, outputs, inputs, bits):
    """Weights that lose nothing at that many bits. Every group has a scale of its own."""
    end = 2 ** (min(bits, 8) - 1)
    integers = rng.integers(-end, end, (count, outputs, inputs))
    integers[..., ::GROUP_SIZE] = -end
    scales = rng.choice([-2, -1, 0.5, 4], (count, outputs, -(-inputs // GROUP_SIZE))) / end
    return integers * np.repeat(scales, GROUP_SIZE, -1)[..., :inputs]


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize(
    ("count", "outputs", "inputs"),
    [(1, 8, 8), (1, 136, 5128), (3, 40, 136), (1, 4232, 72), (1, 8456, 136)],
)
def test_quant_gemm(harness, rng, count, outputs, inputs, bits):
    weights = exact_weights(rng, count, outputs, inputs, bits)
    matrices, x = quantize(harness, weights, bits), normal(rng, 301, count, inputs)
    expected, x = (x.transpose(1, 0, 2) @ weights.mT).transpose(1, 0, 2), x.reshape(-1, inputs)
    x_tensor, bias = harness.put(x), normal(rng, outputs, scale=10)
    for tokens in (1, 2, 3, 8, 13, 29, 101, 300):
        out, has_bias = harness.poisoned((tokens + 1) * count, outputs), tokens % 2
        bias_tensor = harness.put(bias, "bfloat16") if has_bias else None
        harness.kernels.quant_gemm(x_tensor, matrices, bias_tensor, out, tokens)
        got = harness.get(out).reshape(-1, count, outputs)
        harness.assert_close(got[:-1], expected[:tokens] + has_bias * bias)
        assert np.isnan(got[-1]).all()


@pytest.mark.parametrize(("bits", "max_error_ratio"), [(4, 0.9), (8, 1.1)])
def test_quantizing_is_as_close_as_symmetric_rounding(harness, rng, bits, max_error_ratio):
    weight = normal(rng, 40, 3 * GROUP_SIZE) * np.repeat([1, 1 / 1024, 64], GROUP_SIZE)
    weight[7] = 0
    out = harness.poisoned(3 * GROUP_SIZE, 40)
    identity = harness.put(np.eye(3 * GROUP_SIZE))
    harness.kernels.quant_gemm(
        identity, quantize(harness, weight[None], bits), None, out, 3 * GROUP_SIZE
    )
    got = harness.get(out).T
    assert (got[7] == 0).all()
    got, groups = (np.delete(w, 7, 0).reshape(-1, GROUP_SIZE) for w in (got, weight))
    step = np.abs(groups).max(-1, keepdims=True) / (2 ** (bits - 1) - 1)
    error, plain = (got - groups) / step, np.rint(groups / step) - groups / step
    assert np.linalg.norm(error) < max_error_ratio * np.linalg.norm(plain)
    assert np.abs(error).max() < 2
