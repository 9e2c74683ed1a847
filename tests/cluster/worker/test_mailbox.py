"""How the hashes of a prefix cache reach the routers."""

import asyncio
import pickle

from hypothesis import given
from hypothesis import strategies as st

from tandem.cluster.common.background_tasks import BackgroundTasks
from tandem.cluster.worker.mailbox import Mailbox
from tandem.core.messages import StepMessage
from tandem.core.prefix_hash_set import PrefixHashSet, apply_changes
from tests.cluster.snapshots import actor_snapshot

STATUS = actor_snapshot("d").status
HASHES, INGRESSES = st.integers(0, 5), st.sampled_from("ab")
ACTIONS = st.one_of(
    st.tuples(st.sampled_from(["add", "discard"]), HASHES),
    st.tuples(st.sampled_from(["clear", "flush"]), st.none()),
    st.tuples(st.sampled_from(["collect", "reconnect", "forget"]), INGRESSES),
)


async def collect(mailbox, cache, ingress, connection=0):
    mailbox.to_ingress(ingress, StepMessage(()))
    mailbox.flush(STATUS, changes=cache.take_changes())
    await asyncio.sleep(0)
    return await mailbox.collect(ingress, connection)


@given(st.lists(ACTIONS, max_size=40))
def test_each_ingress_knows_the_cache_as_of_its_latest_update(actions):
    async def run():
        mailbox, cache = Mailbox("d", BackgroundTasks()), PrefixHashSet()
        known, connections = {"a": set(), "b": set()}, {"a": 0, "b": 0}
        for action, value in [*actions, ("collect", "a"), ("collect", "b")]:
            match action:
                case "add" | "discard":
                    getattr(cache, action)(value)
                case "clear":
                    cache.clear()
                case "flush":
                    mailbox.flush(STATUS, changes=cache.take_changes())
                case "reconnect":
                    connections[value] += 1
                case "forget":  # as after ten minutes of silence
                    mailbox._queues.pop(value, None)
                case "collect":
                    update = await collect(mailbox, cache, value, connections[value])
                    if update.is_first:
                        known[value].clear()
                    apply_changes(known[value], update.prefix_changes)
                    assert known[value] == cache.hashes

    asyncio.run(run())


def test_an_update_grows_with_the_changes_and_not_with_the_cache():
    async def run():
        mailbox, cache = Mailbox("d", BackgroundTasks()), PrefixHashSet()
        for digest in range(20_000):
            cache.add(digest)
        assert len((await collect(mailbox, cache, "a")).prefix_changes) == 20_000
        for digest in range(20_000, 40_000):  # these come and go while the ingress is away
            cache.add(digest)
            mailbox.flush(STATUS, changes=cache.take_changes())
            cache.discard(digest)
        cache.add(-1)
        cache.discard(0)
        update = await collect(mailbox, cache, "a")
        assert update.prefix_changes == {-1: True, 0: False}
        assert len(pickle.dumps(update)) < len(pickle.dumps(STATUS)) + 225

    asyncio.run(run())
