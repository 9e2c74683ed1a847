"""Checks that no KV block is lost or has two writers. They can run after any event."""

from collections import Counter

from tandem.engine.sequence import SequenceStatus


def check_holders(pool, holders):
    assert [pool.holders(block) for block in range(pool.total)] == [
        holders[block] for block in range(pool.total)
    ]
    assert sorted([*pool._free, *pool._cached, *pool._duplicated, *holders]) == [*range(pool.total)]


def check_blocks(scheduler, sequences, leased=(), being_filled=()):
    """Each block is free, cached or counted by its holders, and has at most one writer. So is each
    slot of the host tier. `being_filled` are blocks that a copy writes to for no request."""
    pool, size = scheduler.pool, scheduler.limits.block_size
    holders = Counter([*scheduler.kv_cache.free_list.blocks, *leased, *being_filled])
    if host := scheduler.kv_cache.host:
        holders.update(block for save in host._saves for block in save.blocks)
        copies = (*host._saves, *host._restores)
        check_holders(host.slots, Counter(slot for copy in copies for slot in copy.slots))
    for sequence in sequences:
        assert len(set(sequence.blocks)) == len(sequence.blocks)
        holders.update(sequence.blocks)
    check_holders(pool, holders)

    writable = [*scheduler.kv_cache.free_list.blocks, *being_filled]
    for sequence in sequences:
        if sequence.status is not SequenceStatus.DONE:
            writable += sequence.blocks[sequence.computed // size :]
    assert all(holders[block] == 1 and block not in pool._hash_of for block in writable)

    rows = [sequence.row for sequence in sequences if sequence.row is not None]
    assert len(set(rows)) == len(rows) == scheduler.admitted


def check_idle(scheduler):
    for counts in (pool.counts() for pool in scheduler.kv_cache.pools):
        assert (counts.used, counts.free + counts.cached) == (0, counts.total)
    assert not (scheduler.admitted or scheduler.waiting or scheduler.running)
