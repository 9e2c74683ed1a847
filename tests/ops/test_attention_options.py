"""Attention's options: windows, sinks, soft caps, gates, pictures, and all head sizes."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from tandem.ops.attention import QKVLayout, SoftmaxParams
from tandem.ops.batch import StepShape
from tests.ops import attention_oracles
from tests.ops.conftest import ON_GPU
from tests.ops.harness import Row, normal
from tests.ops.host_kv_pool import HostKVPool

FIRST_COLUMN = 5
INVALID_BLOCKS = [-1, 2**24]  # the one has NaNs, and the other lies far outside the pool


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    dim: int
    window: int = 0
    scale: float = 0.0
    soft_cap: float = 0.0
    sinks: bool = False
    layout: QKVLayout = QKVLayout()  # noqa: RUF009
    picture: int = 0  # the tokens of each picture in a prompt, with three of text between them
    first_key: int = 0
    block_size: int = 16
    parts: int = 1
    padding: int = 0  # bytes after each slab


LAYERS = {
    "gpt-oss window": Layer(8, 1, 64, window=128, sinks=True),
    "gpt-oss full": Layer(16, 2, 64, sinks=True, padding=48),
    "window of one": Layer(2, 2, 64, window=1, block_size=4, parts=4),
    "phi": Layer(3, 3, 96, window=47, padding=16),
    "mistral": Layer(4, 1, 128, window=600, block_size=8, parts=2, padding=272, first_key=1),
    "soft cap": Layer(2, 1, 128, scale=0.25, soft_cap=5.0, sinks=True, picture=40),
    "gemma window": Layer(2, 1, 256, window=200, scale=0.05, soft_cap=20.0, picture=150),
    "qwen": Layer(6, 1, 256, layout=QKVLayout(gated=True), first_key=1, padding=32),
    "gemma full": Layer(
        4, 1, 512, scale=0.04, layout=QKVLayout(keys_as_values=True), block_size=8, parts=2
    ),
    "all at once": Layer(4, 2, 512, 70, 0.05, 9.0, True, QKVLayout(True, True), 20, padding=16),
}

# name: (k + 1, decoding rows, prompt chunks), each as (context, new tokens)
BATCHES = {
    "mixed": (4, [(2, 1), (130, 4), (193, 3), (700, 2)], [(2, 1), (140, 139), (750, 60)]),
}
if ON_GPU:  # a CPU has no tiles and no splits
    BATCHES |= {
        "one long decode": (1, [(4100, 1)], []),
        "drafts across splits": (6, [(n, 6) for n in (67, 194, 259, 667, 1155)], []),
        "many decodes": (2, [(1400, 2), (1113, 2), *[(3 + 5 * i, 1) for i in range(140)]], []),
        "long prompts": (1, [], [(1500, 700), (901, 900)]),
    }


def last_keys_of(layer, positions, is_prompt):
    if not (layer.picture and is_prompt):
        return positions
    offsets = positions % (layer.picture + 3)
    ends = np.minimum(positions - offsets + layer.picture - 1, positions[-1])
    return np.where(offsets < layer.picture, ends, positions)


class Scene:
    """A batch, and a pool that holds only what its tokens may see. All else is NaN or invalid."""

    def __init__(self, harness, layer, batch, element):
        self.harness, self.layer, size = harness, layer, layer.block_size
        width, decodes, prompts = batch
        spans, rng = decodes + prompts, np.random.default_rng(0)
        columns = max(-(-context // size) for context, _ in spans)
        most = (FIRST_COLUMN + columns) * size * layer.parts
        rows = [Row([0] * n, n - new, max_length=most, blocks=[0] * columns) for n, new in spans]
        entries = [(i, width if i < len(decodes) else new) for i, (_, new) in enumerate(spans)]
        self.shape = StepShape(len(spans), len(decodes), 0, sum(count for _, count in entries))
        self.bound = harness.batch(rows, entries, width, size * layer.parts)
        table = np.resize(INVALID_BLOCKS, self.bound.batch.block_table.shape)
        blocks = iter(rng.permutation(total := sum(-(-n // size) for n, _ in spans)))
        pool_shape = (total, 2, layer.kv_heads, size)
        self.pool = HostKVPool(harness, pool_shape, layer.dim, element, padding=layer.padding)
        self.chunks = []  # positions, last keys, the first position in the pool, and its vectors
        for row, (context, new) in enumerate(spans):
            start = max(context - new + 1 - layer.window, 0) if layer.window else 0
            own, kept = table[row, FIRST_COLUMN:], np.arange(start, context)
            for column in np.unique(kept // size):
                own[column] = next(blocks)
            vectors = self.pool.fill(np.random.default_rng(row), (own[kept // size], kept % size))
            last_keys = last_keys_of(layer, kept[-new:], row >= len(decodes))
            self.chunks.append((kept[-new:], last_keys, kept, vectors[0]))
        harness.set(self.bound.batch.block_table, table)
        self.sinks = normal(np.random.default_rng(1), layer.heads, scale=4) if layer.sinks else None

    def run(self, queries):
        """queries: [tokens, heads, query and any gate, dim]."""
        harness, layer, tokens = self.harness, self.layer, self.shape.tokens
        others = layer.kv_heads * layer.dim * (1 if layer.layout.keys_as_values else 2)
        qkv = np.hstack([queries.reshape(tokens, -1), np.full((tokens, others), np.nan)])
        last_keys = np.resize(np.concatenate([chunk[1] for chunk in self.chunks]), tokens)
        softmax = SoftmaxParams(
            layer.scale,
            layer.window,
            layer.soft_cap,
            harness.put(self.sinks, "bfloat16") if layer.sinks else None,
            harness.put(last_keys, "int32") if layer.picture else None,
        )
        cache = self.pool.upload()._replace(first_column=FIRST_COLUMN, parts=layer.parts)
        qkv, out = harness.put(qkv), harness.poisoned(tokens, layer.heads * layer.dim)
        harness.kernels.attention(
            self.bound, qkv, cache, out, self.shape, layer.first_key, softmax, layer.layout
        )
        return harness.get(out).reshape(tokens, layer.heads, layer.dim)

    def expected(self, queries):
        layer, results = self.layer, []
        for positions, last_keys, kept, vectors in self.chunks:
            own = queries[len(results) :][: len(positions)]
            visible = (kept >= layer.first_key) & (kept <= last_keys[:, None])
            visible &= kept > positions[:, None] - (layer.window or 2**30)
            scale, (keys, values) = layer.scale or layer.dim**-0.5, np.split(vectors, 2, axis=1)
            out = attention_oracles.attention(
                own[:, :, 0], keys, values, visible, scale, layer.soft_cap, self.sinks
            )
            results += list(
                out * attention_oracles.sigmoid(own[:, :, 1]) if layer.layout.gated else out
            )
        return np.array(results)


def random_queries(rng, layer, tokens):
    return normal(rng, tokens, layer.heads, 1 + layer.layout.gated, layer.dim, scale=2)


@pytest.mark.parametrize("element", ["auto", "int8", "fp8"])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", LAYERS)
def test_attention_sees_just_what_its_options_say(harness, rng, name, batch, element):
    scene = Scene(harness, LAYERS[name], BATCHES[batch], element)
    queries = random_queries(rng, scene.layer, scene.shape.tokens)

    result, expected = scene.run(queries), scene.expected(queries)

    harness.assert_close(result[: len(expected)], expected)
    assert np.isnan(result[len(expected) :]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 3, 24, 50, 140])  # for each size of cluster
@pytest.mark.parametrize("name", ["gpt-oss full", "window of one", "mistral", "soft cap", "plain"])
def test_decoding_rows_have_the_bits_of_prompts(harness, rng, name, rows):
    if "deterministic" not in harness.device.variant:
        pytest.skip("only --deterministic fixes the order of a GPU's sums")
    layer = replace(LAYERS.get(name, Layer(6, 2, 128)), picture=0)
    contexts = [2305, 1025, 1024, 129, *rng.integers(3, 600, rows)][:rows]
    spans = [(int(context), 2) for context in contexts]
    queries = random_queries(rng, layer, 2 * rows)
    decoded = Scene(harness, layer, (2, spans, []), "auto").run(queries)
    assert (decoded == Scene(harness, layer, (1, [], spans), "auto").run(queries)).all()


@pytest.mark.parametrize("name", ["gpt-oss window", "phi", "gemma window", "qwen", "all at once"])
def test_a_tokens_bits_depend_on_neither_chunks_nor_blocks(harness, rng, request, name):
    """The keys before its window are there in one run, and missing in the others."""
    layer, context = replace(LAYERS[name], picture=0), 450
    queries = random_queries(rng, layer, 300)
    whole = Scene(harness, layer, (1, [], [(context, 300)]), "auto")
    _, _, whole_kept, vectors = whole.chunks[0]
    expected = whole.run(queries)
    # Without --deterministic a GPU's decoding rows sum in another order.
    is_invariant = harness.device.name == "cpu" or "deterministic" in request.node.name
    batches = [(1, [], [(context, 77)])] + [(3, [(context, 3)], [])] * is_invariant
    for batch in batches:
        part = Scene(harness, replace(layer, block_size=2, parts=8), batch, "auto")
        kept, table = part.chunks[0][2], harness.get(part.bound.batch.block_table)[0, FIRST_COLUMN:]
        part.pool.store((table[kept // 2], kept % 2), vectors[kept - whole_kept[0]])
        tokens = part.shape.tokens
        assert (part.run(queries[-tokens:]) == expected[-tokens:]).all()
