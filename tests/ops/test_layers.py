"""Matmul, the per-token ops, copies of KV blocks, and the bindings' checks."""

import numpy as np
import pytest

from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.engine.kv_cache.kv_pool import KVPool
from tests.ops import oracles
from tests.ops.harness import normal


@pytest.mark.parametrize(("outputs", "inputs"), [(8, 8), (331, 200), (1000, 1800), (20, 5128)])
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 7, 13, 29, 40, 101])
@pytest.mark.parametrize("kind", ["plain", "bias", "logits"])
def test_matmul(harness, rng, tokens, outputs, inputs, kind):
    x, weight = normal(rng, tokens + 1, inputs), normal(rng, outputs, inputs)
    bias = normal(rng, outputs, scale=10) if kind == "bias" else None
    out = harness.poisoned(tokens + 1, outputs, dtype="float32" if kind == "logits" else None)
    bias_tensor = None if bias is None else harness.put(bias, "bfloat16")
    harness.kernels.matmul(harness.put(x), harness.matrix(weight), bias_tensor, out, tokens)
    harness.assert_close(harness.get(out)[:-1], x[:-1] @ weight.T + (0 if bias is None else bias))
    assert np.isnan(harness.get(out)[-1]).all()


@pytest.mark.parametrize("width", [8, 200, 5128])
@pytest.mark.parametrize("with_delta", [False, True])
def test_rms_norm_adds_to_the_residual_first(harness, rng, width, with_delta):
    x, delta, weight = normal(rng, 5, width), normal(rng, 5, width), normal(rng, width)
    residual, out = harness.put(x, "float32"), harness.poisoned(5, width)
    added = harness.put(delta) if with_delta else None
    harness.kernels.rms_norm(residual, added, harness.put(weight, "bfloat16"), 0.1, out, 5)
    assert (harness.get(residual) == (x + with_delta * delta).astype(np.float32)).all()
    harness.assert_close(harness.get(out), oracles.rms_norm(x + with_delta * delta, weight, 0.1))


@pytest.mark.parametrize("width", [8, 200, 4104])
def test_swiglu(harness, rng, width):
    gate_up, out = normal(rng, 3, 2 * width, scale=3), harness.poisoned(3, width)
    gate_up[2, :2] = -200, 200
    harness.kernels.swiglu(harness.put(gate_up), out, 3)
    harness.assert_close(harness.get(out), oracles.swiglu(gate_up))


def test_embed_and_gather_pick_rows(harness, rng):
    table, ids = normal(rng, 331, 72), [330, 0, 17, 17, 64]
    embedded, picked = harness.poisoned(5, 72, dtype="float32"), harness.put(np.ones((3, 72)))
    harness.kernels.embed(harness.put(ids, "int32"), harness.matrix(table), embedded, 5)
    harness.kernels.gather(harness.put([4, -1, 0], "int32"), harness.put(table[ids]), picked, 3)
    assert (harness.get(embedded) == table[ids]).all()
    assert (harness.get(picked) == [table[64], np.ones(72), table[330]]).all()


@pytest.mark.parametrize("state_size", [0, 72])
def test_blocks_survive_a_trip_through_the_host_and_a_copy_between_pools(harness, rng, state_size):
    device = harness.device
    layout = KVLayout(3, 3, 16, 128, device.activations, state_size)
    first, second = KVPool(device, layout, 310), KVPool(device, layout, 400)
    here, there = rng.permutation(310)[:300].tolist(), rng.permutation(400)[:300].tolist()
    data = rng.integers(0, 127, 300 * layout.block_bytes, np.uint8)  # no NaN among them
    first.write(here, data)
    regions = second.view(first.memory, 310)
    second.copy_from(regions, here, there)
    assert (second.read(there) == data).all()
    for pool, used in ((first, here), (second, there)):  # so that all of each may be read
        rest = sorted(set(range(pool.num_blocks)) - set(used))
        pool.write(rest, np.zeros(len(rest) * layout.block_bytes, np.uint8))
    for source, target in zip(regions, second.view(second.memory, 400), strict=True):
        assert (harness.get(source)[:, here] == harness.get(target)[:, there]).all()
    with pytest.raises(ValueError, match="no block 400"):
        second.copy_from(regions, [0], [400])


def test_a_wrong_shape_or_type_is_refused_by_name(harness):
    with pytest.raises(ValueError, match="gate_up has 24 along axis 1, not 16"):
        harness.kernels.swiglu(harness.poisoned(2, 24), harness.poisoned(2, 8), 2)
    with pytest.raises(ValueError, match="has 2 along axis 0, not 3"):
        harness.kernels.swiglu(harness.poisoned(2, 16), harness.poisoned(2, 8), 3)
    with pytest.raises(ValueError, match="gate_up is int32"):
        harness.kernels.swiglu(harness.put(np.zeros((2, 16)), "int32"), harness.poisoned(2, 8), 2)
