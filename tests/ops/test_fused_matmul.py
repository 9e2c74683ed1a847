"""Ops that take a matmul over, and norms that are folded into the matmuls around them."""

import numpy as np
import pytest

from tandem.ops.attention import QKVLayout, RopeParams
from tandem.ops.matmul import SQUARES_COLUMNS
from tandem.ops.quant_gemm import GEGLU, SWIGLU, DeferredMatmul, DeferredNorm
from tests.ops import oracles
from tests.ops.harness import Row, bfloat16_bits, from_bits, normal
from tests.ops.host_kv_pool import HostKVPool

EPS = 0.1
DECODE_TOKENS = [1, 8, 13, 29, 40, 64, 75, 90, 101, 150, 190, 220, 256]  # one for each size of tile


def on_gpu(*values):
    """For a size that differs from the others only in the kernels of a GPU."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def is_hopper(harness):
    return "sm_90" in harness.device.variant


def has_fixed_bits(harness):
    return harness.device.name == "cpu" or "deterministic" in harness.device.variant


def make_norm(harness, x, weight, offset=0.0):
    tokens, width = x.shape
    return DeferredNorm(
        harness.put(x, "float32"),
        None,
        harness.put(weight, "bfloat16"),
        EPS,
        harness.poisoned(tokens, width),
        offset,
        squares=harness.poisoned(tokens, -(-width // SQUARES_COLUMNS), dtype="float32"),
    )


def normed_inputs(harness, rng, tokens, width):
    """A folded norm's output, its scales, and what the two stand for. Tokens differ in size."""
    x, weight = (
        normal(rng, tokens, width) * 2.0 ** rng.integers(-3, 4, (tokens, 1)),
        1 + normal(rng, width, scale=0.1),
    )
    norm = make_norm(harness, x, weight := from_bits(bfloat16_bits(weight)))
    return norm.out, harness.kernels.fold_norm(norm, tokens), oracles.rms_norm(x, weight, EPS)


@pytest.mark.parametrize(
    ("tokens", "width", "inputs"),
    [
        (3, 8, 8),
        (21, 200, 520),
        *(on_gpu(tokens, 1096, 2112) for tokens in DECODE_TOKENS),
        on_gpu(5, 8456, 1088),  # so many tiles that no sum is split
        on_gpu(100, 8456, 1088),
        on_gpu(3900, 1992, 1032),  # several tiles for each block, and a block with no tokens
    ],
)
def test_a_matmul_adds_to_the_residual_and_begins_the_next_norm(
    harness, rng, tokens, width, inputs
):
    x, matrix = normal(rng, tokens, inputs), normal(rng, width, inputs, scale=inputs**-0.5)
    residual, weight = normal(rng, tokens + 1, width), normal(rng, width)
    matmul = DeferredMatmul(harness.put(x), harness.matrix(matrix))

    def run(is_fused):
        delta = harness.poisoned(tokens, width)
        norm = make_norm(harness, residual, weight, offset=1)._replace(delta=delta)
        harness.kernels.finish_matmul(None if is_fused else matmul, delta, tokens)
        harness.kernels.fold_norm(norm._replace(matmul=matmul if is_fused else None), tokens)
        return [harness.get(each).copy() for each in (norm.residual, norm.out, norm.squares, delta)]

    *got, delta = run(is_fused=True)
    summed, out, squares = (each[:-1] for each in got)
    harness.assert_close(summed, residual[:-1] + x @ matrix.T)
    if harness.device.name == "cuda":
        out = out / np.sqrt(squares.sum(-1, keepdims=True) / width + EPS)
    harness.assert_close(out, oracles.rms_norm(summed, weight + 1, EPS))
    assert (got[0][-1] == residual[-1]).all()
    assert np.isnan(got[1][-1]).all() and np.isnan(got[2][-1]).all()
    if width > 1900:
        assert np.isnan(delta).all() == is_hopper(harness)
    if has_fixed_bits(harness):
        for fused, apart in zip(got, run(is_fused=False), strict=False):
            assert np.array_equal(fused, apart, equal_nan=True)


@pytest.mark.parametrize(
    ("tokens", "size", "inputs"),
    [
        (3, 24, 40),
        (21, 200, 520),
        *(on_gpu(tokens, 1096, 1088) for tokens in DECODE_TOKENS),
        on_gpu(7, 4232, 4416),  # more groups of squares than are loaded at once
        on_gpu(2500, 1800, 712),
    ],
)
@pytest.mark.parametrize(
    ("activation", "oracle"),
    [(SWIGLU, oracles.swiglu), (GEGLU, oracles.geglu)],
    ids=["silu", "gelu"],
)
def test_the_activation_finishes_a_folded_norm(
    harness, rng, tokens, size, inputs, activation, oracle
):
    x, scales, normed = normed_inputs(harness, rng, tokens, inputs)
    matrix = normal(rng, 2 * size, inputs, scale=inputs**-0.5)
    operands = (x, harness.matrix(matrix), None)
    halves, out = harness.poisoned(tokens, 2 * size), harness.poisoned(tokens + 1, size)
    harness.kernels.gated_matmul(*operands, activation, halves, out, tokens, scales=scales)
    got = harness.get(out).copy()
    harness.assert_close(got[:-1], oracle(normed @ matrix.T))
    assert np.isnan(got[-1]).all()
    if size > 1500:
        assert np.isnan(harness.get(halves)).all() == is_hopper(harness)
    if has_fixed_bits(harness):
        harness.kernels.matmul(*operands, halves, tokens)
        harness.kernels.swiglu(
            halves, out := harness.poisoned(tokens, size), tokens, activation, scales
        )
        assert np.array_equal(got[:-1], harness.get(out))


def test_a_folded_norm_takes_no_bias(harness, rng):
    x, scales, _ = normed_inputs(harness, rng, 2, 16)
    weights = (harness.matrix(normal(rng, 16, 16)), harness.put(np.ones(16), "bfloat16"))
    outputs = (harness.poisoned(2, 16), harness.poisoned(2, 8))
    with pytest.raises(ValueError, match="would scale the bias"):
        harness.kernels.gated_matmul(x, *weights, SWIGLU, *outputs, 2, scales=scales)


class Projections:
    """Two rows' chunks at different positions, and three tokens that only pad the step."""

    HEADS, KV_HEADS, INPUTS, STARTS = 24, 4, 832, (5, 1000)

    def __init__(self, harness, rng, dim, tokens):
        self.harness, self.dim, self.tokens = harness, dim, tokens
        chunks = list(zip(self.STARTS, ((tokens + 1) // 2, tokens // 2), strict=True))[
            : min(tokens, 2)
        ]
        each = (self.STARTS[1] + tokens) // 16 + 2
        tables = rng.permutation(2 * each).reshape(2, each)
        rows = [
            Row([0] * (start + count), start, max_length=16 * each, blocks=table.tolist())
            for (start, count), table in zip(chunks, tables, strict=False)
        ]
        self.bound = harness.batch(rows, [(row, count) for row, (_, count) in enumerate(chunks)])
        self.positions = np.concatenate([start + np.arange(count) for start, count in chunks])
        owners = np.repeat(range(len(chunks)), [count for _, count in chunks])
        self.locations = (tables[owners, self.positions // 16], self.positions % 16)
        self.shape = (2 * each, 2, self.KV_HEADS, 16)
        self.x, self.scales, self.normed = normed_inputs(harness, rng, tokens + 3, self.INPUTS)
        outputs = (self.HEADS + 2 * self.KV_HEADS) * dim
        self.matrix = normal(rng, outputs, self.INPUTS, scale=self.INPUTS**-0.5)
        self.frequencies = np.float32(500 ** -np.linspace(0, 1, dim // 2))

    def run(self, rope, element="auto", is_fused=True):
        """Returns the projections as [tokens, heads, dim], and the pool."""
        harness, tokens = self.harness, self.tokens + 3
        pool = HostKVPool(harness, self.shape, self.dim, element)
        qkv = harness.poisoned(tokens, len(self.matrix))
        matmul = DeferredMatmul(self.x, harness.matrix(self.matrix))
        harness.kernels.finish_matmul(None if is_fused else matmul, qkv, tokens)
        inputs = {"scales": self.scales, "matmul": matmul if is_fused else None}
        harness.kernels.rope_cache(self.bound, qkv, rope, pool.upload(), tokens, **inputs)
        pool.download()
        return harness.get(qkv)[: self.tokens].reshape(self.tokens, -1, self.dim).copy(), pool


@pytest.mark.parametrize(
    ("dim", "tokens"),
    [
        (64, 1),
        (128, 18),
        *(on_gpu(dim, tokens) for dim in (64, 128) for tokens in (5, 61, 150, 253)),
        on_gpu(64, 4090),
        on_gpu(128, 1930),
    ],
)
@pytest.mark.parametrize("option", ["plain", "norms", "interleaved", "int8"])
def test_a_matmul_rotates_and_fills_the_cache(harness, rng, dim, tokens, option):
    given, norms = Projections(harness, rng, dim, tokens), normal(rng, 2, dim, scale=0.1)
    weights = [harness.put(each, "bfloat16") for each in norms if option == "norms"]
    frequencies, interleaved = harness.put(given.frequencies, "float32"), option == "interleaved"
    rope = RopeParams(frequencies, 1.25, interleaved, *weights, eps=EPS, norm_offset=1)
    element = "int8" if option == "int8" else "auto"
    qkv, pool = given.run(rope, element)
    heads = (given.normed @ given.matrix.T)[:tokens].reshape(tokens, -1, dim)
    queries, keys, values = np.split(heads, [given.HEADS, given.HEADS + given.KV_HEADS], axis=1)
    if weights:
        queries, keys = (
            oracles.rms_norm(x, 1 + w, EPS) for x, w in zip((queries, keys), norms, strict=True)
        )
    angles = np.float64(np.float32(given.positions)[:, None] * given.frequencies)
    queries, keys = (1.25 * rotate(x, angles, interleaved) for x in (queries, keys))
    harness.assert_close(qkv[:, : given.HEADS], queries)
    cached = pool.read(given.locations)[0]
    if has_fixed_bits(harness):
        apart, other_pool = given.run(rope, element, is_fused=False)
        assert np.array_equal(qkv[:, : given.HEADS], apart[:, : given.HEADS])
        assert np.array_equal(cached, other_pool.read(given.locations)[0])
    if element == "auto":
        pool.assert_holds_only(given.locations, np.hstack([keys, values]))
    else:
        assert np.abs(cached - np.hstack([keys, values])).max() < 0.06
    if tokens > 1000 and option in ("plain", "norms"):
        assert np.isnan(qkv[:, given.HEADS :]).all() == is_hopper(harness)


def test_a_folded_norm_takes_no_output_gates(harness, rng):
    given = Projections(harness, rng, 64, 1)
    rope = RopeParams(harness.put(given.frequencies, "float32"), 1, False)
    cache, qkv = HostKVPool(harness, given.shape, 64, "auto").upload(), harness.poisoned(1, 32 * 64)
    with pytest.raises(ValueError, match="leave the gates unscaled"):
        harness.kernels.rope_cache(
            given.bound, qkv, rope, cache, 1, QKVLayout(gated=True), given.scales
        )


def rotate(x, angles, interleaved):
    first, second = (
        (np.s_[..., ::2], np.s_[..., 1::2])
        if interleaved
        else (np.s_[..., : angles.shape[1]], np.s_[..., angles.shape[1] :])
    )
    turned, out = (x[first] + 1j * x[second]) * np.exp(1j * angles[:, None]), np.empty_like(x)
    out[first], out[second] = turned.real, turned.imag
    return out


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "tokens"), [(64, 5), (128, 5), (64, 4090), (128, 1930)])
def test_a_value_that_overflows_in_the_matmul_marks_its_key(harness, rng, dim, tokens):
    if harness.device.name == "cpu":
        pytest.skip("the CPU never multiplies a masked value")
    given = Projections(harness, rng, dim, tokens)
    given.matrix[-dim + 50, 0] = np.inf  # of the last value head
    _, pool = given.run(RopeParams(harness.put(given.frequencies, "float32"), 1, False))
    keys, values = np.split(pool.read(given.locations)[0], 2, axis=1)
    assert np.isfinite(values).all() and np.isfinite(keys[:, :-1]).all()
    assert np.isnan(keys[:, -1]).any(-1).all()
