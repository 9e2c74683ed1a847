import numpy as np
import pytest

from tandem.core.plan import RowStatus
from tandem.ops.attention import Rotation
from tandem.ops.batch import StepShape
from tests.ops import oracles
from tests.ops.rig import Row, normal

LAYER = 1


def scattered_rows(rng, spans, block_size):
    """A row for each (context, new tokens), on blocks in random order."""
    counts = [-(-context // block_size) for context, _ in spans]
    blocks = iter(rng.permutation(sum(counts)).tolist())
    rows = [
        Row([0] * context, computed=context - new, blocks=[next(blocks) for _ in range(count)])
        for (context, new), count in zip(spans, counts, strict=True)
    ]
    return rows, sum(counts)


def places(row, block_size, start=0):
    positions = np.arange(start, len(row.tokens))
    return np.array(row.blocks)[positions // block_size], positions % block_size


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (35, 1)])
def test_rope_rotates_queries_and_fills_the_cache(
    rig, rng, dim, interleaved, normed, heads, kv_heads
):
    spans = [(1, 1), (137, 20 if heads == 9 else 120), (2000, 3)]
    tokens = sum(new for _, new in spans) + 2  # the last two are padding
    rows, blocks = scattered_rows(rng, spans, 16)
    bound = rig.batch(rows, [(i, new) for i, (_, new) in enumerate(spans)])
    x = normal(rng, tokens, heads + 2 * kv_heads, dim)
    frequencies, norms = 1e4 ** -np.linspace(0, 1, dim // 2), normal(rng, 2, dim)
    weights = [rig.put(norm, "bfloat16") if normed else None for norm in norms]
    rotation = Rotation(rig.put(frequencies, "float32"), 1.25, interleaved, *weights, eps=0.1)
    qkv, pool = rig.put(x.reshape(tokens, -1)), rig.poisoned(2, blocks, 2, kv_heads, 16, dim)

    rig.kernels.rope_cache(bound, qkv, rotation, pool, LAYER, tokens)

    queries, keys, values = np.split(x[:-2], [heads, heads + kv_heads], axis=1)
    positions = [p for context, new in spans for p in range(context - new, context)]
    queries, keys = (
        1.25
        * oracles.rotate(
            oracles.rms_norm(part, norm, 0.1) if normed else part,
            positions,
            frequencies,
            interleaved,
        )
        for part, norm in zip((queries, keys), norms, strict=True)
    )
    block, slot = np.concatenate([places(row, 16, row.computed) for row in rows], axis=1)
    cache = rig.get(pool)
    rig.assert_close(rig.get(qkv).reshape(x.shape)[:-2, :heads], queries)
    rig.assert_close(cache[LAYER, block, 0, :, slot], keys)
    assert (cache[LAYER, block, 1, :, slot] == values).all()
    assert np.isfinite(cache).sum() == keys.size + values.size


# name: (k + 1, decoding rows, prompt chunks), each as (context, new tokens)
BATCHES = {
    "one token": (1, [(1, 1)], []),
    "long decode": (1, [(2500, 1), (65, 1), (64, 1), (63, 1)], []),
    "many decodes": (1, [(1 + 7 * i % 90, 1) for i in range(370)], []),
    "drafts": (5, [(130, 5), (5, 5), (66, 4), (700, 1)], []),
    "prompts": (1, [], [(1, 1), (129, 129), (64, 64), (400, 77), (300, 2)]),
    "long prompts": (1, [], [(1500, 700), (900, 900)]),
    "mixed": (3, [(17, 3), (513, 2)], [(33, 33), (260, 131)]),
}


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size", "first_key"),
    [
        (9, 3, 64, 16, 0),
        (8, 2, 128, 16, 0),
        (7, 1, 128, 4, 0),
        (3, 3, 64, 128, 0),
        (20, 1, 64, 1, 0),
        (8, 2, 128, 16, 1),
    ],
)
@pytest.mark.parametrize("name", BATCHES)
def test_attention(rig, rng, name, heads, kv_heads, dim, block_size, first_key):
    width, decodes, prompts = BATCHES[name]
    spans = [(context + first_key, new) for context, new in decodes + prompts]
    rows, blocks = scattered_rows(rng, spans, block_size)
    entries = [(i, width if i < len(decodes) else new) for i, (_, new) in enumerate(spans)]
    if decodes:  # a finished row and a graph's padding run nothing
        rows.append(Row([0], status=RowStatus.STOPPED))
        entries = [(len(spans), width), (-1, 0), *entries]
    bound = rig.batch(rows, entries, width, block_size)
    tokens = sum(count for _, count in entries)
    x = normal(rng, tokens, heads + 2 * kv_heads, dim, scale=2)
    cache = np.full((2, blocks, 2, kv_heads, block_size, dim), np.nan, np.float32)
    expected = []
    for row, (context, new) in zip(rows, spans, strict=False):
        block, slot = places(row, block_size)
        keys, values = normal(rng, 2, context, kv_heads, dim)
        cache[LAYER, block, 0, :, slot], cache[LAYER, block, 1, :, slot] = keys, values
        queries = x[len(expected) :][:new, :heads]
        expected += list(oracles.attention(queries, keys[first_key:], values[first_key:]))
    out = rig.poisoned(tokens, heads * dim)

    shape = StepShape(len(entries), len(entries) - len(prompts), 0, tokens)
    qkv = rig.put(x.reshape(tokens, -1))
    rig.kernels.attention(bound, qkv, rig.put(cache), LAYER, out, shape, first_key)

    result = rig.get(out).reshape(tokens, heads, dim)
    rig.assert_close(result[: len(expected)], np.array(expected))
    assert np.isnan(result[len(expected) :]).all()
