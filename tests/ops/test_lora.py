"""The ops that apply adapters, and the one that takes over a trainer's tensor."""

import numpy as np
import pytest

from tandem.engine.scheduler.output import RowStatus
from tandem.models.layers.lora import LoraState
from tandem.models.loader.sharding import Shard
from tandem.models.lora.adapter import Adapter, LowRank
from tandem.models.lora.slot_layout import LoraPart
from tandem.ops.batch import StepShape
from tandem.ops.lora import TILE, AdapterTiles, max_tiles
from tandem.ops.matmul import NO_SCALES, TokenScales
from tandem.ops.quant_gemm import GEGLU, SWIGLU
from tests.ops.harness import Row, bfloat16_bits, from_bits, normal

RANKS = [(16, 1, 0), (0, 40, 8), (5, 16, 33)]  # of each slot's adapter, by part


def batch_of(harness, counts, slots):
    rows = [Row([1] * count, adapter_slot=slot) for count, slot in zip(counts, slots, strict=True)]
    return harness.batch(rows, list(enumerate(counts)))


class Layer:
    """A projection of some parts, with a random adapter in each slot."""

    def __init__(self, harness, rng, inputs, widths):
        self.harness, self.inputs, self.outputs = harness, inputs, sum(widths)
        self.state = LoraState(harness.device, len(RANKS), 40, rows=64, tokens=1200)
        starts = np.cumsum([0, *widths]).tolist()
        parts = [
            LoraPart(str(i), (width, inputs), range(width), first_output=starts[i])
            for i, width in enumerate(widths)
        ]
        self.state.add_parts(parts[:1])  # so that the others' entries are not the table's first
        self.parts, memory = self.state.add_parts(parts), self.state.allocate()
        self.deltas = np.zeros((len(RANKS) + 1, self.outputs, inputs))  # the last for no adapter
        for slot, ranks in enumerate(RANKS):
            matrices = {}
            for i, (width, rank) in enumerate(zip(widths, ranks, strict=False)):
                a, b = normal(rng, rank, inputs, scale=inputs**-0.5), normal(rng, width, rank)
                self.deltas[slot, starts[i] : starts[i + 1]] = 0.3 * b @ a
                if rank:
                    matrices[str(i)] = LowRank(bfloat16_bits(a), bfloat16_bits(b), 0.3)
            packed = self.state.layout.pack(Adapter("", matrices), Shard())
            harness.device.write(memory, packed, slot * memory.shape[1])

    def run(self, counts, slots, x, base, dtype=None, activation=None, scales=NO_SCALES):
        """The step has a row of padding, which must stay as it is."""
        harness, tokens = self.harness, sum(counts) + 1
        bound = batch_of(harness, counts, slots)
        x, out = (harness.put([*a, a[0]], t) for a, t in ((x, None), (base, dtype)))
        gated = harness.poisoned(tokens, self.outputs // 2) if activation else None
        self.state.begin_step(bound, StepShape(len(counts), 0, 0, tokens, has_adapters=True))
        self.state.add(self.parts, x, out, tokens, gated, activation or SWIGLU, scales)
        assert np.array_equal(harness.get(out)[-1], base[0])
        return harness.get(gated if activation else out)[:-1]


@pytest.mark.parametrize("slots", [1, 5, 1100])
def test_each_token_is_in_one_tile_of_its_own_adapter(harness, rng, slots):
    counts, own = rng.integers(1, 40, 50).tolist(), rng.integers(-1, slots, 50).tolist()
    rows = [Row([1] * count, adapter_slot=slot) for count, slot in zip(counts, own, strict=True)]
    rows[7].status, counts[7] = RowStatus.STOPPED, 0
    bound = harness.batch(rows, [*enumerate(len(row.tokens) for row in rows), (-1, 0)])
    count = max_tiles(sum(counts), slots)
    tiles = AdapterTiles(
        *(harness.put(np.full(s, 9), "int32") for s in (count, (count, TILE), 102))
    )
    harness.kernels.group_by_adapter(bound, tiles, slots, 51, sum(counts))
    tokens, by_tile = harness.get(tiles.tokens), harness.get(tiles.slots)
    assert sorted(tokens[tokens >= 0]) == list(range(sum(counts)))
    assert (np.repeat(own, counts)[tokens] == by_tile[:, None])[tokens >= 0].all()
    assert (np.diff((tokens >= 0).astype(int)) <= 0).all()


@pytest.mark.parametrize(
    ("inputs", "widths", "dtype"),
    [(8, [8], None), (1064, [520, 72, 72], None), (9224, [264], None), (72, [6, 3], "float32")],
)
@pytest.mark.parametrize("counts", [[1], [1] * 9, [17, 1, 300, 16, 2]])
def test_each_token_gets_its_own_adapters_product(harness, rng, inputs, widths, dtype, counts):
    layer, slots = Layer(harness, rng, inputs, widths), [0, 2, 1, -1, 2, 0, -1, 1, 1][: len(counts)]
    x, base = normal(rng, sum(counts), inputs), normal(rng, sum(counts), sum(widths))
    got, by_token = layer.run(counts, slots, x, base, dtype), np.repeat(slots, counts)
    added = [layer.deltas[slot] @ row for slot, row in zip(by_token, x, strict=True)]
    harness.assert_close(got, base + added)
    assert np.array_equal(got[by_token < 0], base[by_token < 0])


def test_parts_need_not_be_whole_vecs(harness, rng):
    layer, x, base = Layer(harness, rng, 64, [16, 4, 4]), normal(rng, 3, 64), normal(rng, 3, 24)
    harness.assert_close(layer.run([3], [2], x, base), base + x @ layer.deltas[2].T)


@pytest.mark.parametrize("activation", [SWIGLU, GEGLU])
def test_the_gated_form_has_the_bits_of_the_two_ops(harness, rng, activation):
    layer, counts, slots = Layer(harness, rng, 136, [2312, 2312]), [400, 3, 500, 1], [0, -1, 1, 2]
    x, base = normal(rng, 904, 136), normal(rng, 904, 4624)
    summed, apart = harness.put(layer.run(counts, slots, x, base)), harness.poisoned(904, 2312)
    harness.kernels.swiglu(summed, apart, 904, activation)
    together = layer.run(counts, slots, x, base, activation=activation)
    assert np.array_equal(together, harness.get(apart))


def test_the_gated_form_finishes_a_folded_norm(harness, rng):
    layer, counts, slots = Layer(harness, rng, 136, [200, 200]), [20, 3, 1], [0, -1, 2]
    x, base = normal(rng, 24, 136), normal(rng, 24, 400)
    scales = TokenScales(harness.put(rng.uniform(1, 900, (25, 3)), "float32"), 136, 0.1)
    summed, apart = harness.put(layer.run(counts, slots, x, base)), harness.poisoned(24, 200)
    harness.kernels.swiglu(summed, apart, 24, scales=scales)
    together = layer.run(counts, slots, x, base, activation=SWIGLU, scales=scales)
    assert np.array_equal(together, harness.get(apart))


def test_a_tokens_bits_do_not_depend_on_the_others(harness, rng):
    layer = Layer(harness, rng, 2056, [1032, 264])
    x, base = normal(rng, 1100, 2056), normal(rng, 1100, 1296)
    x[5] = np.nan  # a neighbour's overflow
    among = layer.run([9, 1000, 91], [2, 1, 2], x, base)
    for token, slot in (6, 2), (700, 1), (1099, 2):
        alone = layer.run([1], [slot], x[token : token + 1], base[token : token + 1])
        assert np.array_equal(alone[0], among[token])


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
@pytest.mark.parametrize("bad", [None, np.nan, -np.inf])
def test_cast_weight_rounds_any_strides_and_notices_overflow(harness, rng, dtype, bad):
    values = (rng.normal(0, 1, (4200, 5)) * 10.0 ** rng.integers(-8, 4, (4200, 5))).astype("f4")
    values[4199, 3] = values[4199, 3] if bad is None else bad
    stored = {"BF16": bfloat16_bits(values), "F16": values.astype("f2"), "F32": values}[dtype]
    source = harness.put(stored.view(np.uint8), "uint8")
    out, flag = harness.poisoned(3, 4200, dtype="bfloat16"), harness.put([0], "float32")
    harness.kernels.cast_weight(source.data_ptr() + stored.itemsize, dtype, (1, 5), out, flag)
    expected = from_bits(stored if dtype == "BF16" else bfloat16_bits(stored)).T[1:4]
    is_finite = np.isfinite(expected)
    assert np.array_equal(harness.get(out)[is_finite], expected[is_finite])
    assert harness.get(flag).tolist() == [bad is not None]
