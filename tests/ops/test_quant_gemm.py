"""Packing quantized weights, and matmul with them, against NumPy on the weights' values."""

from dataclasses import replace

import numpy as np
import pytest

from tandem.models.layers.norm import run_norm
from tandem.ops.quant_gemm import (
    GEGLU,
    SCALE_BLOCK_ROWS,
    DeferredNorm,
    GatedActivation,
    MatrixShape,
    PlainWeight,
    QuantFormat,
)
from tests.ops.harness import normal
from tests.ops.quant_matrices import (
    BF16,
    CODES,
    FORMATS,
    MAIN_FORMATS,
    VALUES,
    Matrices,
    is_deterministic,
    name_of,
)

every_format = pytest.mark.parametrize("format", FORMATS, ids=name_of)
main_formats = pytest.mark.parametrize("format", MAIN_FORMATS, ids=name_of)
gated_or_not = pytest.mark.parametrize("is_gated", [False, True], ids=["plain", "gated"])


def token_counts(harness):
    """On both sides of every tiling."""
    if harness.device.name == "cpu":
        return (1, 2, 3, 4, 5, 6, 7, 97)
    return (1, 2, 3, 8, 9, 16, 17, 33, 64, 65, 128, 129, 200, 257, 600)


def few_token_counts(harness):
    return (1, 2, 11) if harness.device.name == "cpu" else (1, 9, 17, 65, 129, 600)


@pytest.mark.parametrize("format", FORMATS[1:], ids=name_of)
def test_every_code_has_its_exact_value_in_every_place(harness, rng, format):
    size, own = 256, CODES[format.element]
    codes = np.stack([np.resize(rng.permutation(own), size) for _ in range(size)], axis=1)
    values, groups = VALUES[format.element][codes], (size, format.groups(size))
    group_of = np.arange(size) // (format.group_size or 1)
    zeros = rng.choice(own, groups) if format.is_integer else None
    scales = rng.choice([-2, 0.25, 1, 8], groups) if format.group_size else None
    row_scales = rng.choice([0.5, 1, 4], size)
    values -= 0 if zeros is None else zeros[:, group_of]
    values *= row_scales[:, None] * (1 if scales is None else scales[:, group_of])
    floats = (None if a is None else harness.put(a, "float32") for a in (scales, zeros, row_scales))
    plain = PlainWeight(harness.put(codes, "uint8"), *floats)
    matrices = Matrices.pack(harness, MatrixShape(format, size, size), [(plain, values)])
    for tokens in (1, 2, 13, size):
        picked = rng.permutation(size)[:tokens]
        np.testing.assert_array_equal(matrices.multiply(np.eye(size)[picked]), values.T[picked])


@every_format
@pytest.mark.parametrize(("rows", "columns"), [(8, 8), (136, 328), (256, 640)])
def test_quant_gemm(harness, rng, format, rows, columns):
    matrices = Matrices.random(harness, rng, format, rows, columns, has_row_scales=rows == 136)
    for tokens in token_counts(harness):
        bias = normal(rng, rows) if tokens % 2 else None
        matrices.check_gemm(normal(rng, tokens, columns), bias)


@main_formats
@pytest.mark.parametrize(
    ("on_cpu", "on_gpu"),
    [((40, 4104), (136, 8200)), ((1032, 72), (17032, 264)), ((64, 1024), (2048, 4096))],
    ids=["split_columns", "more_tiles_than_cores", "whole_tiles"],
)
def test_large_matrices(harness, rng, format, on_cpu, on_gpu):
    rows, columns = on_cpu if harness.device.name == "cpu" else on_gpu
    matrices = Matrices.random(harness, rng, format, rows, columns)
    for tokens in few_token_counts(harness):
        matrices.check_gemm(normal(rng, tokens, columns), normal(rng, rows))


@every_format
@gated_or_not
def test_the_cpu_takes_any_rows_and_columns(harness, rng, format, is_gated):
    if harness.device.name != "cpu":
        pytest.skip("a GPU takes multiples of 8")
    for rows, columns in ((2, 1), (70, 131), (38, 269)):
        matrices = Matrices.random(harness, rng, format, rows, columns, is_gated=is_gated)
        for tokens in few_token_counts(harness):
            matrices.check_gemm(normal(rng, tokens, columns), normal(rng, rows))


@pytest.mark.parametrize(
    "format", [f for f in MAIN_FORMATS if f.group_size and f.element != "fp4"], ids=name_of
)
@pytest.mark.parametrize("scale_type", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("whole_zeros", [True, False], ids=["whole", "fractions"])
def test_scales_and_zero_points_of_any_precision(harness, rng, format, scale_type, whole_zeros):
    options = {"scale_type": scale_type, "whole_zeros": whole_zeros}
    matrices = Matrices.random(harness, rng, format, 72, 392, **options)
    for tokens in few_token_counts(harness):
        matrices.check_gemm(normal(rng, tokens, 392))


def test_the_cpu_refuses_fp4_scales_that_it_would_have_to_round(harness):
    if harness.device.name != "cpu":
        pytest.skip("a GPU rounds them")
    codes, scales = harness.put(np.ones((8, 16)), "uint8"), np.full((8, 1), 0.3)
    plain = PlainWeight(codes, harness.put(scales, "float32"))
    with pytest.raises(Exception, match=r"FP4 scale 0\.3\d* is not a bfloat16"):
        Matrices.pack(harness, MatrixShape(QuantFormat("fp4", 16), 8, 16), [(plain, None)])


@main_formats
def test_tokens_of_very_different_sizes_keep_their_precision(harness, rng, format):
    matrices = Matrices.random(harness, rng, format, 72, 264)
    for tokens in few_token_counts(harness):
        x, sizes = normal(rng, tokens, 264), 2.0 ** rng.integers(-30, 30, (tokens, 1))
        matrices.check(matrices.multiply(x * sizes) / sizes, x, np.zeros(tokens, int), tokens)


@main_formats
def test_a_token_of_zeros_gives_zeros(harness, rng, format):
    matrices = Matrices.random(harness, rng, format, 72, 264)
    for tokens in few_token_counts(harness):
        assert not matrices.multiply(np.zeros((tokens, 264))).any()


@main_formats
@pytest.mark.parametrize(
    ("rows", "columns"),
    [(16, 40), (272, 328), pytest.param(512, 2304, marks=pytest.mark.gpu)],  # a GPU splits the last
)
def test_a_gated_matrix_gives_the_swiglu_of_its_biased_halves(harness, rng, format, rows, columns):
    gated, plain = (  # of the same weights
        Matrices.random(
            harness,
            np.random.default_rng(1),
            format,
            rows,
            columns,
            is_gated=is_gated,
            has_row_scales=True,
        )
        for is_gated in (True, False)
    )
    for tokens in token_counts(harness):
        x, bias = normal(rng, tokens, columns), normal(rng, rows) if tokens % 2 else None
        gated.check(got := gated.multiply(x, bias), x, np.zeros(tokens, int), tokens, bias)
        if is_deterministic(harness):
            halves, out = harness.put(plain.multiply(x, bias)), harness.poisoned(tokens, rows // 2)
            harness.kernels.swiglu(halves, out, tokens)
            np.testing.assert_array_equal(got, harness.get(out))


@main_formats
@pytest.mark.parametrize(
    "activation", [GEGLU, GatedActivation.clamped_swiglu(1.702, 1)], ids=["geglu", "clamped"]
)
@pytest.mark.parametrize("columns", [136, pytest.param(2568, marks=pytest.mark.gpu, id="split")])
def test_a_gated_matrix_takes_any_activation(harness, rng, format, activation, columns):
    gated, plain = (  # of the same weights
        Matrices.random(harness, np.random.default_rng(1), format, 144, columns, is_gated=is_gated)
        for is_gated in (True, False)
    )
    gated = replace(gated, weights=replace(gated.weights, activation=activation))
    for tokens in few_token_counts(harness):
        x, bias, out = normal(rng, tokens, columns), normal(rng, 144), harness.poisoned(tokens, 72)
        harness.kernels.swiglu(harness.put(plain.multiply(x, bias)), out, tokens, activation)
        harness.assert_close(got := gated.multiply(x, bias), harness.get(out))
        assert (got == harness.get(out)).all() or not is_deterministic(harness)


@main_formats
@gated_or_not
@pytest.mark.parametrize("columns", [136, pytest.param(2568, marks=pytest.mark.gpu, id="split")])
def test_each_matrix_of_a_stack_has_its_own_row_of_a_token(harness, rng, format, is_gated, columns):
    matrices = Matrices.random(harness, rng, format, 48, columns, count=3, is_gated=is_gated)
    for tokens in few_token_counts(harness):
        matrices.check_gemm(normal(rng, 3 * tokens, columns), normal(rng, 48))


@pytest.mark.parametrize(("rows", "is_gated"), [(456, False), (768, True)])
def test_scales_in_blocks_give_the_same_bits_with_and_without_the_hint(
    harness, rng, rows, is_gated
):
    shape = MatrixShape(QuantFormat("fp8", 128), rows, 1024, is_gated)
    codes, scales = rng.choice(CODES["fp8"], (rows, 1024)), rng.uniform(1e-4, 1e-3, (6, 8))
    scales = scales[np.arange(rows) // SCALE_BLOCK_ROWS]
    plain = PlainWeight(harness.put(codes, "uint8"), harness.put(scales, "float32"))
    matrices = Matrices.pack(harness, shape, [(plain, codes)])
    hinted = replace(matrices, weights=replace(matrices.weights, has_scale_blocks=True))
    for tokens in token_counts(harness):
        x = normal(rng, tokens, 1024)
        assert (hinted.multiply(x) == matrices.multiply(x)).all()


@gated_or_not
def test_a_gemm_on_the_side_stream(harness, rng, is_gated):
    matrices = Matrices.random(harness, rng, QuantFormat("fp8", 128), 272, 2048, is_gated=is_gated)
    kernels, workspace = harness.kernels, harness.device.new_workspace()
    for tokens in few_token_counts(harness):
        inputs = harness.put(x := normal(rng, tokens, 2048))

        def launch(out, scratch, inputs=inputs, tokens=tokens):
            with kernels.side_stream(workspace, tokens):
                kernels.quant_gemm(inputs, matrices.weights, None, out, tokens, scratch)
            kernels.join_side_stream()

        matrices.check(matrices.run(launch, tokens, tokens), x, np.zeros(tokens, int), tokens)


@pytest.mark.parametrize("count", [1, 3])
def test_bfloat16_weights_skip_the_rest_of_longer_rows(harness, rng, count):
    matrices = Matrices.random(harness, rng, BF16, 48, 136, count=count)
    for tokens in few_token_counts(harness):
        x = normal(rng, count * tokens, 136)
        longer = np.pad(x, [(0, 0), (0, 64)], constant_values=np.nan)
        assert (matrices.multiply(longer) == matrices.multiply(x)).all()


@main_formats
@pytest.mark.parametrize(("count", "width"), [(1, 200), (1, 328), (3, 264)])
def test_input_order_chooses_each_columns_input(harness, rng, format, count, width):
    options = {"count": count, "width": width, "is_gated": count > 1}
    matrices = Matrices.random(harness, rng, format, 80, 264, **options)
    for tokens in few_token_counts(harness):
        matrices.check_gemm(normal(rng, count * tokens, width))


@main_formats
@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_token_that_is_not_a_number_spoils_no_other(harness, rng, format, spoiler):
    matrices = Matrices.random(harness, rng, format, 72, 200)
    for tokens in few_token_counts(harness)[1:]:
        x, others = normal(rng, tokens, 200), np.arange(tokens) != tokens // 2
        x[tokens // 2, [0, 101, 199]] = spoiler
        matrices.check(matrices.multiply(x)[others], x[others], np.zeros(tokens - 1, int), tokens)


@main_formats
@gated_or_not
@pytest.mark.parametrize(
    ("on_cpu", "on_gpu"), [((80, 584), (272, 4104)), ((272, 72), (4112, 328))], ids=["long", "tall"]
)
def test_a_tokens_bits_do_not_depend_on_its_batch(harness, rng, format, is_gated, on_cpu, on_gpu):
    if not is_deterministic(harness):
        pytest.skip("a GPU promises it only when deterministic")
    rows, columns = on_cpu if harness.device.name == "cpu" else on_gpu
    options = {"is_gated": is_gated, "has_row_scales": True}
    matrices = Matrices.random(harness, rng, format, rows, columns, **options)
    *counts, most = token_counts(harness)
    # With a wide range of sizes in a row, the order of a sum shows in its last bits.
    x = normal(rng, most, columns) * 2.0 ** rng.integers(-8, 1, (most, columns))
    whole = matrices.multiply(x, bias := normal(rng, rows))
    for tokens in counts:
        picked = rng.permutation(most)[:tokens]
        np.testing.assert_array_equal(matrices.multiply(x[picked], bias), whole[picked])


def test_bfloat16_on_the_cpu_has_the_bits_of_matmul(harness, rng):
    if harness.device.name != "cpu":
        pytest.skip("a GPU has two kernels")
    matrices, x = Matrices.random(harness, rng, BF16, 72, 200), normal(rng, 7, 200)
    out = harness.poisoned(7, 72)
    harness.kernels.matmul(harness.put(x), harness.matrix(matrices.values[0]), None, out, 7)
    np.testing.assert_array_equal(matrices.multiply(x), harness.get(out))


@main_formats
@pytest.mark.parametrize("kind", ["first", "delta", "normed_delta"])
@pytest.mark.parametrize(("columns", "width"), [(328, None), (4096, None), (264, 328)])
def test_a_norm_before_the_gemm_gives_what_the_two_ops_give(
    harness, rng, format, kind, columns, width
):
    matrices = Matrices.random(harness, rng, format, 40, columns, width=width)
    width = width or columns
    # With powers of two, the order of a norm's factors does not change its rounding.
    offset = float(kind == "normed_delta")
    weight, delta_weight = (
        harness.put(row, "bfloat16") for row in rng.choice([-2, 0.5, 1], (2, width)) - offset
    )
    options = (offset, delta_weight, harness.put([0.75], "bfloat16")) if offset else ()
    for tokens in (1, 9, 70):
        residual = normal(rng, tokens, width) * 2.0 ** rng.integers(-4, 12, (tokens, 1))
        delta = harness.put(normal(rng, tokens, width)) if kind != "first" else None
        if offset:  # whole numbers, whose squares have the same sum in any order
            harness.set(delta, rng.integers(-9, 10, (tokens, width)))
        apart, fused = (
            DeferredNorm(
                harness.put(residual, "float32"),
                delta,
                weight,
                1e-5,
                harness.put(0 * residual),
                *options,
            )
            for _ in range(2)
        )
        run_norm(harness.kernels, apart, tokens)

        def launch(out, scratch, norm=fused, tokens=tokens):
            harness.kernels.norm_quant_gemm(norm, matrices.weights, None, out, tokens, scratch)

        got = matrices.run(launch, tokens, tokens)
        matrices.check(got, harness.get(apart.out), np.zeros(tokens, int), tokens)
        np.testing.assert_array_equal(harness.get(fused.residual), harness.get(apart.residual))
