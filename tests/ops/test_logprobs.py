"""The ops that only some requests use: think, grammar masks and rank."""

import numpy as np
import pytest

from tandem.core.reasoning import Reasoning
from tandem.core.sampling_params import SamplingParams
from tests.ops import oracles
from tests.ops.harness import Row, normal
from tests.ops.test_sampling import decoding, run

OPEN, CLOSE, END = 3, 4, 2
GREEDY = SamplingParams(temperature=0)


def test_think_closes_the_reasoning_at_its_budget_or_at_an_end_token(harness, rng):
    def some(count):
        return rng.choice([OPEN, CLOSE, 5], count, p=[0.35, 0.15, 0.5]).tolist()

    rows = [
        decoding(
            some(2 + i % 5) if i % 20 else [CLOSE, 5, OPEN, *[5] * 1500, *some(1)],
            prompt_length=2,
            drafts=some(2),
            end_tokens=(END,),
            params=GREEDY,
            reasoning=Reasoning(OPEN, CLOSE, i % 2 == 1, int(rng.choice([0, 1, 3, 1502, 9999]))),
        )
        for i in range(300)
    ]
    logits = normal(rng, 3 * len(rows), 7)
    _, tokens, logprobs = run(harness, rows, logits, width=3)
    drawn = logits.argmax(-1)
    expected = [oracles.think(rows[s // 3], s % 3, token) for s, token in enumerate(drawn)]
    assert tokens.tolist() == expected
    assert 100 < (tokens != drawn).sum() < 500
    exact = np.log(oracles.softmax(logits)[np.arange(len(tokens)), tokens])
    np.testing.assert_allclose(logprobs, exact, atol=1e-5)


@pytest.mark.parametrize("vocab", [31, 331, 50_001])
def test_a_mask_leaves_only_its_tokens_and_wins_over_a_ban(harness, rng, vocab):
    params = SamplingParams(temperature=2, top_n_sigma=2, bad_token_sequences=[(9,)])
    rows = [
        decoding([1], drafts=[5], seed=i, params=params, grammar="-" if i else None)
        for i in range(8)
    ]
    allowed = rng.random((16, -(-vocab // 32) * 32)) < 0.3
    allowed[:, 9], allowed[-1] = True, np.arange(allowed.shape[1]) == 9
    masks = harness.put(np.packbits(allowed, -1, bitorder="little").view(np.int32), "int32")
    logits = normal(rng, 16, vocab, scale=3)
    scores, tokens, _ = run(harness, rows, logits, width=2, masks=masks)
    for slot, raw in enumerate(logits[:-1]):
        expected = oracles.penalize(raw, rows[slot // 2], slot % 2)
        expected = np.where(allowed[slot, :vocab] | (slot < 2), expected, -np.inf)
        np.testing.assert_array_equal(scores[slot], expected)
        assert tokens[slot] == oracles.sample(expected, rows[slot // 2], 1 + slot % 2)
    assert tokens[-1] == 9


def test_a_row_whose_slots_are_struck_out_stays_where_it_was(harness):
    bound = harness.batch([decoding([1, 2, 3], drafts=[4]), Row([1, 2, 3])], [(0, 2), (1, 3)], 2)
    harness.set(bound.buffers.slot_tokens, [-1] * 4)
    harness.kernels.verify(bound, 2)
    harness.kernels.update(bound, 2)
    assert harness.get(bound.batch.length).tolist() == [3, 3]
    assert harness.get(bound.batch.computed).tolist() == [2, 2]


@pytest.mark.parametrize("vocab", [3, 331, 50_001])
def test_rank_gives_what_sorting_would_with_the_bits_of_sample(harness, rng, vocab):
    counts = [20, 0, -1, 5, 1, 20]
    logits = normal(rng, len(counts), vocab, scale=3)  # with many ties
    logits[-1] = 1
    _, targets, sampled = run(harness, [decoding([0], seed=i) for i in range(len(counts))], logits)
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
        best = [targets[row], *oracles.likeliest(logits[row], count)]
        assert tokens[2 + row].tolist() == best + [-1] * (count - vocab) + [-7] * (20 - count)
        exact = np.log(oracles.softmax(logits[row]))[best]
        np.testing.assert_allclose(logprobs[2 + row, : len(best)], exact, atol=1e-5)
        assert logprobs[2 + row, 0] == sampled[row]


def test_pick_prompt_finds_a_chunk_behind_rows_that_ran_fewer_tokens_than_planned(harness):
    rows = [decoding([1, 2]), Row(list(range(10, 30)), computed=4)]
    bound = harness.batch(rows, [(0, 3), (1, 8)], width=3)
    packed, targets = harness.put([0] * 5, "int32"), harness.put([0] * 5, "int32")
    harness.kernels.gather_prompt_targets(bound, 1, 3, packed, targets, 5)
    assert harness.get(packed).tolist() == [4, 5, 6, 7, 8]
    assert harness.get(targets).tolist() == [18, 19, 20, 21, 22]
