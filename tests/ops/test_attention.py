"""RoPE with the cache write, and paged attention."""

import numpy as np
import pytest

from tandem.engine.scheduler.output import RowStatus
from tandem.ops.attention import RopeParams
from tandem.ops.batch import StepShape
from tests.ops import oracles
from tests.ops.conftest import ON_GPU
from tests.ops.harness import Row, normal
from tests.ops.host_kv_pool import FP8, FP8_CODES, HostKVPool


def scattered_rows(rng, spans, block_size):
    """A row for each (context, new tokens), on blocks in random order."""
    counts = [-(-context // block_size) for context, _ in spans]
    blocks = iter(rng.permutation(sum(counts)).tolist())
    rows = [
        Row([0] * context, computed=context - new, blocks=[next(blocks) for _ in range(count)])
        for (context, new), count in zip(spans, counts, strict=True)
    ]
    return rows, sum(counts)


def cache_locations(row, block_size, start=0):
    positions = np.arange(start, len(row.tokens))
    return np.array(row.blocks)[positions // block_size], positions % block_size


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (35, 1), (20, 20)])
@pytest.mark.parametrize("element", ["auto", "int8", "fp8"])
def test_rope_rotates_queries_and_fills_the_cache(
    harness, rng, dim, interleaved, normed, heads, kv_heads, element
):
    spans = [(1, 1), (137, 20 if heads == 9 else 120), (2000, 3)]
    tokens = sum(new for _, new in spans) + 2  # the last two are padding
    rows, blocks = scattered_rows(rng, spans, 16)
    bound = harness.batch(rows, [(i, new) for i, (_, new) in enumerate(spans)])
    x = normal(rng, tokens, heads + 2 * kv_heads, dim)
    x[3, -1] = 0  # for which no scale is right
    frequencies, norms = 1e4 ** -np.linspace(0, 1, dim // 2), normal(rng, 2, dim)
    weights = [harness.put(norm, "bfloat16") if normed else None for norm in norms]
    rotation = RopeParams(harness.put(frequencies, "float32"), 1.25, interleaved, *weights, eps=0.1)
    qkv, pool = (
        harness.put(x.reshape(tokens, -1)),
        HostKVPool(harness, (blocks, 2, kv_heads, 16), dim, element),
    )

    harness.kernels.rope_cache(bound, qkv, rotation, pool.upload(), tokens)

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
    written = np.concatenate([cache_locations(row, 16, row.computed) for row in rows], axis=1)
    harness.assert_close(harness.get(qkv).reshape(x.shape)[:-2, :heads], queries)
    pool.download()
    assert element != "auto" or (pool.read(written)[0][:, kv_heads:] == values).all()
    pool.assert_holds_only(written, np.concatenate([keys, values], axis=1))


# name: (k + 1, decoding rows, prompt chunks), each as (context, new tokens)
BATCHES = {
    "one token": (1, [(1, 1)], []),
    "long decode": (1, [(2500, 1), (65, 1), (64, 1), (63, 1)], []),
    "many decodes": (1, [(1 + 7 * i % 90, 1) for i in range(370)], []),
    # With so many rows a GPU splits a context only from 512 keys on.
    "some long": (3, [(513, 3), (512, 3), (1100, 2), *[(3 + 5 * i, 1) for i in range(62)]], []),
    "drafts": (5, [(130, 5), (5, 5), (66, 4), (700, 1)], []),
    "prompts": (1, [], [(1, 1), (129, 129), (64, 64), (400, 77), (300, 2)]),
    "long prompts": (1, [], [(1500, 700), (900, 900)]),
    "mixed": (3, [(17, 3), (513, 2)], [(33, 33), (260, 131)]),
}


def make_batch(harness, rng, batch, block_size, first_key):
    """The bound batch, its shape and block count, and each row's locations and new tokens."""
    width, decodes, prompts = batch
    spans = [(context + first_key, new) for context, new in decodes + prompts]
    rows, blocks = scattered_rows(rng, spans, block_size)
    work = [
        (cache_locations(row, block_size), new) for row, (_, new) in zip(rows, spans, strict=True)
    ]
    entries = [(i, width if i < len(decodes) else new) for i, (_, new) in enumerate(spans)]
    if decodes:  # a finished row and a graph's padding run nothing
        rows.append(Row([0], status=RowStatus.STOPPED))
        entries = [(len(spans), width), (-1, 0), *entries]
    tokens = sum(count for _, count in entries)
    shape = StepShape(len(entries), len(entries) - len(prompts), 0, tokens)
    return harness.batch(rows, entries, width, block_size), shape, blocks, work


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
def test_attention(harness, rng, name, heads, kv_heads, dim, block_size, first_key):
    check_attention(harness, rng, name, heads, kv_heads, dim, block_size, first_key, "auto")


@pytest.mark.parametrize("sizes", [(3, 3, 64, 1, 0), (4, 2, 128, 16, 1)], ids=str)
@pytest.mark.parametrize("name", BATCHES if ON_GPU else ["drafts", "mixed"])  # a CPU has no tiles
@pytest.mark.parametrize("element", ["int8", "fp8"])
def test_quantized_attention(harness, rng, name, sizes, element):
    check_attention(harness, rng, name, *sizes, element)


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_fp8_attention_has_room_for_tiny_and_huge_numbers(harness, rng, factor):
    check_attention(harness, rng, "mixed", 8, 2, 128, 16, 0, "fp8", factor)


@pytest.mark.parametrize("batch", [(1, [(1, 1)], []), (1, [], [(1, 1)])], ids=["decode", "prompt"])
def test_a_lone_token_gets_the_exact_value_of_every_fp8_code(harness, rng, batch):
    bound, shape, blocks, [(locations, _)] = make_batch(harness, rng, batch, 16, first_key=0)
    pool, codes = HostKVPool(harness, (blocks, 2, 2, 16), 128, "fp8"), np.resize(FP8_CODES, 256)
    pool.write(locations, np.resize(codes, (4, 128)), 0.25)
    qkv, out = harness.put(np.zeros((shape.tokens, 6 * 128))), harness.poisoned(shape.tokens, 256)

    harness.kernels.attention(bound, qkv, pool.upload(), out, shape)

    assert (harness.get(out)[0] == FP8[codes] / 4).all()


def check_attention(
    harness, rng, name, heads, kv_heads, dim, block_size, first_key, element, factor=1
):
    """`factor` multiplies the queries and the values, and divides the keys."""
    bound, shape, blocks, work = make_batch(harness, rng, BATCHES[name], block_size, first_key)
    x = normal(rng, shape.tokens, heads + 2 * kv_heads, dim, scale=2) * factor
    factors = np.repeat([[1 / factor], [factor]], kv_heads, axis=0)
    pool, expected = HostKVPool(harness, (blocks, 2, kv_heads, block_size), dim, element), []
    for locations, new in work:
        keys, values = np.split(pool.fill(rng, locations, factors)[0][first_key:], 2, axis=1)
        expected += list(oracles.attention(x[len(expected) :][:new, :heads], keys, values))
    qkv, out = harness.put(x.reshape(shape.tokens, -1)), harness.poisoned(shape.tokens, heads * dim)

    harness.kernels.attention(bound, qkv, pool.upload(), out, shape, first_key)

    result = harness.get(out).reshape(shape.tokens, heads, dim)
    harness.assert_close(result[: len(expected)], np.array(expected))
    assert np.isnan(result[len(expected) :]).all()
