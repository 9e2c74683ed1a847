"""What windows and states hold and find in the cache. The engines have no model."""

import random
from dataclasses import replace
from functools import partial
from itertools import product

import pytest

from tandem import SamplingParams
from tandem.core.request import RequestLimits
from tandem.decode_actor.migrations import Migrations
from tandem.engine.batch_limits import BatchLimits, GroupShape
from tandem.engine.kv_cache.cache_groups import CacheGroups
from tests.cluster.simulation.fake_engine import VOCAB, expected_answer, fake_engine
from tests.engine.block_ownership import check_blocks, check_idle
from tests.engine.simulation import Cluster, run_alone
from tests.helpers.stepwise_copies import StepwiseCopies

FULL = BatchLimits(max_rows=8, max_length=700, token_budget=24, block_size=8)
WINDOWED = replace(FULL, groups=(GroupShape(), GroupShape(window=30, tables=2, parts=2)))
ALL_WINDOWED = replace(FULL, groups=(GroupShape(window=30),))
RECURRENT = replace(FULL, state_blocks=5)
KINDS = {"windowed": WINDOWED, "all windowed": ALL_WINDOWED, "recurrent": RECURRENT}


def tokens(seed, count):
    return random.Random(seed).choices(range(VOCAB), k=count)


def request(prompt, max_tokens=1):
    limits = RequestLimits(VOCAB, frozenset(), FULL.max_length, FULL.max_length)
    return limits.make_request(prompt, SamplingParams(max_tokens=max_tokens))


def engine_for(limits, blocks=2000, overlap=False):
    return fake_engine(limits, blocks, random.Random(0), overlap=overlap)


def hits(engine, asked):
    """The tokens that the cache gives to a request, which must get the right answer."""
    before = engine.scheduler.counters.device_hits
    assert run_alone(engine, [asked]) == [expected_answer(asked)]
    return engine.scheduler.counters.device_hits - before


def test_windowed_layers_stop_growing_at_their_window():
    engine = engine_for(WINDOWED)
    scheduler, groups = engine.scheduler, engine.scheduler.kv_cache.groups
    sequence, in_windows = scheduler.add(request(tokens(0, 300), 300)), {}
    scheduler.start(next(scheduler.admit()))
    while engine.step() is not None:
        full = len(sequence.blocks) // groups.columns
        in_windows[sequence.computed] = len(set(sequence.held_blocks)) - full
        used = scheduler.block_counts().used
        assert len(sequence.tokens) <= 300 or used <= groups.blocks_held(len(sequence.tokens) + 1)
    assert max(in_windows.values()) <= 4 * (30 + 24 + 3 * 8) / 8  # a chunk too, in the prompt
    assert max(n for at, n in in_windows.items() if at > 300) <= 4 * (30 + 2 + 3 * 8) / 8
    check_idle(scheduler)


@pytest.mark.parametrize(
    ("kind", "depth"), [("windowed", 200), ("all windowed", 200), ("recurrent", 192)]
)
def test_a_chats_next_turn_finds_the_last_one_though_its_end_has_changed(kind, depth):
    engine, prompt = engine_for(KINDS[kind]), tokens(0, 210)
    assert hits(engine, request(prompt, 90)) == 0
    assert hits(engine, request(prompt[:-4] + tokens(1, 100))) == depth


@pytest.mark.parametrize(("kind", "depth"), [("windowed", 200), ("recurrent", 192)])
def test_a_decode_actor_finds_the_prompt_that_was_handed_to_it(kind, depth):
    cluster, prompt = Cluster(engine_for(KINDS[kind]), engine_for(KINDS[kind])), tokens(0, 210)
    cluster.submit(first := request(prompt, 9))
    cluster.settle()
    assert cluster.answer(first) == expected_answer(first)
    received = cluster.decode.role.kv_receiver.bytes_received["object_store"]  # one a block
    assert received == 27 + {"windowed": 4 * 6, "recurrent": 2 * 5}[kind]
    assert hits(cluster.decode.engine, request(prompt[:-4] + tokens(1, 100))) == depth


@pytest.mark.parametrize(("kind", "depth"), [("windowed", 144), ("recurrent", 128)])
def test_the_third_prompt_finds_a_system_prompt_that_ends_far_from_its_own_end(kind, depth):
    engine, system = engine_for(KINDS[kind]), tokens(0, 150)
    found = [hits(engine, request(system + tokens(seed, 300))) for seed in (1, 2, 3)]
    assert found == [0, 0, depth]


@pytest.mark.parametrize("limits", [FULL, *KINDS.values()], ids=["full", *KINDS])
def test_the_longest_request_that_a_pool_allows_ends_however_much_of_it_is_cached(limits):
    for blocks, width in product((30, 47, 100), (1, 4)):
        engine = engine_for(replace(limits, width=width), blocks, overlap=True)
        longest = min(engine.longest_request, 280)
        assert CacheGroups(limits).most_taken(longest) <= blocks
        text = tokens(0, longest)
        for length in (longest // 4, longest - 1, longest // 2, 1):
            prompt = [*text[: length - 1], 7]
            hits(engine, request(prompt, longest - length))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_cached", [True, False])
def test_a_crowded_pool_preempts_and_loses_nothing(kind, is_cached):
    limits = replace(KINDS[kind], width=3)
    engine = engine_for(limits, CacheGroups(limits).most_taken(130), overlap=True)
    scheduler, stem = engine.scheduler, tokens(0, 20)
    scheduler.kv_cache.enable_prefix_caching = is_cached
    requests = [request(stem[: 3 * n] + tokens(n, 2), 100) for n in range(7)]
    sequences = [*map(scheduler.add, requests)]
    while scheduler.waiting or scheduler.admitted:
        for sequence in scheduler.admit():
            scheduler.start(sequence)
        engine.step()
        check_blocks(scheduler, sequences)
    assert [s.logprobs for s in sequences] == [expected_answer(each)[1] for each in requests]
    assert scheduler.counters.preemptions and bool(scheduler.pool.counts().cached) == is_cached


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefix_that_lies_partly_in_each_tier_is_found_and_then_stays_on_the_device(kind):
    prompt = tokens(0, 140)
    for evicted in range(1, 18):
        engine = fake_engine(KINDS[kind], 150, random.Random(0), host_slots=400)
        copies, scheduler = StepwiseCopies(engine), engine.scheduler
        hits(engine, request(prompt))
        pool, host = scheduler.pool, scheduler.kv_cache.host
        while not host.make_spare(pool.available):
            copies.finish()
            host.poll()
        blocks = pool.allocate(pool.counts().free + evicted * pool.counts().cached // 17)
        engine.pool.write(blocks, [[-1] * 8 for _ in blocks])
        pool.release(blocks)

        sequence = scheduler.add(asked := request([*prompt, 5], 9))
        while not (admitted := list(scheduler.admit())):
            copies.finish()
        assert sequence.cached_tokens == (128 if kind == "recurrent" else 136)
        assert scheduler.kv_cache.find_demand(sequence).start.depth * 8 == sequence.cached_tokens
        scheduler.start(*admitted)
        while engine.step() is not None:
            check_blocks(scheduler, [sequence])
        assert sequence.logprobs == expected_answer(asked)[1]


class SlowPeer:
    """A tier whose answers and copies the test brings about."""

    name = "peer"

    def __init__(self, source, target):
        self.source, self.target, self.questions, self.loads = source, target, [], []

    def find(self, search, on_found):
        self.questions.append(
            partial(on_found, search.deepest(self.source.scheduler.pool.__contains__))
        )

    def load(self, hashes, blocks, on_done):
        data = self.source.pool.read(self.source.scheduler.pool.match(hashes))
        self.loads.append(lambda: self.target.pool.write(blocks, data) or on_done(len(blocks)))


@pytest.mark.parametrize("kind", KINDS)
def test_requests_that_ask_a_peer_for_one_prefix_load_it_once(kind):
    source, engine, prompt = engine_for(KINDS[kind]), engine_for(KINDS[kind]), tokens(0, 128)
    hits(source, request([*prompt, 0]))
    scheduler, peer = engine.scheduler, SlowPeer(source, engine)
    scheduler.limits = replace(scheduler.limits, token_budget=999)  # so that all are admitted
    sequences = [scheduler.add(request([*prompt, n, n], 5)) for n in range(4)]
    for sequence in sequences:
        sequence.peer = peer
    assert not list(scheduler.admit()) and len(peer.questions) == 4
    while peer.questions:
        peer.questions.pop()()
    [load] = peer.loads
    load()
    while peer.questions:
        peer.questions.pop()()
    for sequence in scheduler.admit():
        scheduler.start(sequence)
    while engine.step() is not None:
        check_blocks(scheduler, sequences)
    assert len(peer.loads) == 1 and {s.cached_tokens for s in sequences} == {128}
    assert [s.logprobs for s in sequences] == [expected_answer(s.request)[1] for s in sequences]


def test_a_snapshot_is_copied_in_a_step_that_pins_its_row_and_before_any_migration():
    engine, prompt = engine_for(RECURRENT), tokens(0, 129)
    hits(engine, request(prompt))
    scheduler, migrations = engine.scheduler, Migrations(engine.scheduler, None, None)
    waits, runs = (scheduler.add(request(prompt, 50)) for _ in range(2))
    for sequence in scheduler.admit():
        scheduler.start(sequence)
    scheduler.awaiting_masks.add(waits)
    assert [start.row for start in scheduler.schedule().starts] == [runs.row]
    assert waits.computed == 128 and not migrations._can_migrate(waits)


def test_routers_still_hear_of_a_prefix_once_a_window_inside_it_is_evicted():
    engine = engine_for(WINDOWED)
    hits(engine, request(tokens(0, 50)))
    pool, known = engine.scheduler.pool, set(engine.scheduler.pool.prefix_hashes.hashes)
    pool.forget([digest for digest, depth in pool.keys_by_recency() if not depth])
    assert set(pool.prefix_hashes.hashes) == known and len(known) == pool.counts().cached == 6
