import numpy as np
import pytest

from tandem.ops.moe import Routing
from tandem.ops.quant_gemm import QuantWeights
from tests.ops.harness import Row, normal

GROUP = 64


def pack(harness, weights, bits):
    """Of [count, outputs, inputs]."""
    size = harness.kernels.quant_weight_bytes(*weights.shape[1:], bits)
    matrices = QuantWeights(harness.device.allocate_weights(len(weights), size), bits)
    for index, weight in enumerate(weights):
        harness.kernels.quantize_weight(plain := harness.put(weight, "bfloat16"), matrices, index)
        harness.get(plain)  # waits
    return matrices


def exact_weights(rng, count, outputs, inputs, bits):
    """Which lose nothing at that many bits. Every group has a scale of its own."""
    end = 2 ** (min(bits, 8) - 1)
    integers = rng.integers(-end, end, (count, outputs, inputs))
    integers[..., ::GROUP] = -end
    scales = rng.choice([-2, -1, 0.5, 4], (count, outputs, -(-inputs // GROUP))) / end
    return integers * np.repeat(scales, GROUP, -1)[..., :inputs]


def routing_for(harness, tokens, experts, chosen):
    counts, expert_rows = np.zeros(experts), np.full((experts, tokens), -1)
    topk_weights = harness.poisoned(tokens, chosen, dtype="float32")
    return Routing(topk_weights, harness.put(counts, "int32"), harness.put(expert_rows, "int32"))


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize(
    ("count", "outputs", "inputs"),
    [(1, 8, 8), (1, 136, 5128), (3, 40, 136), (1, 4232, 72), (1, 8456, 136)],
)
def test_packed_matmul(harness, rng, count, outputs, inputs, bits):
    weights = exact_weights(rng, count, outputs, inputs, bits)
    matrices, x = pack(harness, weights, bits), normal(rng, 301, count, inputs)
    expected, x = (x.transpose(1, 0, 2) @ weights.mT).transpose(1, 0, 2), x.reshape(-1, inputs)
    x_tensor, bias = harness.put(x), normal(rng, outputs, scale=10)
    for tokens in (1, 2, 3, 8, 13, 29, 101, 300):
        out, has_bias = harness.poisoned((tokens + 1) * count, outputs), tokens % 2
        bias_tensor = harness.put(bias, "bfloat16") if has_bias else None
        harness.kernels.quant_gemm(x_tensor, matrices, bias_tensor, out, tokens)
        got = harness.get(out).reshape(-1, count, outputs)
        harness.assert_close(got[:-1], expected[:tokens] + has_bias * bias)
        assert np.isnan(got[-1]).all()


@pytest.mark.parametrize(("bits", "most_of_plain_error"), [(4, 0.9), (8, 1.1)])
def test_quantizing_is_as_close_as_symmetric_rounding(harness, rng, bits, most_of_plain_error):
    weight = normal(rng, 40, 3 * GROUP) * np.repeat([1, 1 / 1024, 64], GROUP)
    weight[7] = 0
    out = harness.poisoned(3 * GROUP, 40)
    identity = harness.put(np.eye(3 * GROUP))
    harness.kernels.quant_gemm(identity, pack(harness, weight[None], bits), None, out, 3 * GROUP)
    got = harness.get(out).T
    assert (got[7] == 0).all()
    got, groups = (np.delete(w, 7, 0).reshape(-1, GROUP) for w in (got, weight))
    step = np.abs(groups).max(-1, keepdims=True) / (2 ** (bits - 1) - 1)
    error, plain = (got - groups) / step, np.rint(groups / step) - groups / step
    assert np.linalg.norm(error) < most_of_plain_error * np.linalg.norm(plain)
    assert np.abs(error).max() < 2


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("tokens", [1, 9, 70, 700])
@pytest.mark.parametrize("spread", [False, True])
def test_each_row_is_multiplied_by_its_own_expert(harness, rng, tokens, bits, spread):
    experts, chosen, outputs, inputs = 37, 3, 136, 200
    weights = exact_weights(rng, experts, outputs, inputs, bits)
    likings = rng.random((tokens, experts)) + np.eye(experts)[35] - np.eye(experts)[4]
    choices = np.argsort(-likings)[:, :chosen].reshape(-1)  # one gets all tokens, and one none
    expert_rows = np.full((experts, tokens), -1)
    for expert in range(experts):
        own = rng.permutation(np.flatnonzero(choices == expert))
        expert_rows[expert, : len(own)] = own
    routing = routing_for(harness, tokens, experts, chosen)
    harness.set(routing.counts, (expert_rows >= 0).sum(1))
    harness.set(routing.expert_rows, expert_rows)
    x = normal(rng, tokens * (1 if spread else chosen), inputs)
    out = harness.poisoned(tokens * chosen + 1, outputs)
    harness.kernels.moe_gemm(
        harness.put(x), pack(harness, weights, bits), routing, out, tokens, spread
    )
    rows = np.repeat(x, chosen, 0) if spread else x
    expected = [weights[expert] @ row for expert, row in zip(choices, rows, strict=True)]
    harness.assert_close(harness.get(out)[:-1], np.array(expected))
    assert np.isnan(harness.get(out)[-1]).all()


def choose(logits, bias, sigmoid, groups, kept, chosen):
    scores = 1 / (1 + np.exp(-logits)) if sigmoid else np.exp(logits) / np.exp(logits).sum()
    keys = (scores + bias).reshape(groups, -1)
    keys[np.argsort(-np.sort(keys)[:, -2:].sum(1), kind="stable")[kept:]] = -np.inf
    best = np.argsort(-keys.reshape(-1), kind="stable")[:chosen]
    return best, scores[best]


@pytest.mark.parametrize(
    ("experts", "chosen", "sigmoid", "groups", "has_bias"),
    [
        (8, 8, False, (1, 1), False),
        (64, 6, False, (1, 1), True),
        (256, 8, True, (8, 4), True),
        (1100, 3, True, (1, 1), False),
    ],
)
def test_routing_takes_the_best_experts_and_skips_padding(
    harness, rng, experts, chosen, sigmoid, groups, has_bias
):
    bound, routing = (
        harness.batch([Row([5] * 20)], [(0, 20)]),
        routing_for(harness, 23, experts, chosen),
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
        *(choose(row, bias, sigmoid, *groups, chosen) for row in parts[:20].sum(1, np.float64)),
        strict=True,
    )
    np.testing.assert_allclose(harness.get(routing.topk_weights)[:20], topk_weights, rtol=1e-5)
    counts, expert_rows = harness.get(routing.counts), harness.get(routing.expert_rows)
    for expert in range(experts):
        expected = np.flatnonzero(np.ravel(best) == expert).tolist()
        assert sorted(expert_rows[expert, : counts[expert]]) == expected


def test_logits_that_are_not_numbers_still_give_each_token_its_experts(harness):
    bound, routing = harness.batch([Row([5] * 4)], [(0, 4)]), routing_for(harness, 7, 8, 3)
    logits = harness.poisoned(7, 16, dtype="float32")
    harness.kernels.moe_route(bound.buffers.token_rows, logits, None, False, (1, 1), routing, 7)
    assert harness.get(routing.counts).tolist() == [4, 4, 4, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("least_total", "adds"), [(None, False), (0, True), (1.5, False)])
def test_mix_weighs_the_results_and_ends_the_routing(harness, rng, least_total, adds):
    bound, routing = harness.batch([Row([5] * 6)], [(0, 6)]), routing_for(harness, 9, 8, 3)
    results, before, topk_weights = (
        normal(rng, 9, 3, 1032),
        normal(rng, 9, 1032),
        rng.random((9, 3)),
    )
    harness.set(routing.topk_weights, topk_weights)
    harness.set(routing.counts, np.arange(8))
    out = harness.put(before)
    rows, flat = bound.buffers.token_rows, harness.put(results.reshape(27, -1))
    harness.kernels.moe_combine(rows, flat, routing, least_total, 2.5, adds, out, 9)
    if least_total is not None:
        topk_weights /= np.maximum(topk_weights.sum(1, keepdims=True), least_total)
    expected = 2.5 * (topk_weights[..., None] * results).sum(1) + adds * before
    harness.assert_close(harness.get(out)[:6], expected[:6])
    assert not harness.get(routing.counts).any()
