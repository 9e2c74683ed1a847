"""The ops of an EAGLE-3 head."""

import numpy as np
import pytest

from tests.ops import oracles
from tests.ops.harness import normal

pytestmark = pytest.mark.parametrize("width", [16, 4104])


@pytest.mark.parametrize("is_normed", [False, True])
def test_capture_residual_writes_only_its_part(harness, rng, width, is_normed):
    values, weight = normal(rng, 5, width, scale=3), normal(rng, width)
    residual, out = harness.put(values, "float32"), harness.poisoned(6, 3 * width)
    norm = harness.put(weight, "bfloat16") if is_normed else None
    harness.kernels.capture_residual(residual, norm, 0.5, out, 1, 5)
    found = harness.get(out)
    expected = oracles.rms_norm(values, weight, 0.5) if is_normed else values
    harness.assert_close(found[:5, width : 2 * width], expected)
    assert np.isfinite(found).sum() == values.size
    with pytest.raises(ValueError, match="part 3 of 3"):
        harness.kernels.capture_residual(residual, norm, 0.5, out, 3, 5)


@pytest.mark.parametrize("norm_before_residual", [False, True])
def test_eagle3_inputs_norms_both_halves_and_starts_the_residual(
    harness, rng, width, norm_before_residual
):
    halves, weights = normal(rng, 2, 5, width, scale=3), normal(rng, 2, width)
    residual, previous = harness.put(halves[0], "float32"), harness.put(halves[1])
    norms, out = [harness.put(w, "bfloat16") for w in weights], harness.poisoned(5, 2 * width)
    harness.kernels.eagle3_inputs(residual, previous, norms, 0.5, norm_before_residual, out, 4)
    normed = oracles.rms_norm(halves, weights[:, None], 0.5)
    harness.assert_close(harness.get(out)[:4], np.hstack(normed)[:4])
    start = (normed if norm_before_residual else halves)[1]
    harness.assert_close(harness.get(residual), np.vstack([start[:4], halves[0, 4:]]))
    assert np.isnan(harness.get(out)[4]).all()
