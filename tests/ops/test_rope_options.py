"""RoPE's options and the norms before it, at all head sizes."""

import numpy as np
import pytest

from tandem.ops.attention import QKVLayout, RopeParams
from tests.ops import attention_oracles as oracles
from tests.ops.harness import Row, normal
from tests.ops.host_kv_pool import HostKVPool

HEADS, KV_HEADS, EPS, START = 5, 3, 0.1, 9


class Chunk:
    """One chunk, in a layer whose padded blocks have half of the batch's tokens."""

    def __init__(self, harness, rng, dim, layout, tokens, element="auto"):
        self.harness, self.layout, self.tokens = harness, layout, tokens
        self.positions = np.arange(START, START + tokens)
        blocks = rng.permutation(16)
        row = Row([0] * (START + tokens), START, max_length=16 * 16, blocks=[0] * 16)
        self.bound = harness.batch([row], [(0, tokens)])
        harness.set(self.bound.batch.block_table, np.roll(blocks, 2)[None])
        self.locations = (blocks[self.positions // 8], self.positions % 8)
        self.pool = HostKVPool(harness, (16, 2, KV_HEADS, 8), dim, element, padding=48)
        self.with_gates = normal(rng, tokens, HEADS, 1 + layout.gated, dim)
        self.queries, self.keys = (
            self.with_gates[:, :, 0],
            normal(rng, tokens, KV_HEADS, dim, scale=3),
        )
        self.values = self.keys if layout.keys_as_values else normal(rng, tokens, KV_HEADS, dim)
        parts = [self.with_gates, self.keys, self.values][: 3 - layout.keys_as_values]
        self.qkv = harness.put(np.hstack([part.reshape(tokens, -1) for part in parts]))

    def check(self, rope, queries, keys, values):
        harness, cache = self.harness, self.pool.upload()._replace(first_column=2, parts=2)
        harness.kernels.rope_cache(self.bound, self.qkv, rope, cache, self.tokens, self.layout)
        got = harness.get(self.qkv)[:, : self.with_gates[0].size].reshape(self.with_gates.shape)
        harness.assert_close(got[:, :, 0], queries)
        assert (got[:, :, 1:] == self.with_gates[:, :, 1:]).all()
        self.pool.download()
        self.pool.assert_holds_only(self.locations, np.hstack([keys, values]))


@pytest.mark.parametrize(
    ("dim", "pairs", "interleaved", "layout"),
    [
        (64, 8, True, QKVLayout()),
        (96, 48, False, QKVLayout()),
        (96, 24, True, QKVLayout(gated=True)),
        (128, 48, False, QKVLayout(keys_as_values=True)),
        (256, 32, False, QKVLayout(gated=True)),
        (256, 128, False, QKVLayout()),
        (512, 256, False, QKVLayout(keys_as_values=True)),
        (512, 168, False, QKVLayout(gated=True, keys_as_values=True)),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("element", "tokens"), [("auto", 3), ("auto", 70), ("int8", 70), ("fp8", 3)]
)
def test_heads_are_normed_and_their_first_pairs_rotated(
    harness, rng, dim, pairs, interleaved, layout, element, tokens
):
    chunk = Chunk(harness, rng, dim, layout, tokens, element)
    frequencies, norms = 1e4 ** -np.linspace(0, 1, pairs), normal(rng, 2, dim, scale=0.1)
    rope = RopeParams(
        harness.put(frequencies, "float32"),
        1.25,
        interleaved,
        *(harness.put(norm, "bfloat16") for norm in norms),
        eps=EPS,
        unrotated=dim - 2 * pairs,
        norm_offset=1.0,
        value_norm=layout.keys_as_values,
    )
    queries, keys = (
        oracles.rotate_part(
            oracles.rms_norm(x, 1 + norm, EPS), chunk.positions, frequencies, interleaved, 1.25
        )
        for x, norm in zip((chunk.queries, chunk.keys), norms, strict=True)
    )
    values = oracles.rms_norm(chunk.values, 1, EPS) if rope.value_norm else chunk.values
    chunk.check(rope, queries, keys, values)


@pytest.mark.parametrize("gated", [False, True])
def test_a_norm_may_span_the_heads_of_all_ranks(harness, rng, gated):
    chunk, frequencies = Chunk(harness, rng, 128, QKVLayout(gated), 7), np.zeros(64)
    own, others = harness.poisoned(7, 2, dtype="float32"), normal(rng, 2, 7, 1, 128, scale=2)

    harness.kernels.qk_mean_squares(chunk.qkv, chunk.layout, KV_HEADS, 128, own, 7)

    gathered = np.hstack([np.mean(others**2, (2, 3)).T, harness.get(own)])
    norms, expected = [], []
    for x, other in zip((chunk.queries, chunk.keys), others, strict=True):
        weight, both = normal(rng, *x.shape[1:]), np.hstack([x, np.broadcast_to(other, x.shape)])
        norms.append(harness.put(weight.reshape(-1), "bfloat16"))
        expected.append(oracles.rms_norm(both, 1, EPS, axis=(1, 2))[:, : len(weight)] * weight)
    squares = harness.put(gathered, "float32")
    rope = RopeParams(
        harness.put(frequencies, "float32"), 1, False, *norms, EPS, mean_squares=squares
    )
    chunk.check(rope, *expected, chunk.values)


@pytest.mark.parametrize("sections", [(11, 11, 10), (20, 4, 8)], ids=str)
def test_time_height_and_width_take_turns(harness, rng, sections):
    chunk, frequencies = Chunk(harness, rng, 64, QKVLayout(), 6), np.linspace(1, 0.2, 32)
    coordinates = rng.integers(0, 20, (6, 3))
    harness.set(chunk.bound.buffers.coordinates, coordinates)
    angles = oracles.qwen_pair_positions(coordinates, sections, 32) * frequencies
    queries, keys = (
        np.vstack([oracles.rotate_part(x[[t]], [1], angles[t], False, 1) for t in range(6)])
        for x in (chunk.queries, chunk.keys)
    )
    axes = {"height_pairs": sections[1], "width_pairs": sections[2]}
    rope = RopeParams(harness.put(frequencies, "float32"), 1, False, **axes)
    chunk.check(rope, queries, keys, chunk.values)
