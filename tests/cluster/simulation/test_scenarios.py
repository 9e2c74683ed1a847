"""Migration, recovery and routing, each at the moment that matters."""

import random
from dataclasses import replace

import pytest

from tandem import SamplingParams
from tandem.cluster.common.errors import CrashesActors, Unavailable
from tandem.cluster.ingress.dispatcher import PATIENCE_SECONDS
from tandem.core.messages import Drain, Switch
from tandem.core.request import Limits
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.sequence import Phase
from tandem.kvtransfer.leases import LEASE_SECONDS
from tests.cluster.simulation.fake_engine import POISON, VOCAB, expected_answer, pretend_engine
from tests.cluster.simulation.simulated_cluster import World, answer


def make_world(seed=0, blocks=200, **flags):
    rng, limits = random.Random(seed), BatchLimits(8, 800, 64, 4)
    world = World(
        rng, lambda: pretend_engine(limits, blocks, rng, overlap=True), block_size=4, **flags
    )
    return world, *world.actors.values()


def make_request(length=40, max_tokens=100, first=1):
    prompt = random.Random(first).choices(range(VOCAB), k=length)
    return Limits(VOCAB, frozenset(), 800, 800).make_request(
        prompt, SamplingParams(max_tokens=max_tokens)
    )


def finishes_right(world, *generations):
    world.settle()
    return all(answer(g) == expected_answer(g.request) for g in generations)


def running_on(world):
    world.run_until(lambda: any(a.scheduler.running for a in world.actors.values()))
    return sorted(world.actors.values(), key=lambda actor: not actor.scheduler.running)


def test_a_request_runs_on_while_its_full_blocks_move_and_nothing_is_recomputed():
    world, *_ = make_world(prefill=0, decode=2)
    generation = world.submit(make_request(200, 300))
    source, target = running_on(world)
    world.run_until(lambda: generation.length > 210)
    world.slow_links[target.name] = float("inf")
    world.send("controller", source.name, Drain())
    world.run_until(lambda: target.jobs)
    before = generation.length
    world.run_until(lambda: generation.length > before + 20)
    assert source.scheduler.running and not target.scheduler.running
    assert finishes_right(world, generation)
    counters = target.scheduler.counters
    assert (counters.migrations, counters.prefill_tokens, world.seen["replays"]) == (1, 0, 0)
    world.run_until(lambda: source.name not in world.actors and len(world.actors) == 2)


def test_a_request_stays_where_it_is_while_no_other_actor_has_room():
    world, *_ = make_world(prefill=0, decode=2, blocks=100, rebalance=False)
    world.start_seconds = float("inf")
    generations = [world.submit(make_request(300, 90, first)) for first in (1, 2)]
    world.run_until(lambda: min(generation.length for generation in generations) > 300)
    world.send("controller", next(iter(world.actors)), Drain())
    world.run_until(lambda: world.seen["Submit"] > 2)
    assert finishes_right(world, *generations)
    assert world.seen["replays"] == world.seen["preemptions"] == 0


def test_tokens_from_blocks_whose_lease_ran_out_are_never_sent_or_cached():
    """The reader is frozen and declared dead by the sender, which reuses the blocks."""
    world, decode, prefill = make_world()
    generation = world.submit(make_request())
    world.slow_links[decode.name] = float("inf")
    world.run_until(lambda: decode.jobs)
    world.now += LEASE_SECONDS
    prefill.step()
    assert prefill.scheduler.block_counts().used == 0
    prefill.engine.pool.write(range(200), [[7] * 4 for _ in range(200)])
    world.slow_links = {(prefill.name, decode.name): float("inf")}
    world.run_until(lambda: any(len(s.tokens) > 45 for s in decode.scheduler.running))
    assert generation.length == 41 and not decode.scheduler.pool.landmarks
    assert finishes_right(world, generation)


def test_blocks_that_a_pull_may_still_write_are_not_reused():
    world, decode, prefill = make_world()
    generation = world.submit(make_request())
    world.slow_links[decode.name] = float("inf")
    world.run_until(lambda: decode.jobs)
    [first] = decode.scheduler.reserved
    blocks = list(first.blocks)
    world.kill(prefill.name)
    world.run_until(lambda: generation.finish_reason)
    assert first.phase is Phase.DONE and all(map(decode.scheduler.pool.holders, blocks))
    assert finishes_right(world, generation)


@pytest.mark.parametrize("prefill", [0, 1])
@pytest.mark.parametrize("seed", range(5))
def test_a_request_that_crashes_actors_fails_at_the_fourth_and_its_neighbours_finish(seed, prefill):
    world, *_ = make_world(seed, prefill=prefill, decode=1)
    neighbours = [world.submit(make_request(first=first, max_tokens=300)) for first in range(5)]
    world.run_until(lambda: all(generation.length > 42 for generation in neighbours))
    request = make_request()
    poison = world.submit(replace(request, tokens=(*request.tokens[:-1], POISON)))
    assert finishes_right(world, *neighbours)
    assert isinstance(poison._error, CrashesActors)
    assert world.seen["start"] == 1 + prefill + 4


def test_a_suspect_runs_with_no_other_request_in_its_steps():
    world, _ = make_world(prefill=0)
    suspect = world.submit(make_request())
    for _ in range(2):
        world.kill(running_on(world)[0].name)
    other = world.submit(make_request(first=2))
    world.run_until(lambda: any(actor.scheduler.solo for actor in world.actors.values()))
    [actor], before = world.actors.values(), suspect.length
    [neighbour] = [
        s for s in actor.member._decode.requests.values() if s is not actor.scheduler.solo
    ]
    at_most = len(neighbour.tokens) + neighbour.pins
    world.run_until(lambda: not actor.scheduler.solo)
    assert suspect.length >= before + 8 and len(neighbour.tokens) <= at_most
    assert finishes_right(world, suspect, other)


def test_a_suspect_survives_one_kill_during_its_trial():
    world, _ = make_world(prefill=0)
    suspect = world.submit(make_request())
    for _ in range(3):
        actor = running_on(world)[0]
        world.kill(actor.name)
    assert actor.scheduler.solo and finishes_right(world, suspect)


def test_the_prefill_actor_takes_over_from_the_only_decode_actor():
    world, decode, prefill = make_world()
    world.start_seconds = float("inf")
    generation = world.submit(make_request())
    world.run_until(lambda: generation.length > 50)
    world.kill(decode.name)
    assert finishes_right(world, generation)
    assert prefill.member.role == "decode"
    assert [role for role, _ in world.starting.values()] == ["prefill"]


def test_a_decode_actor_moves_its_requests_away_before_it_takes_prompts():
    world, *_ = make_world(prefill=0, decode=2)
    generation = world.submit(make_request(max_tokens=400))
    source, target = running_on(world)
    world.send("controller", source.name, Switch("prefill"))
    world.run_until(lambda: source.member.role == "prefill")
    assert not generation.finish_reason and finishes_right(world, generation)
    assert target.scheduler.counters.migrations == 1


@pytest.mark.parametrize(("seconds", "fault"), [(PATIENCE_SECONDS + 1, None), (0, "no memory")])
def test_a_request_does_not_wait_for_ever_for_a_decode_actor(seconds, fault):
    world, only = make_world(prefill=0)
    world.start_seconds = float("inf")
    generation = world.submit(make_request())
    world.kill(only.name)
    world.happen(50)
    assert not generation._error
    world.now += seconds
    world.dispatcher.unpark(fault)
    assert isinstance(generation._error, Unavailable) and (fault or "none") in str(
        generation._error
    )


def test_a_prompt_goes_to_the_actors_that_have_its_prefix():
    world, *actors = make_world(prefill=3, decode=3)
    for length in (100, 130):
        generations = [world.submit(make_request(length, 4, first)) for first in range(3)]
        assert finishes_right(world, *generations)
        world.tick()
        world.router.serving["decode"].reverse()
        world.router.serving["prefill"].reverse()
    assert [actor.scheduler.counters.prefix_cache_hits for actor in actors] == [100] * 6
