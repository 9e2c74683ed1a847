"""Actors that pause for new weights, whatever they were doing."""

import pytest

from tandem.cluster.ingress.dispatcher import OUTDATED
from tandem.core.messages import Drain
from tests.cluster.simulation.fake_engine import expected_answer
from tests.cluster.simulation.simulated_cluster import answer
from tests.cluster.simulation.test_scenarios import finishes_correctly, make_cluster, make_request
from tests.engine.block_ownership import check_idle


@pytest.mark.parametrize("seed", range(40))
def test_they_go_idle_with_no_lease_to_expire_and_serve_only_the_new_version(seed):
    """As under an ingress that has not heard of the pause, and so has ended no request."""
    cluster, *actors = make_cluster(seed, host_slots=50 * (seed % 2), prefill=1, decode=2)
    rng, cluster.control = cluster.rng, lambda: None
    generations = []
    for _ in range(6):
        generations.append(cluster.submit(make_request(rng.randint(20, 200), 30, rng.randrange(3))))
        cluster.run_events(rng.randrange(80))
    if seed % 4 == 0:
        cluster.send("controller", actors[-1].name, Drain())
    for actor in rng.sample(actors, 3):
        cluster.run_events(rng.randrange(10))
        actor.core.pause()
        actor.awake = True
    while events := cluster.events():  # the clock stands still
        rng.choice(events)()
    for actor in actors:
        assert actor.core.is_idle and not actor.scheduler.pool.prefix_hashes.hashes
        check_idle(actor.scheduler)
        actor.core.is_paused, actor.core.weight_version = False, 1

    generations.append(stale := cluster.submit(make_request()))
    cluster.settle()
    assert stale.error
    for each in generations:
        assert str(each.error) == OUTDATED or answer(each) == expected_answer(each.request)
    cluster.dispatcher.reopen(1)
    assert finishes_correctly(cluster, cluster.submit(make_request()))
