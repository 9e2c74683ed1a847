"""The draft length policy, against a simulated proposer and device."""

import numpy as np
import pytest

from tandem.engine.spec_decode.draft_length import DraftLength


def lengths(policy, rows, chance, steps=2000):
    rng, chosen = np.random.default_rng(0), []
    for _ in range(steps):
        chosen.append(policy.choose(rows))
        accepted = (rng.random((rows, chosen[-1])) < chance).cumprod(1).sum(1)
        policy.observe(np.bincount(accepted, minlength=chosen[-1] + 1).tolist())
    return np.array(chosen)


def on_a_gpu():
    return DraftLength(max_drafts=4, draft_cost=0.1, ridge_tokens=250)


def test_better_drafts_get_more_room():
    usual = [np.median(lengths(on_a_gpu(), 1, chance)) for chance in (0, 0.25, 0.5, 0.95)]
    assert usual == [0, 1, 2, 4]


def test_larger_batches_get_fewer_drafts():
    usual = [np.median(lengths(on_a_gpu(), rows, 0.7, 300)) for rows in (1, 64, 128, 512)]
    assert usual == sorted(usual, reverse=True)
    assert usual[0] >= 3 and usual[-1] == 0


@pytest.mark.parametrize("rows", [1, 8, 100])
@pytest.mark.parametrize("draft_cost", [0, 0.1, 0.3])
def test_drafts_that_never_match_are_seldom_tried(rows, draft_cost):
    chosen = lengths(DraftLength(4, draft_cost, 250), rows, 0)
    assert 0 < chosen[100:].mean() * (draft_cost + 0.02) < 0.02


def test_drafting_comes_back_when_the_drafts_improve():
    policy = on_a_gpu()
    assert np.median(lengths(policy, 4, 0)) == 0
    assert lengths(policy, 4, 0.9, steps=200)[-50:].min() >= 3


@pytest.mark.parametrize("draft_cost", [0, 0.07])
def test_a_batch_that_right_drafts_would_hardly_speed_up_never_tries_any(draft_cost):
    policy = DraftLength(max_drafts=4, draft_cost=draft_cost, ridge_tokens=5)  # a CPU's
    assert [policy.choose(rows) for rows in (1, 12, 16, 64)] == [4, 0, 0, 0]
