"""The block pool's accounting and prefix cache, under random sequences of calls."""

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tandem.core.block_hashes import block_hash
from tandem.engine.kv_cache.block_pool import BlockPool


class PoolHistories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, self.holdings, self.content = BlockPool(8), [], {}

    @rule(names=st.lists(st.binary(max_size=1), max_size=5), publish=st.booleans())
    def take_a_prefix_and_fill_the_rest(self, names, publish):
        hashes = [b"/".join(names[: i + 1]) + bytes([i]) for i in range(len(names))]
        hits = self.pool.match(hashes)
        assert [self.content[block] for block in hits] == hashes[: len(hits)]
        self.pool.hold(hits)
        self.holdings.append(hits)
        if len(hashes) - len(hits) > self.pool.available:
            with pytest.raises(ValueError, match="available"):
                self.pool.allocate(len(hashes) - len(hits))
            return
        fresh = self.pool.allocate(len(hashes) - len(hits))
        assert not set(fresh) & {block for held in self.holdings for block in held}
        self.holdings.append(fresh)
        for block, digest in zip(fresh, hashes[len(hits) :], strict=True):
            self.content[block] = digest if publish else None
            if publish:
                self.pool.publish(block, digest)

    @precondition(lambda self: self.holdings)
    @rule(which=st.integers(0, 100))
    def release(self, which):
        self.pool.release(self.holdings.pop(which % len(self.holdings)))

    @invariant()
    def every_block_is_counted_once(self):
        held = [block for blocks in self.holdings for block in blocks]
        assert [self.pool.holders(block) for block in range(8)] == [held.count(b) for b in range(8)]
        assert self.pool.counts().used == len(set(held))


TestPoolHistories = PoolHistories.TestCase


def test_free_blocks_go_before_cached_ones_and_a_prefix_goes_last():
    pool = BlockPool(3)
    chain = pool.allocate(2)
    pool.publish(chain[0], b"a")
    pool.publish(chain[1], b"ab")
    pool.release(chain)
    for left in (2, 1, 0):
        pool.allocate(1)
        assert pool.match([b"a", b"ab"]) == chain[:left]


def test_a_block_cannot_be_released_twice():
    pool = BlockPool(1)
    blocks = pool.allocate(1)
    pool.release(blocks)
    with pytest.raises(ValueError, match="no holder"):
        pool.release(blocks)


def test_a_hash_depends_on_everything_before_the_block():
    assert block_hash(block_hash(b"", [1]), [3]) != block_hash(block_hash(b"", [2]), [3])
