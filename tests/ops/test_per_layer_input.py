"""The ops of per-layer embeddings."""

import numpy as np
import pytest

from tandem.ops.per_layer_input import LayerInputs
from tandem.ops.quant_gemm import GEGLU
from tests.ops import oracles
from tests.ops.harness import normal


@pytest.mark.parametrize("width", [8, 1544])
@pytest.mark.parametrize("has_delta", [False, True])
def test_add_normed(harness, rng, width, has_delta):
    (x, delta), weight = normal(rng, 2, 4, width, scale=3), normal(rng, width)
    residual, out = harness.put(x, "float32"), harness.poisoned(4, width)
    branch = (harness.put(delta), harness.put(weight, "bfloat16")) if has_delta else (None, None)
    harness.kernels.add_normed(residual, *branch, 0.1, out, 3)
    summed = (x + has_delta * oracles.rms_norm(delta, weight, 0.1))[:3]
    np.testing.assert_allclose(harness.get(residual), [*summed, x[3]], atol=2e-5)
    harness.assert_close(harness.get(out)[:3], summed)
    assert np.isnan(harness.get(out)[3]).all()


@pytest.mark.parametrize("size", [8, 264])
def test_gate_layer_input_takes_its_layers_part(harness, rng, size):
    gates, table = normal(rng, 4, size, scale=2), normal(rng, 9, 3 * size)
    projected, weight, ids = normal(rng, 3, 3 * size, scale=5), normal(rng, size), [8, 0, 8]
    stored = (harness.put(table, "bfloat16"), 1.5, harness.put(projected))
    inputs = LayerInputs(*stored, harness.put(weight, "bfloat16"), 0.1)
    out = harness.put(gates)
    harness.kernels.gate_layer_input(out, GEGLU, 2, harness.put(ids, "int32"), inputs, 3)
    summed = oracles.rms_norm(projected[:, -size:], weight, 0.1) + 1.5 * table[ids, -size:]
    expected = oracles.geglu(np.hstack([gates[:3], summed / 2**0.5]))
    harness.assert_close(harness.get(out), np.vstack([expected, gates[3:]]))
    with pytest.raises(ValueError, match="layer 3 of 3"):
        harness.kernels.gate_layer_input(out, GEGLU, 3, harness.put(ids, "int32"), inputs, 3)
