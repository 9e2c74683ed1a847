"""Routing and both projections of the experts in one op, for a few tokens on a GPU."""

import numpy as np
import pytest

from tandem.ops.quant_gemm import QuantFormat
from tests.ops.harness import normal
from tests.ops.quant_matrices import BF16, MAIN_FORMATS, UNWRITTEN, Matrices, name_of
from tests.ops.test_moe import empty_routing, reference_routing

pytestmark = pytest.mark.gpu

INT4 = QuantFormat("int4", 64)


class Experts:
    def __init__(self, harness, rng, formats, count, hidden, size, has_bias=False, **options):
        self.harness, self.rng, self.count = harness, rng, count
        options |= {"count": count}
        self.up = Matrices.random(
            harness, rng, formats[0], 2 * size, hidden, is_gated=True, **options
        )
        self.down = Matrices.random(harness, rng, formats[1], hidden, size, count=count)
        self.biases = [normal(rng, count, n) if has_bias else None for n in (2 * size, hidden)]

    def run(self, x, logits, is_real, top_k, sigmoid=False, groups=(1, 1), bias=None, **vectors):
        """Returns both projections' results, and the routing."""
        harness, kernels, tokens = self.harness, self.harness.kernels, len(x)
        routing, rows = empty_routing(harness, tokens, self.count, top_k), tokens * top_k
        inputs, gated = harness.put(x), harness.poisoned(rows, self.down.values.shape[2])
        biases = [None if b is None else harness.put(b.ravel(), "bfloat16") for b in self.biases]
        parts = np.hstack([logits / 4, 3 * logits / 4, np.full((tokens, 8), np.nan)])
        scores = (harness.put(is_real - 1, "int32"), harness.put(parts, "float32"))
        bias = None if bias is None else harness.put(bias, "float32")
        scratch = harness.put(np.zeros(1 << 20), "uint8")

        def launch(out, _):
            projections = tuple(
                kernels.bind_projection(own, each.weights, routing, target, tokens, scratch, b)
                for own, each, target, b in zip(
                    (inputs, gated), (self.up, self.down), (gated, out), biases, strict=True
                )
            )
            kernels.moe_route(
                *scores, bias, sigmoid, groups, routing, tokens, **vectors, projections=projections
            )

        got = self.down.run(launch, rows, rows)
        return harness.get(gated), got, routing

    def check(self, tokens, top_k, real=None, sigmoid=False, groups=(1, 1), has_bias=False):
        harness, rng, real = self.harness, self.rng, tokens if real is None else real
        x, logits = normal(rng, tokens, self.up.values.shape[2]), normal(rng, tokens, self.count)
        logits += 0.01 * rng.random(logits.shape)  # no ties
        logits[:, -1] += 5  # an expert with every token
        x[real:] = logits[real:] = np.nan
        bias = rng.normal(0, 0.02, self.count) if has_bias else np.zeros(self.count)
        counted = harness.put(np.ones(self.count), "int32")
        options = (top_k, sigmoid, groups, bias if has_bias else None)
        is_real, rows = np.arange(tokens) < real, real * top_k
        gated, got, routing = self.run(x, logits, is_real, *options, expert_tokens=counted)

        expected = [
            reference_routing(each, bias, sigmoid, *groups, top_k) for each in logits[:real]
        ]
        choices = np.array([best for best, _ in expected], int).ravel()
        used = np.bincount(choices, minlength=self.count)
        assert (harness.get(counted) == 1 + used).all()
        assert ((harness.get(routing.counts) > 0) == (used > 0)).all()
        assert (got[rows:] == UNWRITTEN).all() and np.isnan(gated[rows:]).all()
        if real:
            weights = harness.get(routing.topk_weights)[:real]
            np.testing.assert_allclose(weights, [scores for _, scores in expected], rtol=1e-5)
            first, second = (None if b is None else b[choices] for b in self.biases)
            self.up.check(gated[:rows], np.repeat(x[:real], top_k, 0), choices, tokens, first)
            self.down.check(got[:rows], gated[:rows], choices, tokens, second)


@pytest.mark.parametrize("format", [*MAIN_FORMATS, QuantFormat("fp4", 32)], ids=name_of)
@pytest.mark.parametrize(("hidden", "size", "has_bias"), [(200, 72, False), (1160, 1096, True)])
def test_each_format(harness, rng, format, hidden, size, has_bias):
    experts = Experts(harness, rng, (format, format), 4, hidden, size, has_bias)
    for tokens, real in ((1, 1), (2, 0), (4, 3), (8, 8)):
        experts.check(tokens, 3, real)


@pytest.mark.parametrize(
    ("count", "top_k", "sigmoid", "groups", "has_bias"),
    [
        (8, 8, False, (1, 1), False),
        (64, 6, False, (1, 1), True),
        (256, 8, True, (8, 4), True),
        (512, 16, False, (1, 1), False),
        (200, 40, True, (1, 1), True),  # too many rows for one kernel, at 8 tokens
    ],
)
def test_each_kind_of_routing(harness, rng, count, top_k, sigmoid, groups, has_bias):
    experts = Experts(harness, rng, (BF16, BF16), count, 328, 136)
    for tokens in (1, 3, 8):
        experts.check(tokens, top_k, None, sigmoid, groups, has_bias)


@pytest.mark.parametrize(
    ("formats", "options", "tokens"),
    [
        ((INT4, QuantFormat("int8", 64)), {}, 2),
        ((INT4, INT4), {"width": 256}, 2),
        ((INT4, INT4), {}, 9),
    ],
    ids=["two formats", "reordered", "many tokens"],
)
def test_what_one_kernel_cannot_do_takes_several(harness, rng, formats, options, tokens):
    Experts(harness, rng, formats, 8, 256, 128, **options).check(tokens, 3)


def test_the_routers_bias_and_scales_apply(harness, rng):
    logits, bias, scales = rng.normal(0, 1, (2, 40)), rng.normal(0, 1, 40), rng.uniform(1, 2, 40)
    vectors = {"logit_bias": bias, "expert_scales": scales}
    vectors = {name: harness.put(values, "float32") for name, values in vectors.items()}
    experts = Experts(harness, rng, (BF16, BF16), 40, 64, 32)
    *_, routing = experts.run(normal(rng, 2, 64), logits, np.ones(2), 4, **vectors)
    for own, weights in zip(logits, harness.get(routing.topk_weights), strict=True):
        best, scores = reference_routing(own + bias, 0, False, 1, 1, 4)
        np.testing.assert_allclose(weights, scores / scores.sum() * scales[best], rtol=1e-5)


def test_a_token_that_has_overflowed_spoils_no_other(harness, rng):
    experts = Experts(harness, rng, (INT4, INT4), 40, 192, 64)
    x, logits = normal(rng, 3, 192), rng.normal(0, 1, (3, 40))
    _, healthy, _ = experts.run(x, logits, np.ones(3), 20)
    x[1] = logits[1] = np.nan
    _, got, _ = experts.run(x, logits, np.ones(3), 20)
    assert np.isnan(got[20:40]).all()
    np.testing.assert_array_equal(*(np.delete(each, range(20, 40), 0) for each in (got, healthy)))
