"""Under placement by cost, a prompt goes where it is predicted to finish first."""

from dataclasses import replace

import pytest

from tandem.core.block_hashes import prefix_hashes
from tandem.core.step_costs import StepWork
from tests.cluster.ingress.test_dispatcher import router_of
from tests.cluster.snapshots import actor_snapshot
from tests.helpers.step_costs import BUDGET


def decode(name, rows=30, context=4000, **fields):
    decoding = StepWork(rows, rows, rows * context)
    return actor_snapshot(name, blocks=30_000, running=rows, decoding=decoding, **fields)


def prefill(name="p", **fields):
    return actor_snapshot(name, "prefill", blocks=30_000, **fields)


def place(router, prompt, hashes=()):
    return tuple(load and load.id for load in router.place(prompt, prompt + 1, hashes))


@pytest.mark.parametrize(("backlog", "runs_on"), [(0, "p"), (9000, None)])
def test_a_prompt_takes_a_decode_actors_slack_once_the_prefill_actor_is_behind(backlog, runs_on):
    actors = decode("d"), prefill(queued_tokens=backlog)
    assert place(router_of(*actors, by_cost=True), 2000) == ("d", runs_on)
    assert place(router_of(*actors), 2000) == ("d", "p")


def test_a_burst_is_shared_in_proportion_to_the_actors_speeds():
    tight = replace(BUDGET, target_seconds=0.02)
    router = router_of(decode("d", context=6000, step_budget=tight), prefill(), by_cost=True)
    for _ in range(100):
        router.add_route(*router.place(1000, 1001, ()), 1000, ())
    assert 25_000 < router.loads["d"].uncached_tokens < 40_000
    assert not router.prefill_is_full


@pytest.mark.parametrize(("rows", "runs_on"), [(1, "p"), (0, None)])
def test_a_prompt_whose_steps_would_break_the_target_keeps_away_from_streams(rows, runs_on):
    router = router_of(decode("d", rows), prefill(queued_tokens=10**6), by_cost=True)
    assert place(router, 100_000) == ("d", runs_on)


def test_among_decode_actors_more_slack_a_faster_device_and_a_cached_prefix_win():
    slow = replace(BUDGET, costs=replace(BUDGET.costs, scale=2))
    for worse in decode("worse", context=12_000), decode("worse", step_budget=slow):
        router = router_of(worse, decode("better"), by_cost=True)
        assert place(router, 4000) == ("better", None)
    hashes = prefix_hashes(range(4000), 16)
    router.update("worse", worse.status, {digest: True for digest, _ in hashes})
    assert place(router, 4000, hashes) == ("worse", None)


def test_an_actor_with_no_room_is_chosen_last_however_idle_its_steps_are():
    router = router_of(decode("full", 1, used=29_950), decode("busy", 50), by_cost=True)
    assert place(router, 2000) == ("busy", None)
    assert place(router, 10**6) == (None, None)


def test_a_burst_past_all_room_is_still_shared_with_the_decode_actors():
    router = router_of(*(decode(f"d{n}") for n in range(7)), prefill(), by_cost=True)
    for _ in range(1200):
        router.add_route(*router.place(4000, 4001, ()), 4000, ())
    shares = [load.uncached_tokens for load in router.loads.values()]
    assert max(shares) < 1.5 * min(shares)
