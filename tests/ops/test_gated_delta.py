"""The gated delta rule: its outputs, and its state through chunks, drafts and snapshots."""

from itertools import pairwise

import numpy as np
import pytest

from tandem.engine.scheduler.output import RowStatus
from tandem.models.specs.gated_delta import GatedDeltaSpec
from tests.ops.recurrent_rows import RecurrentRows, Run

WIDE = GatedDeltaSpec(2, 6, key_size=128, value_size=128, conv_size=4, eps=1e-6)
FUSED = GatedDeltaSpec(2, 4, key_size=128, value_size=128, conv_size=4, eps=1e-6)
ODD = GatedDeltaSpec(2, 4, key_size=48, value_size=16, conv_size=3, eps=1e-6)


@pytest.fixture
def make_rows(harness, rng):
    small = ODD if harness.device.name == "cpu" else FUSED
    return lambda rows, spec=small, **options: RecurrentRows(harness, rng, spec, rows, **options)


def assert_close(rows, actual, expected):
    """Chunks on a GPU round the state and the other operands of their products to 16 bits."""
    if is_exact(rows):
        rows.harness.assert_close(actual, expected)
    else:
        errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
        assert errors.max() < 2e-2 and errors.mean() < 8e-3


def is_exact(rows):
    return rows.harness.device.variant.endswith("deterministic")


def assert_same(rows, actual, whole, inputs):
    """As the outputs of one whole prompt, and bit for bit where that is promised."""
    assert_close(rows, actual, rows.rule(inputs)[-len(actual) :])
    if is_exact(rows):
        np.testing.assert_array_equal(actual, whole[-len(actual) :])


@pytest.mark.parametrize(("spec", "pool_heads"), [(WIDE, 2), (FUSED, 1)])
def test_prompts_agree_with_numpy(make_rows, spec, pool_heads):
    rows = make_rows(5, spec, pool_heads=pool_heads)
    prompts = [rows.inputs(count) for count in (1, 2, 65, 300, 64)]
    runs = [Run(4 - i, 0, inputs, tentative=int(i < 4)) for i, inputs in enumerate(prompts)]
    for inputs, out in zip(prompts, rows.step(runs), strict=True):
        assert_close(rows, out, rows.rule(inputs))


def test_a_repeated_key_that_is_never_forgotten_is_stable(make_rows):
    """The worst case for a chunk's triangular inverse: all of its entries are near 1."""
    rows = make_rows(1, FUSED)
    inputs, keys = rows.inputs(150), 2 * FUSED.projections["k"]
    inputs[:, :keys] = inputs[0, :keys]
    inputs[:, -8:-4], inputs[:, -4:] = 6, -12
    [out] = rows.step([Run(0, 0, inputs)])
    assert_close(rows, out, rows.rule(inputs))


@pytest.mark.parametrize(
    "cuts", [(1, 2, 3, 5, 64, 128, 199), (63, 65, 66, 67, 130), (7, 8, 9, 10, 11, 190)]
)
def test_a_prompt_may_be_cut_anywhere(make_rows, cuts):
    rows = make_rows(2)
    inputs = rows.inputs(200)
    [whole] = rows.step([Run(0, 0, inputs, tentative=1)])
    parts = []
    for begin, end in pairwise((0, *cuts, 200)):
        run = Run(1, begin, inputs[begin:end], tentative=int(end == 200))
        parts += rows.step([run], decodes=int(end - begin == 1))
    assert_same(rows, np.concatenate(parts), whole, inputs)


@pytest.mark.parametrize("width", [1, 3, 11])
def test_rejected_and_repeated_tokens_leave_no_trace(make_rows, rng, width):
    rows = make_rows(4, width=width)
    texts = [rows.inputs(30 + 25 * width) for _ in range(2)]
    wholes = rows.step([Run(2 + row, 0, text) for row, text in enumerate(texts)])
    computed = [1, 20]
    outputs = rows.step([Run(row, 0, texts[row][: computed[row]], 1) for row in range(2)])
    for step in range(25):
        counts = rng.integers(1, width + 1, 2)
        kept = [rng.integers(0, n + 1) if rng.random() < 0.5 else n for n in counts]  # 0 repeats
        runs = []
        for row, (begin, count, accepted) in enumerate(zip(computed, counts, kept, strict=True)):
            wrong = rows.inputs(count - accepted) * (np.nan if step % 2 else 1)
            inputs = np.concatenate([texts[row][begin : begin + accepted], wrong])
            runs.append(Run(row, begin, inputs, tentative=count))
        for row, out in enumerate(rows.step(runs, decodes=2)):
            outputs[row] = np.concatenate([outputs[row], out[: kept[row]]])
            computed[row] += kept[row]
    # A prompt can go on from there too, as after a migration.
    last = rows.step([Run(row, computed[row], texts[row][computed[row] :]) for row in range(2)])
    for row in range(2):
        assert_same(rows, np.concatenate([outputs[row], last[row]]), wholes[row], texts[row])


@pytest.mark.parametrize("cuts", [(), (64, 128), (63, 126), (62, 63, 64, 127, 129)])
def test_another_row_goes_on_from_a_snapshot(make_rows, cuts):
    rows = make_rows(2, width=2)
    inputs, positions = rows.inputs(140), (128, 64)
    [whole] = rows.step([Run(1, 0, inputs)])
    parts = []
    for begin, end in pairwise((0, *cuts, 140)):
        parts += rows.step([Run(0, begin, inputs[begin:end], int(end == 140), positions)])
    assert_same(rows, np.concatenate(parts), whole, inputs)
    for index, position in enumerate(positions):
        rows.set_state(1, rows.state(0, 1 + index))
        [out] = rows.step([Run(1, position, inputs[position:], tentative=1)])
        assert_same(rows, out, whole, inputs)


def test_a_snapshot_just_before_the_last_token_has_nothing_of_it(make_rows):
    rows = make_rows(2)
    inputs = rows.inputs(70)
    [whole] = rows.step([Run(1, 0, inputs)])
    overflowing = np.concatenate([inputs[:64], inputs[:1] * np.nan])
    rows.step([Run(0, 0, overflowing, tentative=1, snapshots=(64, 0))])
    rows.set_state(1, rows.state(0, 1))
    assert_same(rows, rows.step([Run(1, 64, inputs[64:])])[0], whole, inputs)


def test_a_step_writes_only_the_running_states_of_its_rows(make_rows):
    rows = make_rows(4, width=2, pool_heads=2)
    before = rows.harness.get(rows.pool).copy()
    paused = Run(1, 9, rows.inputs(1), tentative=1, status=RowStatus.PAUSED)
    garbage = Run(3, 1000, rows.inputs(2), tentative=2)
    rows.step([paused, garbage, Run(0, 70, rows.inputs(100), snapshots=(64, 192))], decodes=2)
    changed = rows.harness.get(rows.pool) != before
    assert not changed[..., 2048:].any()  # the slabs' padding
    blocks = set(np.flatnonzero(changed.any((0, 2, 3, 4))))
    assert blocks and blocks <= {*rows.tables[0, 0], *rows.tables[3, 0]}


def test_layers_and_rows_do_not_disturb_each_other(make_rows):
    rows = make_rows(3)
    inputs = rows.inputs(80)
    [whole] = rows.step([Run(2, 0, inputs)])
    overflowing = np.full_like(inputs, np.inf)
    _, first, _ = rows.step(
        [Run(1, 0, overflowing), Run(0, 0, inputs[:70]), Run(2, 0, overflowing)]
    )
    rows.step([Run(0, 0, overflowing)], layer=0)
    _, second = rows.step([Run(1, 80, inputs[:1], 1), Run(0, 70, inputs[70:])], decodes=1)
    assert_same(rows, np.concatenate([first, second]), whole, inputs)


def test_a_state_that_is_too_small_is_refused(make_rows):
    rows = make_rows(1)
    cache = rows.caches[1]
    rows.caches[1] = cache._replace(head_bytes=64)
    with pytest.raises(ValueError, match="a state of 64 bytes"):
        rows.step([Run(0, 0, rows.inputs(1))])
    rows.caches[1] = cache._replace(layer=9)
    with pytest.raises(ValueError, match="layer 9 does not fit"):
        rows.step([Run(0, 0, rows.inputs(1))])
