"""Checks that no KV block is lost or has two writers. They can run after any event."""

from collections import Counter

from tandem.engine.sequence import SequenceStatus


def check_blocks(scheduler, sequences, leased=()):
    """Each block is free, cached or counted by its holders, and has at most one writer."""
    pool, size = scheduler.pool, scheduler.limits.block_size
    holders = Counter([*scheduler.kv_cache.free_list.blocks, *leased])
    for sequence in sequences:
        assert len(set(sequence.blocks)) == len(sequence.blocks)
        holders.update(sequence.blocks)
    assert [pool.holders(block) for block in range(pool.total)] == [
        holders[block] for block in range(pool.total)
    ]
    assert sorted([*pool._free, *pool._cached, *holders]) == list(range(pool.total))

    writable = [*scheduler.kv_cache.free_list.blocks]
    for sequence in sequences:
        if sequence.status is not SequenceStatus.DONE:
            writable += sequence.blocks[sequence.computed // size :]
    assert all(holders[block] == 1 and block not in pool._hash_of for block in writable)

    rows = [sequence.row for sequence in sequences if sequence.row is not None]
    assert len(set(rows)) == len(rows) == scheduler.admitted


def check_idle(scheduler):
    counts = scheduler.pool.counts()
    assert (counts.used, counts.free + counts.cached) == (0, counts.total)
    assert not (scheduler.admitted or scheduler.waiting or scheduler.running)
