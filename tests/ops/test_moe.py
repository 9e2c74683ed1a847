"""The ops of a mixture of experts: routing, the grouped GEMM and combining."""

import numpy as np
import pytest

from tandem.ops.moe import Routing
from tests.ops.harness import Row, normal
from tests.ops.test_quant_gemm import exact_weights, quantize


def empty_routing(harness, tokens, experts, top_k):
    counts, expert_rows = np.zeros(experts), np.full((experts, tokens), -1)
    topk_weights = harness.poisoned(tokens, top_k, dtype="float32")
    return Routing(topk_weights, harness.put(counts, "int32"), harness.put(expert_rows, "int32"))


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("tokens", [1, 9, 70, 700])
@pytest.mark.parametrize("spread", [False, True])
def test_each_row_is_multiplied_by_its_own_expert(harness, rng, tokens, bits, spread):
    experts, top_k, outputs, inputs = 37, 3, 136, 200
    weights = exact_weights(rng, experts, outputs, inputs, bits)
    affinities = rng.random((tokens, experts)) + np.eye(experts)[35] - np.eye(experts)[4]
    choices = np.argsort(-affinities)[:, :top_k].reshape(-1)  # one gets all tokens, and one none
    expert_rows = np.full((experts, tokens), -1)
    for expert in range(experts):
        own = rng.permutation(np.flatnonzero(choices == expert))
        expert_rows[expert, : len(own)] = own
    routing = empty_routing(harness, tokens, experts, top_k)
    harness.set(routing.counts, (expert_rows >= 0).sum(1))
    harness.set(routing.expert_rows, expert_rows)
    x = normal(rng, tokens * (1 if spread else top_k), inputs)
    out = harness.poisoned(tokens * top_k + 1, outputs)
    harness.kernels.moe_gemm(
        harness.put(x), quantize(harness, weights, bits), routing, out, tokens, spread
    )
    rows = np.repeat(x, top_k, 0) if spread else x
    expected = [weights[expert] @ row for expert, row in zip(choices, rows, strict=True)]
    harness.assert_close(harness.get(out)[:-1], np.array(expected))
    assert np.isnan(harness.get(out)[-1]).all()


def reference_routing(logits, bias, sigmoid, groups, kept, top_k):
    scores = 1 / (1 + np.exp(-logits)) if sigmoid else np.exp(logits) / np.exp(logits).sum()
    keys = (scores + bias).reshape(groups, -1)
    keys[np.argsort(-np.sort(keys)[:, -2:].sum(1), kind="stable")[kept:]] = -np.inf
    best = np.argsort(-keys.reshape(-1), kind="stable")[:top_k]
    return best, scores[best]


@pytest.mark.parametrize(
    ("experts", "top_k", "sigmoid", "groups", "has_bias"),
    [
        (8, 8, False, (1, 1), False),
        (64, 6, False, (1, 1), True),
        (256, 8, True, (8, 4), True),
        (1100, 3, True, (1, 1), False),
    ],
)
def test_routing_takes_the_best_experts_and_skips_padding(
    harness, rng, experts, top_k, sigmoid, groups, has_bias
):
    bound, routing = (
        harness.batch([Row([5] * 20)], [(0, 20)]),
        empty_routing(harness, 23, experts, top_k),
    )
    parts = rng.normal(0, 1, (23, 2, experts)).astype(np.float32)
    parts[3] = 0  # a tie of all
    bias = rng.normal(-1, 0.03, experts).astype(np.float32) * has_bias
    logits = harness.put(parts.reshape(23, -1), "float32")
    bias_tensor = harness.put(bias, "float32") if has_bias else None
    harness.kernels.moe_route(
        bound.buffers.token_rows, logits, bias_tensor, sigmoid, groups, routing, 23
    )
    best, topk_weights = zip(
        *(
            reference_routing(row, bias, sigmoid, *groups, top_k)
            for row in parts[:20].sum(1, np.float64)
        ),
        strict=True,
    )
    np.testing.assert_allclose(harness.get(routing.topk_weights)[:20], topk_weights, rtol=1e-5)
    counts, expert_rows = harness.get(routing.counts), harness.get(routing.expert_rows)
    for expert in range(experts):
        expected = np.flatnonzero(np.ravel(best) == expert).tolist()
        assert sorted(expert_rows[expert, : counts[expert]]) == expected


def test_logits_that_are_not_numbers_still_give_each_token_its_experts(harness):
    bound, routing = harness.batch([Row([5] * 4)], [(0, 4)]), empty_routing(harness, 7, 8, 3)
    logits = harness.poisoned(7, 16, dtype="float32")
    harness.kernels.moe_route(bound.buffers.token_rows, logits, None, False, (1, 1), routing, 7)
    assert harness.get(routing.counts).tolist() == [4, 4, 4, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("min_total", "accumulate"), [(None, False), (0, True), (1.5, False)])
def test_combine_weighs_the_results_and_resets_the_counts(harness, rng, min_total, accumulate):
    bound, routing = harness.batch([Row([5] * 6)], [(0, 6)]), empty_routing(harness, 9, 8, 3)
    results, before, topk_weights = (
        normal(rng, 9, 3, 1032),
        normal(rng, 9, 1032),
        rng.random((9, 3)),
    )
    harness.set(routing.topk_weights, topk_weights)
    harness.set(routing.counts, np.arange(8))
    out = harness.put(before)
    rows, flat = bound.buffers.token_rows, harness.put(results.reshape(27, -1))
    harness.kernels.moe_combine(rows, flat, routing, min_total, 2.5, accumulate, out, 9)
    if min_total is not None:
        topk_weights /= np.maximum(topk_weights.sum(1, keepdims=True), min_total)
    expected = 2.5 * (topk_weights[..., None] * results).sum(1) + accumulate * before
    harness.assert_close(harness.get(out)[:6], expected[:6])
    assert not harness.get(routing.counts).any()
