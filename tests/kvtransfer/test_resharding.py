"""Blocks between groups of ranks, held against slices of one whole pool."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from threading import Event

import numpy as np
import pytest

from tandem.core.messages import Endpoint
from tandem.engine.kv_cache import kv_pool
from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.kvtransfer.resharding import ActorTransport, RankTransport
from tandem.kvtransfer.tickets import ObjectTicket, RankTickets
from tandem.kvtransfer.transports.object_store import ObjectStore
from tandem.models.loader.sharding import Shard
from tandem.ops.device import CpuDevice
from tests.kvtransfer.transports.peers import NUMPY

LAYOUT = KVLayout(layers=3, heads=6, block_size=4, head_dim=16, dtype="float32", state_size=24)
THEIRS, OURS = [8, 3, 4, 5, 0], [2, 6, 1, 0, 4]


def in_memory(pool):
    return ObjectStore(pool, put=lambda data: data, get=lambda data: data)


class Actor:
    """Its ranks' pools, with their parts of one pool of random bytes."""

    def __init__(self, device, layout, ranks, blocks, transport=in_memory):
        rng, self.layout = np.random.default_rng(blocks), layout
        shape = (layout.layers, blocks, layout.planes, layout.heads, layout.slab_bytes)
        self.cache = rng.integers(0, 127, shape, np.uint8)
        self.states = rng.integers(0, 127, (blocks, layout.state_size * layout.value_bytes), "u1")
        own = replace(layout, heads=max(layout.heads // ranks, 1))
        self.pools = [KVPool(device, own, blocks) for _ in range(ranks)]
        for rank, pool in enumerate(self.pools):
            for block in range(blocks):
                pool.write([block], self.expected(rank, block))
        self.parts = [
            RankTransport(transport(pool), Shard(rank, ranks), layout.heads)
            for rank, pool in enumerate(self.pools)
        ]
        self.transport = ActorTransport(self.parts[0], list(map(on_a_thread, self.parts[1:])))
        first, *others = ({part.name: part.address} for part in self.parts)
        self.endpoint = Endpoint(f"actor-{id(self)}", None, blocks, first, tuple(others))

    def expected(self, rank, block):
        first, count = rank * self.layout.heads // len(self.pools), self.pools[0].layout.heads
        cache = self.cache[:, block, :, first : first + count]
        return np.concatenate([cache.ravel(), self.states[block]])

    def check_pull(self, sender):
        assert self.transport.connect(sender.endpoint)
        ticket = sender.transport.export(THEIRS)
        self.transport.pull(sender.endpoint.id, ticket, OURS)
        sender.transport.release(ticket)
        self.cache[:, OURS], self.states[OURS] = sender.cache[:, THEIRS], sender.states[THEIRS]
        for (rank, pool), block in product(enumerate(self.pools), range(len(self.states))):
            assert np.array_equal(pool.read([block]), self.expected(rank, block))


def on_a_thread(part):
    thread = ThreadPoolExecutor(1)
    return lambda call: thread.submit(part.handle, call)


@pytest.fixture(scope="module")
def device():
    return CpuDevice(NUMPY, threads=1)


@pytest.mark.parametrize("layout", [LAYOUT, replace(LAYOUT, heads=1, planes=1, state_size=0)])
def test_every_rank_gets_its_heads_from_any_number_of_ranks(device, layout, monkeypatch):
    monkeypatch.setattr(kv_pool, "_STAGING_BYTES", 5000)  # from several blocks to less than one
    for senders, receivers in product([1, 2, 3, 6, 12], repeat=2):
        Actor(device, layout, receivers, 7).check_pull(Actor(device, layout, senders, 9))


def test_a_transport_declines_if_any_rank_cannot_reach_the_peer(device):
    receiver, sender = Actor(device, LAYOUT, 3, 7), Actor(device, LAYOUT, 2, 9)
    receiver.parts[2]._transport.connect = lambda peer: False
    assert not receiver.transport.connect(sender.endpoint)


def test_a_failed_pull_ends_only_when_no_rank_writes_any_more(device):
    receiver, sender, may_end = Actor(device, LAYOUT, 2, 7), Actor(device, LAYOUT, 2, 9), Event()
    receiver.transport.connect(sender.endpoint)
    receiver.parts[1].pull = lambda *_: may_end.wait()
    tickets = RankTickets((ObjectTicket(np.zeros(1)), None))  # rank 0 fails at once
    pull = ThreadPoolExecutor(1).submit(receiver.transport.pull, sender.endpoint.id, tickets, OURS)
    with pytest.raises(TimeoutError):
        pull.result(0.1)
    may_end.set()
    with pytest.raises(ValueError, match="are not 5 blocks"):
        pull.result()
