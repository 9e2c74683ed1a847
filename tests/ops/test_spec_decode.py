"""The ops of the n-gram and MTP proposers."""

import numpy as np
import pytest

from tandem.core.sampling_params import SamplingParams
from tandem.engine.scheduler.output import RowStatus
from tandem.engine.spec_decode.draft_sampler import ProposerInputBatch
from tandem.ops.kernels import DraftVocabulary
from tests.ops import oracles
from tests.ops.harness import Row, normal
from tests.ops.test_sampling import FILTERS, decoding


def drafts_of(harness, bound, rows):
    tokens, counts = harness.get(bound.batch.tokens), harness.get(bound.batch.num_drafts)
    assert all(tokens[i, : len(row.tokens)].tolist() == row.tokens for i, row in enumerate(rows))
    return [tokens[i, len(row.tokens) :][: counts[i]].tolist() for i, row in enumerate(rows)]


@pytest.mark.parametrize("width", [2, 5])
def test_ngram_drafts_what_followed_the_longest_and_latest_match(harness, rng, width):
    rows = [
        decoding(rng.integers(vocab, size=length).tolist(), max_length=length + room)
        for length in (1, 2, 9, 70, 3000)
        for vocab in (1, 2, 7, 500)
        for room in (1, 3, 9)
    ]
    rows[-1].status = RowStatus.PAUSED
    entries = [(-1, 0), *((i, width) for i in range(len(rows)))]
    bound = harness.batch(rows, entries, width)
    harness.kernels.draft_ngram(bound, len(entries))
    expected = [oracles.ngram_drafts(row, width - 1) for row in rows]
    assert drafts_of(harness, bound, rows) == expected
    assert {len(drafts) for drafts in expected} >= {0, width - 1}


@pytest.mark.parametrize("reduced", [False, True])
def test_drafts_are_sampled_with_the_targets_noise_and_penalties(harness, rng, reduced):
    vocab, depth = 1331, 3
    ids = np.union1d(rng.permutation(vocab)[:200], [7, 8]) if reduced else np.arange(vocab)
    indices = np.full(vocab, -1)
    indices[ids] = np.arange(len(ids))
    vocabulary = (
        DraftVocabulary(harness.put(ids, "int32"), harness.put(indices, "int32"))
        if reduced
        else None
    )
    absent = int(indices.argmin())
    settings = [
        *FILTERS,
        {"temperature": 0, "frequency_penalty": 2, "repetition_penalty": 3},
        {"logit_bias": {7: 100, 8: 50, absent: 9}, "bad_token_sequences": [(7, 7), (absent,)]},
        {"logit_bias": {7: 100}, "min_tokens": 2},
    ]
    rows = [
        decoding(
            [3, absent, 1330, 8],
            max_length=4 + room,
            seed=room,
            end_tokens=(7, absent),
            params=SamplingParams(**fields),
        )
        for fields in settings
        for room in (1, 2, 9)
    ]
    rows += [decoding([5]), decoding([5, 6], status=RowStatus.STOPPED)]  # these cannot draft
    count, kernels = len(rows), harness.kernels
    target = harness.batch(rows, [(i, depth + 1) for i in range(count)], depth + 1)
    own = kernels.bind(
        ProposerInputBatch.clone(harness.device, target.batch), target.buffers, 16, 1
    )
    logits = normal(rng, count, len(ids), scale=3)  # the same each time, so that penalties matter
    raw, scores = harness.put(logits, "float32"), harness.poisoned(*logits.shape, dtype="float32")

    kernels.begin_drafts(target, own, count)
    for _ in range(depth):
        kernels.pack(own, count, count)
        kernels.draft(target, own, raw, scores, count, vocabulary)

    for row, row_logits in zip(rows[:-2], logits, strict=False):
        whole = np.full(vocab, -np.inf)
        whole[ids] = row_logits
        for drafts in range(min(depth, row.max_length - 5)):
            adjusted = oracles.penalize(whole, row, drafts)
            row.drafts.append(oracles.sample(adjusted, row, 4 + drafts))
    assert drafts_of(harness, target, rows) == [row.drafts for row in rows]
    assert harness.get(target.batch.length).tolist() == [len(row.tokens) for row in rows]


def test_blocks_keep_the_state_of_their_last_computed_token_for_the_next(harness, rng):
    rows = [
        Row([0] * 11, computed=0, blocks=[5, 0, 3]),  # a whole prompt
        Row([0] * 20, computed=4, blocks=[1, 7, 9, 10, 11]),  # a chunk after a full block
        Row([0] * 3, computed=2, blocks=[2, 8], drafts=[0, 0, 0]),  # one draft is accepted
    ]
    bound = harness.batch(rows, [(0, 11), (1, 2), (2, 4)], width=4, block_size=4)
    hidden, before = normal(rng, 19, 1100), normal(rng, 12, 1100)  # the last two are padding
    on_device, states, out = harness.put(hidden), harness.put(before), harness.poisoned(19, 1100)

    harness.kernels.load_hidden_states(bound, on_device, states, out, 19)
    harness.set(bound.batch.computed, [11, 6, 4])
    harness.kernels.save_hidden_states(bound, on_device, states, 19)

    none = np.zeros(1100)
    loaded = [none, *hidden[:10], before[1], hidden[11], before[2], *hidden[13:16], none, none]
    assert (harness.get(out) == loaded).all()
    before[[5, 0, 3, 7, 2]] = hidden[[3, 7, 10, 12, 14]]
    assert (harness.get(states) == before).all()


@pytest.mark.parametrize("width", [16, 576, 4104])
def test_concat_rms_norm(harness, rng, width):
    halves, weights = normal(rng, 2, 5, width, scale=3), normal(rng, 2, width)
    out, tensors = (
        harness.poisoned(6, 2 * width),
        (harness.put(halves[0], "float32"), harness.put(halves[1])),
    )
    harness.kernels.concat_rms_norm(
        tensors, [harness.put(w, "bfloat16") for w in weights], 0.5, out, 5
    )
    expected = np.hstack(oracles.rms_norm(halves, weights[:, None], 0.5))
    harness.assert_close(harness.get(out)[:5], expected)
    assert np.isnan(harness.get(out)[5]).all()


@pytest.mark.parametrize(("clusters", "kept"), [(3, 3), (2048, 32)])
def test_keep_clusters_rules_out_the_tokens_of_all_but_the_best(harness, rng, clusters, kept):
    scores = np.array([rng.permutation(clusters) - 9.0 for _ in range(2)])
    cluster_of, logits = rng.permutation(5 * clusters) // 5, np.ones((3, 5 * clusters))
    inputs = (harness.put(scores, "float32"), kept, harness.put(cluster_of, "int32"))
    harness.kernels.keep_clusters(*inputs, out := harness.put(logits, "float32"), 2)
    logits[:2][scores[:, cluster_of] < clusters - kept - 9] = -np.inf
    np.testing.assert_array_equal(harness.get(out), logits)
