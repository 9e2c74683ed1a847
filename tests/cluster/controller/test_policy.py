"""The controller's decisions, on made-up reports."""

import copy
import random
from collections import Counter

import pytest

from tandem import TandemError
from tandem.cluster.common.messages import TICK_SECONDS, QueueStats, StartActor
from tandem.cluster.controller.policy.bounds import ScalingBounds
from tandem.cluster.controller.policy.decide import decide
from tandem.core.config import ServeConfig
from tandem.core.messages import MigrateRequests, SetHeadroom
from tests.cluster.snapshots import actor_snapshot


def bounds(**flags):
    return ScalingBounds.of(ServeConfig(model="-", **flags))


def tick_at(now, state, actors, queued=None, **flags):
    return decide(bounds(**flags), state, actors, {}, queued or QueueStats(), now)


def decisions_over(reports, **flags):
    state, by_tick = None, []
    for tick, actors in enumerate(reports):
        state, decisions = tick_at(tick * TICK_SECONDS, state, actors, **flags)
        by_tick.append(decisions)
    return by_tick


def obey(decisions, roles, tick):
    for number, decision in enumerate(decisions):
        if decision.kind == "start":
            roles[f"{tick}-{number}"] = decision.action.role
        elif decision.kind == "switch":
            roles[decision.actor] = decision.action.role
        elif decision.kind == "drain":
            del roles[decision.actor]


def splits(loads, noise=0.0, **flags):
    """Obeys the policy. Each of `loads` is a tick's work for each role, in actors."""
    rng, state, roles, busy, history = random.Random(0), None, {}, Counter(), []
    for tick, (prefill, decode) in enumerate(loads):
        count, actors = Counter(roles.values()), []
        for name, role in roles.items():
            share = (prefill if role == "prefill" else decode) / count[role]
            share *= 1 + rng.uniform(-noise, noise)
            busy[name] += min(share, 1) * TICK_SECONDS
            fields = {"used": int(100 * min(share, 1)), "running": 10}
            fields["waiting"] = int(10 * max(share - 1, 0))
            if role == "prefill":
                fields = {"queued_tokens": int(1e5 * max(share - 1, 0))}
            tokens = int(1e4 * busy[name])
            actors.append(
                actor_snapshot(name, role, busy=busy[name], prefill_tokens=tokens, **fields)
            )
        state, decisions = tick_at(tick * TICK_SECONDS, state, actors, **flags)
        obey(decisions, roles, tick)
        split = (Counter(roles.values())["prefill"], Counter(roles.values())["decode"])
        history += [split] * (split not in history[-1:])
    return history


def test_roles_follow_the_load_and_noise_does_not_make_them_oscillate():
    history = splits([(5.0, 1.6)] * 600 + [(1.6, 5.0)] * 600, noise=0.4, prefill=4, decode=4)
    prefills = [prefill for prefill, _ in history]
    turn = prefills.index(6)
    assert prefills[:turn] == sorted(prefills[:turn])
    assert prefills[turn:] == sorted(prefills[turn:], reverse=True)
    assert history[-1] == (2, 6) and all(sum(split) == 8 for split in history)


@pytest.mark.parametrize("load", [(0, 0), (2.8, 2.8), (3.6, 3.6), (9, 9)])
def test_an_even_load_changes_nothing(load):
    assert splits([load] * 600, noise=0.3, prefill=4, decode=4) == [(4, 4)]


def test_each_role_scales_on_its_own_signal_between_its_limits():
    limits = {"max_actors": 20, "max_prefill": 3, "decode": 2, "min_decode": 2}
    assert splits([(9, 0.1)] * 200, **limits)[-1] == (3, 2)
    prefill, decode = splits([(0.1, 6)] * 200, **limits)[-1]
    assert prefill == 1 and 7 <= decode <= 10
    assert splits([(0.1, 90)] * 400, **limits)[-1] == (1, 19)
    assert splits([(9, 6)] * 200 + [(0, 0)] * 80, **limits)[-1][1] >= 7
    assert splits([(9, 6)] * 200 + [(0, 0)] * 2000, **limits)[-1] == (1, 2)


def test_roles_with_unequal_ranks_never_switch_roles():
    unequal = {"prefill": 4, "decode": 4, "prefill_tensor_parallel_size": 2}
    assert splits([(5.0, 1.6)] * 600, **unequal) == [(4, 4)]
    assert splits([(5.0, 1.6)] * 600, **unequal, tensor_parallel_size=2)[-1] == (6, 2)
    assert splits([(5.0, 2.8)] * 600, **unequal, max_actors=10)[-1] == (6, 4)
    [decisions] = decisions_over([[actor_snapshot(name, "prefill") for name in "abcd"]], **unequal)
    assert [d.action for d in decisions] == [StartActor("decode")] * 4


def test_without_rebalancing_actors_are_only_replaced():
    assert splits([(9, 0)] * 200, prefill=2, decode=2, max_actors=9, rebalance=False) == [(2, 2)]
    [[decision]] = decisions_over([[actor_snapshot("p", "prefill")]], rebalance=False)
    assert decision.action == StartActor("decode")


def test_a_new_controller_keeps_the_split_that_it_finds():
    actors = [
        actor_snapshot("p", "prefill"),
        actor_snapshot("a"),
        actor_snapshot("b"),
        actor_snapshot("c"),
    ]
    assert decisions_over([actors], prefill=2, decode=2) == [[]]
    [[decision]] = decisions_over([actors[1:]], max_actors=9)
    assert decision.action == StartActor("prefill")


def test_the_fullest_gives_to_the_emptiest_and_then_both_rest():
    actors = [
        actor_snapshot("middle", used=50),
        actor_snapshot("full", used=90),
        actor_snapshot("empty", used=10),
    ]
    by_tick = decisions_over([actors] * 5, prefill=0, decode=3)
    assert [(d.actor, d.action) for d in by_tick[0]] == [("full", MigrateRequests(40, "empty"))]
    assert by_tick[1:] == [[], [], [], by_tick[0]]


@pytest.mark.parametrize("used", [(60, 0), (90, 70)])
def test_nothing_moves_without_both_a_crowd_and_a_gap(used):
    assert decisions_over(
        [[actor_snapshot("a", used=used[0]), actor_snapshot("b", used=used[1])]],
        prefill=0,
        decode=2,
    ) == [[]]


def test_headroom_rises_with_preemptions_and_falls_only_after_calm_turnovers():
    def actor(**fields):
        return [actor_snapshot("d", **{"running": 8, "longest_output": 300, "used": 70} | fields)]

    by_tick = decisions_over(
        [
            actor(),
            actor(preemptions=2, longest_output=50),
            actor(preemptions=3, headroom=100),
            actor(preemptions=3, headroom=200, waiting=4, finished=24),
            actor(preemptions=3, headroom=200, waiting=4, finished=25),
            actor(preemptions=3, headroom=164, finished=90),
        ],
        prefill=0,
    )
    wanted = [[], [100], [200], [], [164], []]
    assert [[d.action for d in ds] for ds in by_tick] == [list(map(SetHeadroom, w)) for w in wanted]


def test_a_decision_changes_none_of_its_inputs():
    actors = [
        actor_snapshot("a", used=99, preemptions=1),
        actor_snapshot("b"),
        actor_snapshot("p", "prefill", busy=1),
    ]
    state, _ = tick_at(0, None, actors, decode=2)
    before = copy.deepcopy(state)
    assert tick_at(9, state, actors, decode=2) == tick_at(9, state, actors, decode=2)
    assert state == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"max_actors": 1},
            "--max-actors is invalid: it must allow the 2 of --prefill and --decode",
        ),
        ({"min_decode": 2}, "--min-decode is invalid: it must allow the 1 of --decode"),
        ({"prefill": 3, "max_prefill": 2}, "--max-prefill"),
    ],
)
def test_limits_must_allow_the_launch(flags, message):
    with pytest.raises(TandemError, match=message):
        ServeConfig.checked(model="-", **flags)


def test_a_role_keeps_an_actor_until_its_bursts_have_been_over_for_a_while():
    bursts = ([(2, 0.85)] * 10 + [(0.1, 0.85)] * 10) * 2
    assert splits(bursts, decode=2) == [(1, 2), (2, 1)]
    assert splits(bursts + [(0.1, 0.85)] * 240, decode=2) == [(1, 2), (2, 1), (1, 2)]


def test_bursts_switch_an_actor_once_and_a_real_shift_takes_it_back_within_seconds():
    bursts = ([(1.6, 1.75)] * 6 + [(0.4, 1.75)] * 34) * 90  # half an hour
    assert splits(bursts, decode=3) == [(1, 3), (2, 2)]
    assert splits(bursts + [(0.4, 2.8)] * 10, decode=3) == [(1, 3), (2, 2), (1, 3)]


@pytest.mark.parametrize(("waiting", "role"), [(0, "prefill"), (1, "decode")])
def test_what_an_ingress_holds_back_is_load_for_the_role_that_keeps_it(waiting, role):
    def started(queued):
        state, roles = None, set()
        for tick in range(20):
            prefill = actor_snapshot("p", "prefill", busy=0.3 * tick, prefill_tokens=3000 * tick)
            actors = [prefill, actor_snapshot("d", used=60, running=20, waiting=waiting)]
            state, decisions = tick_at(tick * TICK_SECONDS, state, actors, queued, max_actors=9)
            roles |= {d.action.role for d in decisions if d.kind == "start"}
        return roles

    assert (started(QueueStats()), started(QueueStats(30, 30_000))) == (set(), {role})


def test_bursts_that_overfill_each_role_in_turn_are_smoothed_away_and_a_real_shift_is_not():
    bursts = [(1.8, 1.6)] * 8 + [(0.4, 1.6)] * 32 + [(0.4, 2.9)] * 10 + [(0.4, 1.6)] * 30  # 40 s
    early = splits(bursts * 6, decode=3)
    assert len(early) > 2 and splits(bursts * 24, decode=3) == early
    # Each quarter of an hour it tries again, and finds the bursts still there.
    assert len(splits(bursts * 90, decode=3)) <= len(early) + 2 * 3
    assert splits(bursts * 15 + [(2.4, 0.3)] * 240, decode=3)[-1] == (3, 1)


def test_shifts_that_are_minutes_apart_are_followed_as_quickly_as_the_first():
    shifts = ([(1.6, 0.3)] * 600 + [(0.3, 1.6)] * 600) * 4
    assert splits(shifts + [(1.6, 0.3)] * 10, decode=2) == [(1, 2), (2, 1)] * 5
