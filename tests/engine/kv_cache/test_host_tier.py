"""The host tier's rules, in an engine with no model whose copies end when a test says so."""

import random

import pytest

from tandem import SamplingParams
from tandem.core.block_hashes import prefix_hashes
from tandem.core.prefix_hash_set import apply_changes
from tandem.core.request import RequestLimits
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache import host_tier
from tandem.engine.sequence import SequenceStatus
from tests.cluster.simulation.fake_engine import VOCAB, expected_answer, fake_engine
from tests.engine.block_ownership import check_blocks, check_idle
from tests.helpers.stepwise_copies import StepwiseCopies

SIZE = 4


def text(seed, blocks):
    """So many full blocks, and the token that must run."""
    return random.Random(seed).choices(range(VOCAB), k=SIZE * blocks + 1)


class Loop:
    def __init__(self, blocks=24, slots=64):
        limits = BatchLimits(8, 800, 64, SIZE)
        self.engine = fake_engine(limits, blocks, random.Random(0), host_slots=slots)
        self.scheduler, self.copies = self.engine.scheduler, StepwiseCopies(self.engine)
        self.kv_cache, self.host = self.scheduler.kv_cache, self.scheduler.kv_cache.host
        self.sequences = []

    def add(self, prompt, max_tokens=1, **params):
        limits = RequestLimits(VOCAB, frozenset(), 800, 800)
        request = limits.make_request(prompt, SamplingParams(max_tokens=max_tokens, **params))
        self.sequences.append(self.scheduler.add(request))
        return self.sequences[-1]

    def step(self, count=1):
        """No copy advances."""
        for _ in range(count):
            for sequence in self.scheduler.admit():
                self.scheduler.start(sequence)
            is_busy = self.engine.step() is not None
            check_blocks(self.scheduler, self.sequences)
        return is_busy

    def finish(self):
        for _ in range(2000):
            self.copies.finish()
            if not self.step():
                break
        check_idle(self.scheduler)
        for sequence in self.sequences:
            output = sequence.tokens[sequence.request.prompt_length :]
            assert output == expected_answer(sequence.request)[0][: len(output)]

    def run(self, prompt, **params):
        """Returns the blocks that it found in any tier."""
        sequence = self.add(prompt, **params)
        self.finish()
        assert len(sequence.tokens) == sequence.request.max_length
        return sequence.cached_tokens // SIZE


@pytest.fixture
def loop():
    """The first text is on the host alone."""
    loop = Loop()
    assert [loop.run(text(0, 10)), loop.run(text(1, 23))] == [0, 0]
    return loop


def test_hits_count_by_tier_and_only_under_the_same_salt(loop):
    assert loop.run(text(0, 10), cache_salt="other") == 0
    assert [loop.run(text(0, 4)), loop.run(text(0, 12))] == [4, 10]
    counters = loop.scheduler.counters
    assert (counters.device_hits, counters.host_hits, counters.prefix_cache_hits) == (16, 40, 56)
    assert loop.host.stats().restored_bytes == 10 * loop.copies.block_bytes


def test_other_requests_start_and_run_while_a_restore_takes_its_time(loop):
    loop.host.make_spare(24)
    loop.finish()
    restored, other = loop.add(text(0, 10)), loop.add(text(2, 2), max_tokens=20)
    loop.step(25)
    assert (restored.status, other.status) == (SequenceStatus.LOADING, SequenceStatus.DONE)
    loop.finish()
    assert restored.cached_tokens == 40 and restored.status is SequenceStatus.DONE


def test_a_request_takes_the_blocks_that_were_saved_ahead_and_waits_for_no_save():
    loop = Loop(blocks=64, slots=64)
    loop.run(text(0, 63))
    sequence = loop.add(text(1, 5), max_tokens=4)
    loop.step(5)
    assert sequence.status is SequenceStatus.DONE and loop.copies.pending


def test_a_prompt_that_needs_more_waits_for_saves_and_a_short_one_passes_it():
    loop = Loop(blocks=64, slots=128)
    loop.run(text(0, 60))
    long, short = loop.add(text(1, 40)), loop.add(text(2, 2))
    loop.step(5)
    assert (long.status, short.status) == (SequenceStatus.WAITING, SequenceStatus.DONE)
    assert loop.scheduler.block_counts().used == 0 < loop.host.saving
    loop.finish()
    assert loop.run(text(0, 60)) == 60


def test_behind_a_slow_link_only_long_prompts_wait_for_saves():
    loop = Loop(blocks=64, slots=128)
    loop.host.min_waiting_length = 30 * SIZE
    loop.run(text(0, 60))
    short = loop.add(text(1, 20), max_tokens=10 * SIZE)
    loop.step(60)
    assert len(short.tokens) == short.request.max_length and loop.copies.pending
    loop.finish()
    long = loop.add(text(2, 30))
    loop.step(5)
    assert long.status is SequenceStatus.WAITING
    loop.finish()
    assert 0 < loop.run(text(0, 60)) < 60


def test_the_accounts_of_saving_ahead_are_spread_over_steps(monkeypatch):
    monkeypatch.setattr(host_tier, "_MAX_SAVED_AHEAD", 3)
    loop = Loop(blocks=96, slots=128)
    loop.run(text(0, 95))
    loop.add(text(1, 10), max_tokens=3)
    saving = []
    for _ in range(4):
        loop.step()
        saving.append(loop.host.saving)
    assert saving == [0, 3, 6, 9]
    loop.finish()


def test_a_request_does_not_wait_for_a_long_restore_of_which_it_shares_little(loop):
    loop.host.make_spare(24)
    loop.finish()
    long, short = loop.add(text(0, 10)), loop.add([*text(0, 1), 7, 7])
    loop.step()
    _, own = loop.copies.pending[:2]
    own()
    loop.copies.pending[1]()
    loop.step(2)
    assert (long.status, short.status) == (SequenceStatus.LOADING, SequenceStatus.DONE)
    assert short.cached_tokens == SIZE


def test_prompts_that_are_being_restored_count_as_backlog():
    """Or a burst with the same system prompt would take every row, ahead of short prompts."""
    loop = Loop(blocks=400, slots=800)
    loop.run(text(0, 2))
    loop.run(text(1, 199))
    loop.run(text(2, 199))
    loop.run(text(3, 9))
    for seed in range(8):
        loop.add([*text(0, 2), *text(10 + seed, 20)])
    loop.step(3)
    assert (loop.scheduler.admitted, loop.scheduler.queued_tokens) == (1, 8 * 90 - 8)
    loop.finish()


def test_the_choices_of_a_request_share_one_restore(loop):
    loop.host.make_spare(24)
    loop.finish()
    sequences = [loop.add(text(0, 6)) for _ in range(3)]
    loop.finish()
    assert [sequence.cached_tokens for sequence in sequences] == [24] * 3
    assert loop.host.stats().restored_bytes == 6 * loop.copies.block_bytes


def test_a_hang_up_keeps_its_blocks_until_the_copy_ends_and_leaves_them_cached(loop):
    sequence = loop.add(text(0, 10))
    while sequence.status is not SequenceStatus.LOADING:
        loop.copies.finish()
        loop.step()
    loop.scheduler.end(sequence)
    loop.step(3)
    assert len(sequence.blocks) == 11
    loop.finish()
    before = loop.host.stats().restored_bytes
    assert loop.run(text(0, 10)) == 10 and loop.host.stats().restored_bytes == before


@pytest.mark.parametrize("is_restored", [False, True])
def test_what_is_left_of_a_prefix_is_always_its_start(is_restored):
    loop, lengths = Loop(slots=24), set()
    for seed in (0, 99, 0) if is_restored else (0,):
        loop.run(text(seed, 20))
    for seed in range(1, 20):
        loop.run(text(seed, 3))
        hashes = loop.sequences[0].hashes
        is_kept = [any(digest in pool for pool in loop.kv_cache.pools) for digest in hashes]
        assert is_kept == sorted(is_kept, reverse=True)
        lengths.add(sum(is_kept))
    assert {0, 20} < lengths and len(lengths) > 5


def test_a_tier_smaller_than_the_pool_still_adds_to_it():
    loop = Loop(blocks=64, slots=40)
    for turn in range(3):
        assert [loop.run(text(seed, 10)) for seed in range(8)] == [10 * bool(turn)] * 8


def test_a_block_that_the_host_still_has_is_not_saved_again(loop):
    def one_round():
        assert [loop.run(text(0, 10)), loop.run(text(1, 23))] == [10, 23]
        return loop.host.stats().saved_bytes

    assert one_round() == one_round() == one_round() > 0


@pytest.mark.parametrize("steps", range(1, 5))
def test_a_reset_empties_both_tiers_also_in_the_middle_of_copies(loop, steps):
    sequence = loop.add(text(0, 10))
    for _ in range(steps - 1):
        loop.step()
        loop.copies.finish()
    loop.step()
    loop.scheduler.end(sequence)
    loop.kv_cache.reset_cache()
    loop.finish()
    assert [pool.counts().cached for pool in loop.kv_cache.pools] == [0, 0]
    assert [loop.run(text(0, 10)), loop.run(text(1, 23))] == [0, 0]


def test_blocks_behind_logits_that_overflowed_leave_the_host_too(loop):
    assert loop.run(text(0, 10)) == 10
    sequence = loop.add(text(0, 10), max_tokens=9)
    loop.step(2)
    loop.kv_cache.unpublish(sequence)
    loop.finish()
    assert loop.run(text(0, 10)) == 0


def test_routers_know_a_prefix_for_as_long_as_either_tier_has_it():
    loop, known = Loop(slots=30), set()

    def is_known():
        apply_changes(known, loop.kv_cache.take_prefix_changes())
        return [digest in known for digest, _ in prefix_hashes(text(0, 10), SIZE)]

    for prompt in (text(0, 10), text(1, 23), text(0, 10), text(2, 23)):
        loop.run(prompt)
        assert is_known() == [True] * 9
    for seed in (3, 4):
        loop.run(text(seed, 23))
    assert is_known() == [False] * 9
