"""Penalties, filters, grammar masks and the reasoning budget, against sorting in NumPy."""

import numpy as np
import pytest

from tandem.core.reasoning import Reasoning
from tandem.core.sampling_params import SamplingParams
from tests.ops import oracles
from tests.ops.harness import Row, normal

OPEN, CLOSE, END = 3, 4, 2
GREEDY = SamplingParams(temperature=0)
FILTERS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.3},
    {"temperature": 2, "top_k": 1},
    {"temperature": 2, "top_k": 7},
    {"top_k": 10**6},
    {"top_p": 0},
    {"temperature": 1.5, "top_p": 0.4},
    {"temperature": 2, "min_p": 0.2},
    {"temperature": 5, "top_n_sigma": 1},
    {"temperature": 3, "top_k": 20, "top_p": 0.6, "min_p": 0.05, "top_n_sigma": 3},
]


def decoding(tokens, **fields):
    return Row(tokens, computed=len(tokens) - 1, **fields)


def run_sampler(harness, rows, logits, width=1, masks=None):
    bound = harness.batch(rows, [(i, width) for i in range(len(rows))], width)
    raw, scores = harness.put(logits, "float32"), harness.poisoned(*logits.shape, dtype="float32")
    harness.kernels.sample(bound, raw, scores, len(rows), masks)
    return (
        harness.get(scores),
        harness.get(bound.buffers.sampled),
        harness.get(bound.buffers.logprobs),
    )


@pytest.mark.parametrize("vocab", [3, 331, 50_000, 50_001])
def test_sample_draws_what_sorting_would(harness, rng, vocab):
    rows = [
        decoding([0] * (1 + seed), seed=2**64 - 1 - seed * 977, params=SamplingParams(**filters))
        for filters in FILTERS
        for seed in range(6)
    ]
    logits = normal(rng, len(rows), vocab, scale=3)  # coarse enough to have many ties
    _, tokens, logprobs = run_sampler(harness, rows, logits)
    expected = [
        oracles.sample(x, row, len(row.tokens)) for x, row in zip(logits, rows, strict=True)
    ]
    assert tokens.tolist() == expected
    exact = np.log(oracles.softmax(logits)[np.arange(len(rows)), tokens])
    np.testing.assert_allclose(logprobs, exact, atol=1e-5)


@pytest.mark.parametrize("vocab", [50_000, 50_001])
def test_a_row_has_the_same_bits_alone_and_anywhere_in_a_batch(harness, rng, vocab):
    logits = rng.normal(0, 3, (1, vocab))
    for fields in (FILTERS[0], FILTERS[2], FILTERS[-1], {"repetition_penalty": 1.3}):
        row = decoding([0, 5], seed=9, params=SamplingParams(**fields))
        _, [token], [logprob] = run_sampler(harness, [row], logits)
        _, tokens, logprobs = run_sampler(harness, [row] * 70, logits.repeat(70, 0))
        assert (set(tokens), set(logprobs)) == ({token}, {logprob})


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_samples_follow_the_distribution(harness, rng, vary):
    params, draws = SamplingParams(temperature=1.3, top_k=12, top_p=0.9), 1500
    logits = normal(rng, 40)
    rows = [
        decoding([0], seed=i, params=params)
        if vary == "seed"
        else decoding([0] * (i + 1), params=params)
        for i in range(draws)
    ]
    _, tokens, _ = run_sampler(harness, rows, np.tile(logits, (draws, 1)))
    expected, counts = (
        draws * oracles.distribution(logits, params),
        np.bincount(tokens, minlength=40),
    )
    kept = expected > 0
    assert counts[~kept].sum() == 0
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_square < 31.3  # exceeded once in 1,000 times with 11 degrees of freedom


def test_penalties_count_drafts_as_history_and_leave_logprobs_alone(harness, rng):
    settings = [
        {"repetition_penalty": 1.7},
        {"frequency_penalty": 0.8, "presence_penalty": -0.3},
        {"logit_bias": {3: 9.5, 1330: -100}},
        {"min_tokens": 4},
        {"bad_token_sequences": [(9,), (7, 8), (7, 5, 4), (6, 5, 5, 7, 11)]},
        {"repetition_penalty": 0.6, "frequency_penalty": 2, "min_tokens": 9, "top_k": 5},
    ]
    rows = [
        decoding(
            [1, 6, 1, 6, 5, 5, 7],
            prompt_length=4,
            drafts=[5, 1],
            end_tokens=(2, 30),
            params=SamplingParams(**fields),
        )
        for fields in settings
    ]
    logits = normal(rng, 3 * len(rows), 1331, scale=2)
    scores, tokens, logprobs = run_sampler(harness, rows, logits, width=3)
    for slot, raw in enumerate(logits):
        row, drafts_before = rows[slot // 3], slot % 3
        expected = oracles.penalize(raw, row, drafts_before)
        np.testing.assert_allclose(scores[slot], expected, atol=1e-5)
        assert tokens[slot] == oracles.sample(expected, row, 7 + drafts_before)
        assert logprobs[slot] == pytest.approx(np.log(oracles.softmax(raw)[tokens[slot]]), abs=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 0.0, 3e38])
def test_degenerate_logits_still_give_a_token_of_the_vocabulary(harness, value):
    rows = [decoding([0], params=SamplingParams(**filters)) for filters in FILTERS]
    logits = np.full((len(rows), 100), value)
    _, tokens, _ = run_sampler(harness, rows, logits)
    assert all(0 <= token < 100 for token in tokens)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38, -3e38])
@pytest.mark.parametrize("vocab", [3, 50_001])
def test_one_non_finite_logit_marks_its_own_slot_even_if_it_is_masked(harness, rng, value, vocab):
    styles = [*FILTERS, {"bad_token_sequences": [[1]]}, {"logit_bias": {0: 100}}]
    rows = [decoding([0], params=SamplingParams(**style)) for style in styles for _ in range(2)]
    logits = normal(rng, len(rows), vocab)
    _, clean_tokens, clean_logprobs = run_sampler(harness, rows, logits)
    logits[np.arange(0, len(rows), 2), [*rng.integers(vocab, size=len(FILTERS)), 1, 1]] = value
    _, tokens, logprobs = run_sampler(harness, rows, logits)
    assert np.isfinite(clean_logprobs).all() and np.isnan(logprobs[::2]).all()
    assert ((tokens >= 0) & (tokens < vocab)).all()
    assert (tokens == clean_tokens)[1::2].all() and (logprobs == clean_logprobs)[1::2].all()


def test_sample_closes_the_reasoning_at_its_budget_or_at_an_end_token(harness, rng):
    def random_tokens(count):
        return rng.choice([OPEN, CLOSE, 5], count, p=[0.35, 0.15, 0.5]).tolist()

    rows = [
        decoding(
            random_tokens(2 + i % 5)
            if i % 20
            else [CLOSE, 5, OPEN, *[5] * 1500, *random_tokens(1)],
            prompt_length=2,
            drafts=random_tokens(2),
            end_tokens=(END,),
            params=GREEDY,
            reasoning=Reasoning(OPEN, CLOSE, i % 2 == 1, int(rng.choice([0, 1, 3, 1502, 9999]))),
        )
        for i in range(300)
    ]
    logits = normal(rng, 3 * len(rows), 7)
    _, tokens, logprobs = run_sampler(harness, rows, logits, width=3)
    drawn = logits.argmax(-1)
    expected = [
        oracles.apply_reasoning_budget(rows[s // 3], s % 3, token) for s, token in enumerate(drawn)
    ]
    assert tokens.tolist() == expected
    assert 100 < (tokens != drawn).sum() < 500
    exact = np.log(oracles.softmax(logits)[np.arange(len(tokens)), tokens])
    np.testing.assert_allclose(logprobs, exact, atol=1e-5)


@pytest.mark.parametrize("vocab", [31, 331, 50_000, 50_001])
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
    scores, tokens, _ = run_sampler(harness, rows, logits, width=2, masks=masks)
    for slot, raw in enumerate(logits[:-1]):
        expected = oracles.penalize(raw, rows[slot // 2], slot % 2)
        expected = np.where(allowed[slot, :vocab] | (slot < 2), expected, -np.inf)
        np.testing.assert_array_equal(scores[slot], expected)
        assert tokens[slot] == oracles.sample(expected, rows[slot // 2], 1 + slot % 2)
    assert tokens[-1] == 9


@pytest.mark.parametrize("vocab", [31, 50_000, 50_001])
@pytest.mark.parametrize(
    "fields", [{}, {"min_tokens": 2}, {"logit_bias": {3: 2.5}}, {"presence_penalty": 1}]
)
def test_a_mask_holds_alone_and_with_each_other_adjustment(harness, rng, vocab, fields):
    params = SamplingParams(**fields)
    row = decoding([1, 6], prompt_length=1, end_tokens=(END,), params=params, grammar="-")
    allowed = rng.random((1, -(-vocab // 32) * 32)) < 0.3
    allowed[0, [END, 3, 6]] = True
    masks = harness.put(np.packbits(allowed, -1, bitorder="little").view(np.int32), "int32")
    logits = normal(rng, 1, vocab, scale=3)
    [scores], [token], _ = run_sampler(harness, [row], logits, masks=masks)
    expected = np.where(allowed[0, :vocab], oracles.penalize(logits[0], row, 0), -np.inf)
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    assert token == oracles.sample(expected, row, 2)
