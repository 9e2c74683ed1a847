"""Pools of random bytes behind Mooncake, in this process and in others."""

import multiprocessing
import os
import signal
from types import SimpleNamespace

import numpy as np

from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.kvtransfer.transports.mooncake import Mooncake
from tandem.ops.device import CpuDevice, host_bytes

# All that a pool needs of a tensor library. The real ones take seconds to import.
NUMPY = SimpleNamespace(zeros=np.zeros, settle=lambda: None)


def noise(layout, num_blocks, seed):
    return np.frombuffer(np.random.default_rng(seed).bytes(num_blocks * layout.block_bytes), "u1")


def by_block(data, layout):
    """A copy of a float32 pool's bytes as [blocks, bytes], made without the pool's own code."""
    num_blocks = len(data) // layout.block_bytes
    cache, states = np.split(data, [len(data) - num_blocks * layout.state_size * 4])
    layers = cache.reshape(layout.layers, num_blocks, -1)
    return np.hstack([*layers, states.reshape(num_blocks, layout.state_size * 4)])


class Node:
    def __init__(self, layout, num_blocks, seed=0, protocol="tcp", timeout=10.0):
        assert not _has_routes(), "Mooncake listens everywhere; start it only in a namespace"
        self.pool = KVPool(CpuDevice(NUMPY, threads=1), layout, num_blocks)
        self._data = host_bytes(self.pool.memory.address, num_blocks * layout.block_bytes)
        self._data[:] = noise(layout, num_blocks, seed)
        self.transport = Mooncake(self.pool, "127.0.0.1", protocol, timeout)

    def blocks(self):
        return by_block(self._data, self.pool.layout)

    def pull(self, peer, theirs, ours):
        self.transport.connect(peer)
        self.transport.pull(peer.id, peer.ticket._replace(blocks=tuple(theirs)), ours)

    def endpoint(self):
        return SimpleNamespace(id=str(id(self)), addresses={Mooncake.name: self.transport.address})


class Peer:
    """A node in another process, its endpoint, and a ticket for all its blocks in order."""

    def __init__(self, layout, num_blocks, seed):
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(far_end, layout, num_blocks, seed), daemon=True
        )
        self._process.start()
        far_end.close()
        self.id = f"peer-{seed}"
        self.blocks = by_block(noise(layout, num_blocks, seed), layout)
        address, self.ticket = self._pipe.recv()
        self.addresses = {Mooncake.name: address}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def freeze(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        os.kill(self._process.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()


def _serve(pipe, layout, num_blocks, seed):
    node = Node(layout, num_blocks, seed)
    pipe.send((node.transport.address, node.transport.export(range(num_blocks))))
    pipe.recv()


def _has_routes():
    with open("/proc/net/route") as table:
        return len(table.readlines()) > 1
