"""Matmul, the per-token ops, copies of KV blocks, and the bindings' checks."""

from functools import partial

import numpy as np
import pytest

from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.ops.quant_gemm import GEGLU, SWIGLU, GatedActivation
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


@pytest.mark.parametrize(
    ("tokens", "size", "inputs", "has_bias", "fits_hopper"),
    [
        (3, 24, 40, True, False),
        (101, 200, 520, False, False),
        (101, 200, 576, False, True),
        (1000, 1800, 512, True, False),
        (800, 1800, 456, False, True),  # the fewest stages, and a block with no tokens
        (2500, 1800, 712, False, True),  # several tiles for each block, and a part of a band
    ],
)
@pytest.mark.parametrize(
    ("activation", "oracle"),
    [(SWIGLU, oracles.swiglu), (GEGLU, oracles.geglu)],
    ids=["silu", "gelu"],
)
def test_gated_matmul(
    harness, rng, tokens, size, inputs, has_bias, fits_hopper, activation, oracle
):
    x, weight = normal(rng, tokens + 1, inputs), normal(rng, 2 * size, inputs, scale=inputs**-0.5)
    bias = normal(rng, 2 * size) * has_bias
    operands = (
        harness.put(x),
        harness.matrix(weight),
        harness.put(bias, "bfloat16") if has_bias else None,
    )
    halves, out = harness.poisoned(tokens, 2 * size), harness.poisoned(tokens + 1, size)
    harness.kernels.gated_matmul(*operands, activation, halves, out, tokens)
    got = harness.get(out).copy()
    harness.assert_close(got[:-1], oracle(x[:-1] @ weight.T + bias))
    assert np.isnan(got[-1]).all()
    variant = harness.device.variant
    assert np.isnan(harness.get(halves)).all() == (fits_hopper and "sm_90" in variant)
    if harness.device.name == "cpu" or "deterministic" in variant:
        harness.kernels.matmul(*operands, halves, tokens)
        harness.kernels.swiglu(halves, out := harness.poisoned(tokens, size), tokens, activation)
        assert np.array_equal(got[:-1], harness.get(out))


@pytest.mark.parametrize("width", [8, 200, 5128])
@pytest.mark.parametrize("with_delta", [False, True])
def test_rms_norm_adds_to_the_residual_first(harness, rng, width, with_delta):
    x, delta, weight = normal(rng, 5, width), normal(rng, 5, width), normal(rng, width)
    residual, out = harness.put(x, "float32"), harness.poisoned(5, width)
    added = harness.put(delta) if with_delta else None
    harness.kernels.rms_norm(residual, added, harness.put(weight, "bfloat16"), 0.1, out, 5)
    assert (harness.get(residual) == (x + with_delta * delta).astype(np.float32)).all()
    harness.assert_close(harness.get(out), oracles.rms_norm(x + with_delta * delta, weight, 0.1))


def test_a_norms_offset_is_added_in_float32(harness, rng):
    """bfloat16 rounds 1 + 2**-8 to 1, which would make every output too small."""
    x, weight = normal(rng, 5, 2048), harness.put(np.full(2048, 2.0**-8), "bfloat16")
    kernels, residual, expected = (
        harness.kernels,
        harness.put(x, "float32"),
        oracles.rms_norm(x, 1, 0.1),
    )
    kernels.rms_norm(residual, None, weight, 0.1, out := harness.poisoned(5, 2048), 5, 1)
    kernels.norm_in_place(in_place := harness.put(x), weight, 0.1, 5, 1)
    both = harness.poisoned(5, 4096)
    kernels.concat_rms_norm((residual, harness.put(x)), (weight, weight), 0.1, both, 5, 1)
    for got in (harness.get(out), harness.get(in_place), *np.hsplit(harness.get(both), 2)):
        assert np.mean(got / expected) == pytest.approx(1 + 2**-8, abs=2**-11)


@pytest.mark.parametrize("width", [8, 200, 5376])
@pytest.mark.parametrize(("offset", "scalar"), [(1, None), (0, 0.625)])
def test_rms_norm_may_norm_the_delta_and_scale_the_sum(harness, rng, width, offset, scalar):
    (x, delta), weights = normal(rng, 2, 5, width, scale=3), normal(rng, 2, width)
    residual, out = harness.put(x, "float32"), harness.poisoned(5, width)
    weight, delta_weight = (harness.put(each, "bfloat16") for each in weights)
    options = (offset, delta_weight, scalar and harness.put([scalar], "bfloat16"))
    harness.kernels.rms_norm(residual, harness.put(delta), weight, 0.1, out, 5, *options)
    summed = (x + oracles.rms_norm(delta, weights[1] + offset, 0.1)) * (scalar or 1)
    np.testing.assert_allclose(harness.get(residual), summed, atol=2e-5)
    harness.assert_close(harness.get(out), oracles.rms_norm(summed, weights[0] + offset, 0.1))


@pytest.mark.parametrize("width", [8, 2816])
def test_sum_rms_norms(harness, rng, width):
    x, y, weights = normal(rng, 4, width), normal(rng, 3, width, scale=9), normal(rng, 2, width)
    tensors = tuple(harness.put(each, "bfloat16") for each in weights)
    harness.kernels.sum_rms_norms(out := harness.put(x), harness.put(y), tensors, 0.1, 3, 1)
    summed = oracles.rms_norm(np.stack([x[:3], y]), 1 + weights[:, None], 0.1).sum(0)
    harness.assert_close(harness.get(out), np.vstack([summed, x[3:]]))


@pytest.mark.parametrize("vocab", [331, 20000])
def test_soft_cap_bounds_the_logits_but_hides_no_overflow(harness, rng, vocab):
    logits = normal(rng, 3, vocab, scale=30)
    expected = np.vstack([30 * np.tanh(logits[:2] / 30), logits[2:]])
    logits[1, :3] = expected[1, :3] = np.inf, -np.inf, np.nan
    harness.kernels.soft_cap(out := harness.put(logits, "float32"), 30, 2)
    np.testing.assert_allclose(harness.get(out), expected, rtol=2e-6)


@pytest.mark.parametrize(
    ("activation", "oracle"),
    [
        (GEGLU, oracles.geglu),
        (
            GatedActivation.clamped_swiglu(1.702, 2),
            partial(oracles.clamped_swiglu, alpha=1.702, limit=2),
        ),
    ],
    ids=["geglu", "clamped"],
)
def test_other_gated_activations(harness, rng, activation, oracle):
    gate_up, out = normal(rng, 4, 2 * 200, scale=2), harness.poisoned(4, 200)
    gate_up[2, :2] = -200, 200
    gate_up[3, [0, 201]] = np.nan
    harness.kernels.swiglu(harness.put(gate_up), out, 4, activation)
    harness.assert_close(harness.get(out)[:3], oracle(gate_up[:3]))
    assert np.isnan(harness.get(out)[3, :2]).all()  # a limit does not hide it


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
    harness.kernels.embed(harness.put(ids, "int32"), harness.matrix(table), embedded, 5, 62)
    assert (harness.get(embedded) == 62 * table[ids]).all()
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
