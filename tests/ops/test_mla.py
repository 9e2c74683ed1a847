"""The ops of multi-head latent attention."""

import numpy as np
import pytest

from tandem.ops.attention import LatentQueries, RopeParams
from tests.ops import oracles
from tests.ops.conftest import ON_GPU
from tests.ops.harness import normal
from tests.ops.host_kv_pool import HostKVPool
from tests.ops.quant_matrices import as_bfloat16
from tests.ops.test_attention import make_batch

RANK, ROPE_DIM = 512, 64
FREQUENCIES = 1e4 ** -np.linspace(0, 1, ROPE_DIM // 2)

# name: (k + 1, decoding rows, prompt chunks), each as (context, new tokens)
BATCHES = {
    "decodes": (1, [(1, 1), (2300, 1), (65, 1), (64, 1), (31, 1)], []),
    "many decodes": (1, [(1 + 7 * i % 40, 1) for i in range(135)], []),
    "mixed": (3, [(3, 3), (257, 2), (66, 3)], [(1, 1), (35, 35), (200, 13)]),
}


def positions_of(work):
    return [p for (blocks, _), new in work for p in range(len(blocks) - new, len(blocks))]


@pytest.mark.parametrize(
    ("query_rank", "interleaved", "element"),
    [(0, False, "auto"), (1536, True, "auto"), (48, True, "int8"), (0, False, "fp8")],
)
def test_latents_are_normed_and_keys_rotated_into_the_cache(
    harness, rng, query_rank, interleaved, element
):
    bound, shape, blocks, work = make_batch(harness, rng, BATCHES["mixed"], 2, first_key=0)
    positions = positions_of(work)
    x = normal(rng, shape.tokens, 1, query_rank + RANK + ROPE_DIM, scale=3)
    q_norm, k_norm = normal(rng, query_rank), normal(rng, RANK)
    norms = [harness.put(norm, "bfloat16") if len(norm) else None for norm in (q_norm, k_norm)]
    rope = RopeParams(harness.put(FREQUENCIES, "float32"), 1.25, interleaved, *norms, eps=0.5)
    out = harness.poisoned(shape.tokens, query_rank) if query_rank else None
    pool = HostKVPool(harness, (blocks, 1, 1, 2), RANK, element, ROPE_DIM)

    harness.kernels.cache_latents(
        bound, harness.put(x[:, 0]), rope, out, pool.upload(), shape.tokens
    )

    queries, latents, keys = np.split(x[: len(positions)], [query_rank, query_rank + RANK], axis=2)
    if query_rank:
        expected = oracles.rms_norm(queries[:, 0], q_norm, 0.5)
        harness.assert_close(harness.get(out)[: len(positions)], expected)
    pool.download()
    pool.assert_holds_only(
        np.concatenate([np.array(locations)[:, -new:] for locations, new in work], axis=1),
        oracles.rms_norm(latents, k_norm, 0.5),
        1.25 * oracles.rotate(keys, positions, FREQUENCIES, interleaved),
    )


@pytest.mark.parametrize(
    ("heads", "block_size", "first_key", "element"),
    [
        (128, 16, 0, "auto"),
        (128, 8, 1, "auto"),
        (80, 256, 0, "auto"),
        (5, 16, 1, "auto"),
        (5, 1, 1, "auto"),
        (16, 128, 0, "int8"),
        (3, 2, 1, "int8"),
        (16, 16, 1, "fp8"),
    ],
)
@pytest.mark.parametrize("name", BATCHES if ON_GPU else ["mixed"])  # a CPU has no tiles
def test_latent_attention(harness, rng, name, heads, block_size, first_key, element):
    bound, shape, blocks, work = make_batch(harness, rng, BATCHES[name], block_size, first_key)
    x, full = (
        normal(rng, shape.tokens, heads, RANK),
        normal(rng, shape.tokens, heads, 24 + ROPE_DIM),
    )
    interleaved, positions = bool(first_key), positions_of(work)
    ran = len(positions)
    rotated = 1.25 * oracles.rotate(full[:ran, :, 24:], positions, FREQUENCIES, interleaved)
    whole = np.concatenate([x[:ran], as_bfloat16(rotated) if ON_GPU else rotated], axis=2)
    pool, expected = HostKVPool(harness, (blocks, 1, 1, block_size), RANK, element, ROPE_DIM), []
    for locations, new in work:
        cached = (part[first_key:, 0] for part in pool.fill(rng, locations))
        own = whole[len(expected) :][:new]
        expected += list(oracles.latent_attention(own, *cached, scale=0.08))
    by_head = (harness.put(each.reshape(shape.tokens * heads, -1)) for each in (full, x))
    queries = LatentQueries(*by_head, harness.poisoned(shape.tokens * heads, ROPE_DIM), heads, 0.08)
    rope = RopeParams(harness.put(FREQUENCIES, "float32"), 1.25, interleaved)

    harness.kernels.latent_attention(bound, queries, rope, pool.upload(), shape, first_key)

    result = harness.get(queries.absorbed).reshape(-1, heads, RANK)
    harness.assert_close(result[:ran], np.array(expected))
    assert (result[ran:] == x[ran:]).all()


@pytest.mark.parametrize("width", [24, 7680])
def test_norm_in_place(harness, rng, width):
    x, weight = normal(rng, 4, width, scale=3), normal(rng, width)
    tensor = harness.put(x)
    harness.kernels.norm_in_place(tensor, harness.put(weight, "bfloat16"), 0.5, 3)
    harness.assert_close(
        harness.get(tensor), np.vstack([oracles.rms_norm(x[:3], weight, 0.5), x[3:]])
    )
