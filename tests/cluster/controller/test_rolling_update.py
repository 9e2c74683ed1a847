"""The policy of updates, on a made-up cluster with room for so many actors."""

import random
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

from tandem.cluster.common.messages import IngressStatus
from tandem.cluster.controller import ingress_tracker
from tandem.cluster.controller.policy.rolling_update import (
    LaunchRecord,
    LaunchStatus,
    actor_limit,
    advance,
    shut_down,
    split_roles,
)

ROOM_WAIT_TICKS = 3


@dataclass
class Actor:
    waited: int = 0  # ticks with no room
    loaded: int | None = None  # ticks since it got room

    @property
    def is_ready(self):
        return (self.loaded or 0) >= 4


class Launch:
    def __init__(self, cluster, wanted, is_broken=False):
        number = len(cluster.launches)
        self.cluster, self.wanted, self.is_broken = cluster, wanted, is_broken
        self.record = LaunchRecord(str(number), number, "starting")
        self.actors, self.streams, self.phases = [], [], []
        self.others = [other.record for other in cluster.launches]
        cluster.launches.append(self)

    @property
    def ready(self):
        return 0 if self.is_broken else sum(actor.is_ready for actor in self.actors)

    def tick(self):
        cluster = self.cluster
        for actor in self.actors:
            if actor.loaded is not None or cluster.used < cluster.room:
                actor.loaded = (actor.loaded or 0) + 1
            else:
                actor.waited += 1
        if cluster.rng.random() < 0.5:  # what it knows of the others is often out of date
            self.others = [other.record for other in cluster.launches if other is not self]
        self.streams = [left - 1 for left in self.streams if left]
        stuck = [a for a in self.actors if a.loaded is None and a.waited > ROOM_WAIT_TICKS]
        has_failed = self.is_broken and any(actor.is_ready for actor in self.actors)
        status = LaunchStatus(
            self.wanted,
            self.ready,
            len(self.actors) - self.ready,
            len(stuck),
            has_decode=self.ready > 0,
            start_error="broken" if has_failed else None,
            is_prepared=True,
            has_ingress=True,
            is_routed=self.record.phase != "starting",
            has_requests=bool(self.streams),
        )
        before = replace(self.record, actors=len(self.actors))
        self.record = advance(before, status, self.others, cluster.now)
        limit = actor_limit(self.record, status, self.others)
        if self.record.earlier_limit != before.earlier_limit:
            self.actors = [actor for actor in self.actors if not any(actor is s for s in stuck)]
        count = self.wanted if limit is None else min(limit, self.wanted)
        self.actors = [*self.actors, *(Actor() for _ in range(count))][:count]
        if self.record.phase not in self.phases[-1:]:
            self.phases.append(self.record.phase)
        assert self.ready or not self.streams, "a stream has lost its last actor"
        if self.record.phase == "serving" and self.ready:
            self.streams.append(cluster.rng.choice([1, 5, 20]))


class Cluster:
    def __init__(self, room, wanted, seed):
        self.room, self.rng, self.now, self.launches = room, random.Random(seed), 1, []
        self.most_loading = 0
        self.first = Launch(self, wanted)
        self.run(10)

    @property
    def used(self):
        return sum(a.loaded is not None for launch in self.launches for a in launch.actors)

    def run(self, ticks=600):
        for _ in range(ticks):
            self.now += 1
            for launch in self.launches:
                launch.tick()
            if len(self.launches) > 1 and self.first.actors:
                last = self.launches[-1]
                self.most_loading = max(self.most_loading, len(last.actors) - last.ready)


SEEDS = pytest.mark.parametrize("seed", range(10))


@SEEDS
def test_with_room_the_old_version_keeps_every_actor_until_the_new_one_has_all(seed):
    cluster = Cluster(room=16, wanted=8, seed=seed)
    new = Launch(cluster, 8)
    while new.record.phase == "starting":
        assert cluster.first.ready == 8
        cluster.run(1)
    assert new.ready == 8
    cluster.run()
    assert (cluster.first.phases, cluster.used) == (["starting", "serving", "replaced"], 8)
    assert cluster.most_loading == 2


@SEEDS
@pytest.mark.parametrize(("room", "before", "after"), [(8, 8, 8), (9, 8, 8), (2, 2, 2), (8, 8, 3)])
def test_without_room_actors_are_traded_and_no_request_waits(seed, room, before, after):
    cluster = Cluster(room, before, seed)
    new = Launch(cluster, after)
    while new.ready < after or cluster.first.actors:
        cluster.run(1)
        assert cluster.now < 600
        assert max(cluster.first.ready, new.ready) >= min(before, after) // 4
    assert "paused" not in cluster.first.phases


@SEEDS
def test_with_room_for_one_actor_requests_wait_and_the_new_version_follows(seed):
    cluster = Cluster(room=1, wanted=1, seed=seed)
    new = Launch(cluster, 1)
    cluster.run()
    assert cluster.first.phases == ["starting", "serving", "paused", "replaced"]
    assert (new.record.phase, new.ready, cluster.used) == ("serving", 1, 1)


@SEEDS
@pytest.mark.parametrize(("room", "wanted"), [(1, 1), (2, 2), (8, 8), (16, 8)])
def test_a_version_that_fails_leaves_the_old_one_whole(seed, room, wanted):
    cluster = Cluster(room, wanted, seed)
    new = Launch(cluster, wanted, is_broken=True)
    cluster.run()
    assert (new.phases, new.record.error, new.actors) == (["starting", "stopped"], "broken", [])
    assert (cluster.first.record.phase, cluster.first.ready) == ("serving", wanted)


@pytest.mark.parametrize("seed", range(200))
def test_updates_that_overlap_end_with_one_working_version(seed):
    rng = random.Random(seed)
    room = rng.randint(1, 8)
    cluster = Cluster(room, rng.randint(1, room), seed)
    for _ in range(3):
        last = Launch(cluster, rng.randint(1, room), is_broken=rng.random() < 0.3)
        cluster.run(rng.choice([1, 5, 15, 40]))
    cluster.run()
    [serving] = [launch for launch in cluster.launches if launch.actors]
    assert (serving.record.phase, serving.ready) == ("serving", serving.wanted)
    assert serving is last or last.is_broken


OLD = LaunchRecord("old", 1, "serving", actors=1, has_traffic=True)
READY = LaunchStatus(2, ready=2, has_decode=True, has_ingress=True)


def test_a_new_version_replaces_its_dead_actors_while_it_waits_for_the_old_ones_last():
    new = LaunchRecord("new", 2, "serving", has_traffic=True)
    waiting = replace(READY, ready=1, loading=1, without_room=1, is_prepared=True)
    new = advance(new, waiting, [OLD], 0)
    assert new.earlier_limit == 0 and actor_limit(new, LaunchStatus(2), [OLD]) == 1


def test_a_new_version_with_all_its_actors_may_scale_while_the_old_one_finishes():
    assert actor_limit(LaunchRecord("new", 2, "serving"), READY, [OLD]) is None


def test_the_old_version_serves_until_requests_reach_the_new_one():
    new = advance(LaunchRecord("new", 2, "starting"), READY, [OLD], 0)
    new = advance(new, READY, [OLD], 99)
    assert (new.phase, advance(OLD, READY, [new], 99).phase) == ("serving", "serving")
    new = advance(new, replace(READY, is_routed=True), [OLD], 99)
    assert advance(OLD, READY, [new], 99).phase == "replaced"


def test_a_first_launch_that_fails_keeps_trying():
    own, failing = LaunchRecord("new", 2, "starting"), LaunchStatus(2, start_error="no hub")
    assert advance(own, failing, [], 0).phase == "starting"
    assert advance(own, failing, [replace(OLD, actors=0)], 0).phase == "stopped"  # it sleeps


def test_a_controller_that_stood_still_does_not_take_its_replicas_for_gone(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(ingress_tracker, "time", clock)
    now = 0
    tracker = ingress_tracker.IngressTracker(expected=1)
    tracker.update(IngressStatus("i", None, requests=3, is_connected=True))
    verdicts = []
    for now in range(15, 30):  # noqa: B007
        verdicts.append(tracker.all_satisfy(lambda status: not status.requests))
    assert not any(verdicts[:8]) and verdicts[-1]


def test_a_shutdown_ends_with_the_last_response_or_at_its_earliest_deadline():
    record = shut_down(shut_down(LaunchRecord("a", 1, "serving"), 10), 99)
    busy = LaunchStatus(2, ready=2, has_decode=True)
    assert advance(record, busy, [], 9).phase == "shutting_down"
    assert advance(record, busy, [], 10).phase == "stopped"
    assert advance(record, replace(busy, has_responses=False), [], 0).phase == "stopped"
    assert actor_limit(record, replace(busy, ready=0), []) == 1  # for the streams of a dead one
    assert actor_limit(record, replace(busy, has_requests=False), []) == 0


def test_roles_grow_in_proportion_and_a_decode_actor_comes_first():
    splits = [split_roles(count, {"prefill": 4, "decode": 2}) for count in range(1, 8)]
    assert [(s["prefill"], s["decode"]) for s in splits] == [
        *[(0, 1), (1, 1), (2, 1)],
        *[(2, 2), (3, 2), (4, 2), (4, 2)],
    ]
