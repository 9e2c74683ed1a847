"""The ops that advance the batch in each step: pack, verify, stop, update and step."""

import random

import pytest

from tandem.core.sampling_params import SamplingParams
from tandem.engine.scheduler.output import RowStatus
from tests.ops import oracles
from tests.ops.harness import Row

BLOCK = 4


def random_row(rng, width):
    """Few token ids and short lengths, so that drafts match and stops fire often."""

    def tokens(count):
        return [rng.randrange(4) for _ in range(count)]

    known = tokens(rng.randint(1, 14))
    decoding = rng.random() < 0.7
    max_length = len(known) + rng.randint(1, 9)
    return Row(
        known,
        computed=len(known) - 1 if decoding else rng.randrange(len(known)),
        prompt_length=rng.randint(1, len(known)),
        max_length=max_length,
        blocks=[1000 + i for i in range(-(-min(len(known) + width - 1, max_length - 1) // BLOCK))],
        drafts=tokens(rng.randrange(width)) if decoding else [],
        status=rng.choices(list(RowStatus)[1:], [15, 1, 1, 1, 1])[0],
        end_tokens=tuple(tokens(rng.choice([0, 0, 1]))),
        params=SamplingParams(
            stop_token_sequences=[tokens(rng.randint(2, 3)) for _ in range(rng.randrange(3))],
            min_tokens=rng.choice([0, 0, 4]),
        ),
    )


def random_step(harness, count, width):
    rng = random.Random(count + width)
    rows = [random_row(rng, width) for _ in range(count)]
    entries = [
        (i, width if row.computed == len(row.tokens) - 1 else rng.randint(1, 9))
        for i, row in enumerate(rows)
    ] + [(-1, 0)] * 2
    rng.shuffle(entries)
    free = rng.sample(range(1000), count // 40)
    bound = harness.batch(rows, entries, width, BLOCK, free)
    return rng, bound, [(i, rows[i] if i >= 0 else None, n) for i, n in entries], free


SIZES = pytest.mark.parametrize(("count", "width"), [(1, 1), (37, 1), (300, 3), (1100, 5)])


@SIZES
def test_pack_lays_tokens_end_to_end(harness, count, width):
    _, bound, entries, _ = random_step(harness, count, width)
    packed, offsets, slots = [], [], []
    for index, row, limit in entries:
        offsets.append(len(packed))
        positions = oracles.positions_to_run(row, limit)
        wanted = [len(packed) + i for i, p in enumerate(positions) if p >= len(row.tokens) - 1]
        slots += wanted + [-1] * (width - len(wanted))
        packed += [(index, p, (row.tokens + row.drafts)[p]) for p in positions]

    buffers = bound.buffers
    columns = [harness.get(t) for t in (buffers.token_rows, buffers.positions, buffers.token_ids)]
    assert list(zip(*columns, strict=True))[: len(packed) + 3] == packed + [(-1, 0, 0)] * 3
    assert harness.get(buffers.offsets).tolist() == [*offsets, len(packed)]
    assert harness.get(buffers.slot_tokens).tolist() == slots


@SIZES
def test_advance_verifies_stops_updates_and_allocates_for_each_row(harness, count, width):
    rng, bound, entries, free = random_step(harness, count, width)
    samples = []
    for _, row, _ in entries:
        drafts = [*(row.drafts if row else []), *[0] * width][:width]
        samples.append([d if rng.random() < 0.7 else rng.randrange(4) for d in drafts])
    harness.set(bound.buffers.sampled, samples)

    harness.kernels.advance(bound, len(entries))

    batch = {name: harness.get(tensor).tolist() for name, tensor in vars(bound.batch).items()}
    reports, wanted, seen = harness.get(bound.buffers.reports).tolist(), 0, set()
    for (i, row, limit), sampled, report in zip(entries, samples, reports, strict=True):
        if row is None:
            assert report == [0, RowStatus.EMPTY, 0, 0]
            continue
        accepted, status = oracles.accept(row, limit, sampled)
        tokens, taken = row.tokens + accepted, []
        if status in (RowStatus.RUNNING, RowStatus.PAUSED):
            need = -(-min(len(tokens) + width - 1, row.max_length - 1) // BLOCK) - len(row.blocks)
            wanted += need
            taken = free[wanted - need : wanted] if wanted <= len(free) else []
            status = RowStatus.RUNNING if len(taken) == need else RowStatus.PAUSED
        ran = len(oracles.positions_to_run(row, limit))
        drafts = max(row.computed + ran - len(row.tokens), 0)
        assert report == [len(accepted), status, len(taken), drafts]
        assert batch["tokens"][i][: batch["length"][i]] == tokens
        assert batch["computed"][i] == (len(tokens) - 1 if accepted else row.computed + ran)
        assert batch["block_table"][i][: batch["num_blocks"][i]] == row.blocks + taken
        assert batch["status"][i] == status
        seen |= {(len(accepted) > 1, status)} if accepted else set()
    assert batch["free_head"] == [sum(report[2] for report in reports)]
    if count > 100:  # the random rows reached every outcome, inside accepted drafts too
        assert len(seen) == 8


def test_a_row_whose_slots_are_cancelled_stays_where_it_was(harness):
    bound = harness.batch(
        [Row([1, 2, 3], computed=2, drafts=[4]), Row([1, 2, 3])], [(0, 2), (1, 3)], 2
    )
    harness.set(bound.buffers.slot_tokens, [-1] * 4)
    harness.kernels.advance(bound, 2)
    assert harness.get(bound.batch.length).tolist() == [3, 3]
    assert harness.get(bound.batch.computed).tolist() == [2, 2]
