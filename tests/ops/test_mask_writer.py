"""Grammar masks on their way to the device, and the memory that jobs compute them in."""

import numpy as np

from tandem.engine.runner.masks import MaskWriter
from tests.ops.test_sampling import decoding

ROWS, WIDTH, WORDS = 4, 2, 3


def make_writer(harness):
    rows = [decoding([1], drafts=[5]) for _ in range(ROWS)]
    bound = harness.batch(rows, [(i, WIDTH) for i in range(ROWS)], WIDTH)
    return MaskWriter(harness.device, ROWS * WIDTH, 32 * WORDS - 5), bound


def fill(table, slot, value):
    """As `compute_masks` does."""
    table[slot] = value
    return table.data.cast("B")[4 * WORDS * slot : 4 * WORDS * (slot + 1)]


def test_masks_from_anywhere_reach_their_slots_and_a_slot_with_none_is_cancelled(harness):
    writer, bound = make_writer(harness)
    earlier = fill(writer.lend_table(), 0, 11)
    table, fixed = writer.lend_table(), np.full(WORDS, 13, np.int32).tobytes()
    writer.write(bound, {0: [fill(table, 0, 12), fixed], 2: [earlier], 3: []})
    assert harness.get(writer.table)[[0, 1, 4]].tolist() == [[v] * WORDS for v in (12, 13, 11)]
    assert harness.get(bound.buffers.slot_tokens).tolist() == [0, 1, 2, 3, 4, -1, -1, -1]


def test_a_job_that_keeps_its_table_cannot_change_a_later_step(harness):
    writer, bound = make_writer(harness)
    kept = []
    while (table := writer.lend_table()) is not None:
        assert len(kept) < 9 and not any(np.shares_memory(table, each) for each in kept)
        kept.append(table)
    writer.write(bound, {0: [np.full(WORDS, 7, np.int32).tobytes()]})
    for table in kept:
        table[:] = -1
    assert harness.get(writer.table)[0].tolist() == [7] * WORDS

    mask = fill(kept.pop(0), 0, 1)
    assert writer.lend_table() is None
    del mask
    assert writer.lend_table() is not None
