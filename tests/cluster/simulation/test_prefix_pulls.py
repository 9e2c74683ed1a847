"""Prefixes that move between actors: for a request, and when an actor is drained."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tandem import SamplingParams
from tandem.core.messages import Drain, PeerLost, ResetCache
from tandem.core.request import RequestLimits
from tandem.kvtransfer.peer_tier import REPLY_SECONDS
from tandem.kvtransfer.prefix_migration import MIGRATION_SECONDS
from tests.cluster.simulation.fake_engine import VOCAB, expected_answer
from tests.cluster.simulation.simulated_cluster import Interruptible
from tests.cluster.simulation.test_scenarios import finishes_correctly, make_cluster, make_request


def next_turn(request):
    """The last one's prompt and answer, and three tokens more."""
    prompt = [*request.tokens, *expected_answer(request)[0], 1, 2, 3]
    return RequestLimits(VOCAB, frozenset(), 800, 800).make_request(
        prompt, SamplingParams(max_tokens=5)
    )


def cached_tokens(cluster, request):
    generation = cluster.submit(request)
    assert finishes_correctly(cluster, generation)
    cluster.tick()
    return generation._prompt.cached_tokens


def two_decode_actors(**settings):
    """The first has served a turn of 200 tokens and 41 more. The second gets the next request."""
    cluster, *actors = make_cluster(prefill=0, decode=2, rebalance=False, **settings)
    cached_tokens(cluster, first := make_request(200, 41))
    source, target = sorted(actors, key=lambda actor: not actor.scheduler.counters.finished)
    cluster.router.place = lambda *_: (cluster.router.loads[target.name], None)
    return cluster, source, target, next_turn(first)


def test_a_prefill_actor_pulls_what_the_decode_actor_generated_in_the_last_turn():
    cluster, *actors = make_cluster(prefill=1, decode=1)
    [prefill] = [actor for actor in actors if actor.core.role == "prefill"]
    first = make_request(40, 101)
    assert [cached_tokens(cluster, first), cached_tokens(cluster, next_turn(first))] == [0, 140]
    counters = prefill.scheduler.counters
    assert (counters.device_hits, counters.peer_hits, counters.prefill_tokens) == (40, 100, 44)


@pytest.mark.parametrize("tier", ["device", "host"])
def test_a_decode_actor_pulls_all_that_a_peer_has_in_either_tier(tier):
    cluster, source, target, turn = two_decode_actors(blocks=80, host_slots=80)
    if tier == "host":
        source.evict_to_host()
        cluster.tick()
    assert cached_tokens(cluster, turn) == target.scheduler.counters.peer_hits == 240
    assert bool(source.scheduler.kv_cache.host.stats().restored_bytes) == (tier == "host")
    assert target.core.status().report.transfer_bytes == {"object_store": 60}


def test_a_prefix_that_is_cheaper_to_compute_is_not_pulled():
    cluster, _, target, turn = two_decode_actors()
    target.engine.pool.layout = SimpleNamespace(block_bytes=1 << 30)
    assert cached_tokens(cluster, turn) == 0 == cluster.counts["FetchPrefix"]


def test_nothing_is_pulled_from_an_actor_with_other_weights():
    cluster, _, target, turn = two_decode_actors()
    target.engine.fingerprint = replace(target.engine.fingerprint, weights="other")
    assert cached_tokens(cluster, turn) == 0 == cluster.counts["FetchPrefix"]


@pytest.mark.parametrize("fault", ["death", "lease", "reset"])
def test_a_pull_that_goes_wrong_in_its_copy_caches_nothing_and_changes_no_answer(fault):
    cluster, source, target, turn = two_decode_actors()
    generation = cluster.submit(turn)
    cluster.slow_links[target.name] = float("inf")
    cluster.run_until(lambda: target.jobs)
    if fault == "death":
        cluster.deaths_in_pulls = 1
        target.jobs.popleft()()
    elif fault == "lease":
        source.core.kv_sender.leases.revoke(bool)
        source.reuse_blocks()
    else:
        target.handle(ResetCache())
    assert finishes_correctly(cluster, generation)
    counters = target.scheduler.counters
    assert (counters.peer_hits, counters.prefix_pull_failures) == (0, 1)


def test_a_long_prefix_comes_in_pulls_that_each_take_little_time():
    cluster, _, target, turn = two_decode_actors()
    target.engine.pool.layout = SimpleNamespace(block_bytes=30 << 20)
    assert cached_tokens(cluster, turn) == 240 and cluster.counts["FetchPrefix"] == 2


def test_a_copy_that_is_still_queued_when_its_peer_is_lost_is_not_made(monkeypatch):
    cluster, source, target, turn = two_decode_actors()
    generation = cluster.submit(turn)
    cluster.slow_links[target.name] = float("inf")
    cluster.run_until(lambda: target.jobs)
    target.handle(PeerLost(source.name))
    monkeypatch.setattr(Interruptible, "pull", pull := Mock())
    assert finishes_correctly(cluster, generation) and not pull.called


def test_requests_wait_only_briefly_and_only_once_for_a_peer_that_has_frozen():
    cluster, source, _, turn = two_decode_actors()
    source.frozen_at, began = cluster.now, cluster.now
    generations = [cluster.submit(turn) for _ in range(3)]
    cluster.run_until(lambda: all(generation.finish_reason for generation in generations))
    assert cluster.now - began <= REPLY_SECONDS + 2 and cluster.counts["FetchPrefix"] == 1
    assert finishes_correctly(cluster, *generations)


def drain(cluster, actor):
    cluster.reuses = 0
    cluster.send("controller", actor.name, Drain())
    cluster.run_until(lambda: actor.name not in cluster.actors)
    cluster.tick()


def test_a_drained_actors_latest_prefixes_outlive_it_from_both_of_its_tiers():
    cluster, source, target = make_cluster(prefill=0, decode=2, blocks=40, host_slots=100)
    cluster.router.place = lambda *_: (cluster.router.loads[source.name], None)
    for first in range(5):
        cached_tokens(cluster, make_request(81, 1, first))
    drain(cluster, source)
    cluster.router.place = lambda *_: (cluster.router.loads[target.name], None)
    found = [cached_tokens(cluster, make_request(81, 1, first)) for first in reversed(range(5))]
    assert found == [80, 80, 80, 40, 0]  # half of the target's 140 blocks


@pytest.mark.parametrize(("room", "kept"), [(2, 80), (1, 0)])
def test_a_lone_actor_waits_for_its_replacement_unless_that_needs_its_room(room, kept):
    cluster, only = make_cluster(prefill=0)
    cluster.start_seconds, cluster.room = 30, room
    cached_tokens(cluster, make_request(81, 1))
    drain(cluster, only)
    assert cached_tokens(cluster, make_request(81, 1)) == kept


def test_a_drain_ends_although_the_target_never_takes_the_prefixes():
    cluster, source, target, _ = two_decode_actors()
    cluster.slow_links[source.name, target.name], began = float("inf"), cluster.now
    drain(cluster, source)
    assert MIGRATION_SECONDS <= cluster.now - began <= MIGRATION_SECONDS + 3
