"""Checks that no KV block is lost or has two writers. They can run after any event."""

from collections import Counter
from itertools import chain

from tandem.engine.sequence import NO_BLOCK, SequenceStatus


def check_holders(pool, holders):
    assert [pool.holders(block) for block in range(pool.total)] == [
        holders[block] for block in range(pool.total)
    ]
    assert sorted([*pool._free, *pool._cached, *pool._duplicated, *holders]) == [*range(pool.total)]


def check_blocks(scheduler, sequences, leased=(), being_filled=()):
    """Each block is free, cached or counted by its holders, and has at most one writer. So is each
    slot of the host tier. `being_filled` are blocks that a copy writes to for no request."""
    pool, size = scheduler.pool, scheduler.limits.block_size
    groups = scheduler.kv_cache.groups
    widths = [group.tables * group.parts for group in scheduler.limits.groups]
    parts = [part for width in widths for part in range(width)]

    def is_reused(sequence, place):
        """A window's ring has a block at several places, and all but the last are marked."""
        return sequence.reused and place - parts[place % groups.columns] in sequence.reused

    holders = Counter([*scheduler.kv_cache.free_list.blocks, *leased, *being_filled])
    if host := scheduler.kv_cache.host:
        holders.update(block for save in host._saves for block in save.blocks)
        copies = (*host._saves, *host._restores)
        check_holders(host.slots, Counter(slot for copy in copies for slot in copy.slots))
    for sequence in sequences:
        places = enumerate(sequence.blocks)
        distinct = [b for place, b in places if b != NO_BLOCK and not is_reused(sequence, place)]
        assert len(set(distinct)) == len(distinct)
        holders.update(sequence.held_blocks)
    check_holders(pool, holders)

    writable = [*scheduler.kv_cache.free_list.blocks, *being_filled]
    assert all(holders[block] == 1 and block not in pool._hash_of for block in writable)
    for sequence in sequences:
        if sequence.status is not SequenceStatus.DONE:
            own, state = Counter(sequence.held_blocks), sequence.state
            writable = sequence.blocks[sequence.computed // size * groups.columns :]
            writable += chain(state.running, *state.snapshots.values())
            writable = set(writable) - {NO_BLOCK}
            assert all(holders[b] == own[b] and b not in pool._hash_of for b in writable)

    rows = [sequence.row for sequence in sequences if sequence.row is not None]
    assert len(set(rows)) == len(rows) == scheduler.admitted


def check_idle(scheduler):
    for counts in (pool.counts() for pool in scheduler.kv_cache.pools):
        assert (counts.used, counts.free + counts.cached) == (0, counts.total)
    assert not (scheduler.admitted or scheduler.waiting or scheduler.running)
