"""The ops that give top logprobs and prompt logprobs."""

import numpy as np
import pytest

from tests.ops import oracles
from tests.ops.harness import Row, normal
from tests.ops.test_sampling import decoding, run_sampler


@pytest.mark.parametrize("vocab", [3, 331, 50_000, 50_001])
def test_top_logprobs_gives_what_sorting_would_with_the_bits_of_sample(harness, rng, vocab):
    counts = [20, 0, -1, 5, 1, 20]
    logits = normal(rng, len(counts), vocab, scale=3)  # with many ties
    logits[-1] = 1
    _, targets, sampled = run_sampler(
        harness, [decoding([0], seed=i) for i in range(len(counts))], logits
    )
    out = (harness.put(np.full((8, 21), -7), "int32"), harness.poisoned(8, 21, dtype="float32"))
    inputs = (
        harness.put(logits, "float32"),
        harness.put(targets, "int32"),
        harness.put(counts, "int32"),
    )
    harness.kernels.top_logprobs(*inputs, out, 2, len(counts))
    tokens, logprobs = map(harness.get, out)
    assert (tokens[[0, 1, 4]] == -7).all()
    for row, count in ((row, count) for row, count in enumerate(counts) if count >= 0):
        best = [targets[row], *oracles.top_tokens(logits[row], count)]
        assert tokens[2 + row].tolist() == best + [-1] * (count - vocab) + [-7] * (20 - count)
        exact = np.log(oracles.softmax(logits[row]))[best]
        np.testing.assert_allclose(logprobs[2 + row, : len(best)], exact, atol=1e-5)
        assert logprobs[2 + row, 0] == sampled[row]


def test_gather_prompt_targets_finds_a_chunk_behind_rows_that_ran_fewer_tokens_than_planned(
    harness,
):
    rows = [decoding([1, 2]), Row(list(range(10, 30)), computed=4)]
    bound = harness.batch(rows, [(0, 3), (1, 8)], width=3)
    packed, targets = harness.put([0] * 5, "int32"), harness.put([0] * 5, "int32")
    harness.kernels.gather_prompt_targets(bound, 1, 3, packed, targets, 5)
    assert harness.get(packed).tolist() == [4, 5, 6, 7, 8]
    assert harness.get(targets).tolist() == [18, 19, 20, 21, 22]
