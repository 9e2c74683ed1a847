import numpy as np
import pytest

from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.engine.kv_cache.kv_pool import KVPool
from tests.ops import oracles
from tests.ops.harness import normal


@pytest.mark.parametrize(("outputs", "inputs"), [(8, 8), (331, 200), (1000, 1800)])
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 7, 13, 29, 40, 101])
@pytest.mark.parametrize("kind", ["plain", "bias", "logits"])
def test_matmul(rig, rng, tokens, outputs, inputs, kind):
    x, weight = normal(rng, tokens + 1, inputs), normal(rng, outputs, inputs)
    bias = normal(rng, outputs, scale=10) if kind == "bias" else None
    out = rig.poisoned(tokens + 1, outputs, dtype="float32" if kind == "logits" else None)
    bias_tensor = None if bias is None else rig.put(bias, "bfloat16")
    rig.kernels.matmul(rig.put(x), rig.matrix(weight), bias_tensor, out, tokens)
    rig.assert_close(rig.get(out)[:-1], x[:-1] @ weight.T + (0 if bias is None else bias))
    assert np.isnan(rig.get(out)[-1]).all()


@pytest.mark.parametrize("width", [8, 200, 5128])
@pytest.mark.parametrize("with_delta", [False, True])
def test_rms_norm_adds_to_the_residual_first(rig, rng, width, with_delta):
    x, delta, weight = normal(rng, 5, width), normal(rng, 5, width), normal(rng, width)
    residual, out = rig.put(x, "float32"), rig.poisoned(5, width)
    added = rig.put(delta) if with_delta else None
    rig.kernels.rms_norm(residual, added, rig.put(weight, "bfloat16"), 0.1, out, 5)
    assert (rig.get(residual) == (x + with_delta * delta).astype(np.float32)).all()
    rig.assert_close(rig.get(out), oracles.rms_norm(x + with_delta * delta, weight, 0.1))


@pytest.mark.parametrize("width", [8, 200, 4104])
def test_swiglu(rig, rng, width):
    gate_up, out = normal(rng, 3, 2 * width, scale=3), rig.poisoned(3, width)
    gate_up[2, :2] = -200, 200
    rig.kernels.swiglu(rig.put(gate_up), out, 3)
    rig.assert_close(rig.get(out), oracles.swiglu(gate_up))


def test_embed_and_gather_pick_rows(rig, rng):
    table, ids = normal(rng, 331, 72), [330, 0, 17, 17, 64]
    embedded, picked = rig.poisoned(5, 72, dtype="float32"), rig.put(np.ones((3, 72)))
    rig.kernels.embed(rig.put(ids, "int32"), rig.matrix(table), embedded, 5)
    rig.kernels.gather(rig.put([4, -1, 0], "int32"), rig.put(table[ids]), picked, 3)
    assert (rig.get(embedded) == table[ids]).all()
    assert (rig.get(picked) == [table[64], np.ones(72), table[330]]).all()


@pytest.mark.parametrize("state_size", [0, 72])
def test_blocks_survive_a_trip_through_the_host_and_a_copy_between_pools(rig, rng, state_size):
    device = rig.device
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
        assert (rig.get(source)[:, here] == rig.get(target)[:, there]).all()
    with pytest.raises(ValueError, match="no block 400"):
        second.copy_from(regions, [0], [400])


def test_a_wrong_shape_or_type_is_refused_by_name(rig):
    with pytest.raises(ValueError, match="gate_up has 24 along axis 1, not 16"):
        rig.kernels.swiglu(rig.poisoned(2, 24), rig.poisoned(2, 8), 2)
    with pytest.raises(ValueError, match="has 2 along axis 0, not 3"):
        rig.kernels.swiglu(rig.poisoned(2, 16), rig.poisoned(2, 8), 3)
    with pytest.raises(ValueError, match="gate_up is int32"):
        rig.kernels.swiglu(rig.put(np.zeros((2, 16)), "int32"), rig.poisoned(2, 8), 2)
