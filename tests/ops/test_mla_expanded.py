"""Latent attention in the expanded form, which only Hopper has."""

from dataclasses import replace

import numpy as np
import pytest

from tandem.engine.scheduler.output import RowStatus
from tandem.ops.attention import MIN_EXPANSION_TOKENS, LatentQueries, RopeParams
from tandem.ops.batch import PromptChunk
from tests.ops import oracles
from tests.ops.harness import normal
from tests.ops.host_kv_pool import HostKVPool
from tests.ops.quant_matrices import BF16, Matrices, as_bfloat16
from tests.ops.test_attention import make_batch
from tests.ops.test_mla import FREQUENCIES, RANK, ROPE_DIM, positions_of

pytestmark = pytest.mark.gpu

HEAD, SCALE = 128, 0.06
# name: (k + 1, decoding rows, prompt chunks), each as (context, new tokens)
BATCHES = {
    "prompts": (1, [], [(1, 1), (129, 129), (64, 64), (400, 77), (300, 2), (256, 256)]),
    "many prompts": (1, [], [(3 + i, 1 + i % 3) for i in range(70)]),
    "long contexts": (1, [], [(2500, 300), (700, 700), (1290, 10)]),
    "mixed": (3, [(3, 3), (257, 2), (66, 1)], [(35, 35), (260, 131)]),
}


@pytest.fixture(autouse=True)
def needs_hopper(harness):
    if not harness.kernels.can_expand_latents():
        pytest.skip("needs Hopper, without --deterministic")


class Step:
    """Random queries, heads and latents, and what the absorbed form makes of them in NumPy."""

    def __init__(self, harness, rng, batch, heads, block_size=16, first_key=0, element="auto"):
        self.harness, self.heads, self.first_key = harness, heads, first_key
        self.bound, shape, blocks, self.work = make_batch(
            harness, rng, batch, block_size, first_key
        )
        chunks = tuple(PromptChunk(new, context + first_key) for context, new in batch[2])
        self.shape = replace(shape, chunks=chunks)
        self.first = sum(new for _, new in batch[1])  # of the prompts' tokens
        self.keys = Matrices.random(harness, rng, BF16, RANK, HEAD, count=heads)
        self.values = Matrices.random(harness, rng, BF16, HEAD, RANK, count=heads)
        self.full = normal(rng, shape.tokens, heads, HEAD + ROPE_DIM, scale=0.5)
        self.pool = HostKVPool(harness, (blocks, 1, 1, block_size), RANK, element, ROPE_DIM)
        seen = [[part[first_key:] for part in locations] for locations, _ in self.work]
        self.cached = [[part[:, 0] for part in self.pool.fill(rng, each)] for each in seen]

    def expected(self):
        positions = positions_of(self.work)
        plain, ends = np.split(self.full[: len(positions)], [HEAD], axis=2)
        rotated = 1.25 * oracles.rotate(ends, positions, FREQUENCIES, bool(self.first_key))
        absorbed = (self.keys.values @ plain.transpose(1, 2, 0)).transpose(2, 0, 1)
        whole, means = np.concatenate([absorbed, as_bfloat16(rotated)], axis=2), []
        for (_, new), cached in zip(self.work, self.cached, strict=True):
            means += list(oracles.latent_attention(whole[len(means) :][:new], *cached, SCALE))
        return (self.values.values @ np.transpose(means, (1, 2, 0))).transpose(2, 0, 1)

    def run(self, room=MIN_EXPANSION_TOKENS):
        """The scratch has the size of so many tokens' absorbed queries."""
        harness, heads, tokens = self.harness, self.heads, self.shape.tokens
        queries = LatentQueries(
            harness.put(self.full.reshape(tokens * heads, -1)),
            harness.poisoned(room * heads, RANK),
            harness.poisoned(tokens * heads, ROPE_DIM),
            heads,
            SCALE,
        )
        rope = RopeParams(harness.put(FREQUENCIES, "float32"), 1.25, bool(self.first_key))
        inputs = (self.bound, queries, rope, (self.keys.weights, self.values.weights))
        out = harness.poisoned(tokens, heads * HEAD)
        harness.kernels.expanded_latent_attention(
            *inputs, self.pool.upload(), out, self.shape, self.first_key
        )
        return harness.get(out).reshape(tokens, heads, HEAD)

    def check(self, result):
        first, expected = self.first, self.expected()
        self.harness.assert_close(result[first : len(expected)], expected[first:])
        assert np.isnan(result[:first]).all() and np.isnan(result[len(expected) :]).all()


@pytest.mark.parametrize(
    ("heads", "block_size", "first_key", "element"),
    [(16, 16, 0, "auto"), (1, 1, 1, "auto"), (5, 256, 0, "int8"), (3, 2, 1, "fp8")],
)
@pytest.mark.parametrize("name", BATCHES)
def test_it_agrees_with_the_absorbed_form(
    harness, rng, name, heads, block_size, first_key, element
):
    step = Step(harness, rng, BATCHES[name], heads, block_size, first_key, element)
    step.check(step.run())


@pytest.mark.parametrize(
    ("name", "heads", "room"),
    [("many prompts", 2, 12000), ("long contexts", 19, 3000), ("mixed", 128, 1024)],
)
def test_a_scratch_that_holds_all_contexts(harness, rng, name, heads, room):
    step = Step(harness, rng, BATCHES[name], heads)
    step.check(step.run(room))


def test_chunks_are_only_upper_bounds(harness, rng):
    step = Step(harness, rng, BATCHES["prompts"], 4)
    larger = (PromptChunk(count + 2, context + 5) for count, context in step.shape.chunks)
    step.shape = replace(step.shape, chunks=tuple(larger))
    step.check(step.run())


def test_a_row_that_has_stopped_runs_nothing(harness, rng):
    step = Step(harness, rng, (1, [], [(300, 200), (140, 140)]), 4)
    harness.set(step.bound.batch.status, [RowStatus.STOPPED, RowStatus.RUNNING])
    harness.kernels.pack(step.bound, 2, step.shape.tokens)
    del step.work[0], step.cached[0]
    step.check(step.run())


def test_an_overflow_reaches_only_the_tokens_that_see_it(harness, rng):
    step = Step(harness, rng, (1, [], [(70, 70), (1900, 600), (50, 50)]), 4)
    healthy = step.run()
    block, slot = (part[1350] for part in step.work[1][0])
    step.pool.mark_overflowed(block, slot)
    result, spoiled = step.run(), slice(70 + 50, 70 + 600)
    assert np.isnan(result[spoiled]).all()
    result[spoiled] = healthy[spoiled]
    assert (result == healthy).all()


def test_a_scratch_with_no_room_is_refused(harness, rng):
    with pytest.raises(Exception, match="no room"):
        Step(harness, rng, BATCHES["mixed"], 2).run(room=300)
