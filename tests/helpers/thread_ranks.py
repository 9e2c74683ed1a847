"""Joins devices of one process as an actor's ranks, for threads that each run one."""

import ctypes
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p
from threading import Barrier

import numpy as np

from tandem.ops.collectives import ProcessGroup
from tests.ops.harness import bfloat16_bits, from_bits

GATHER = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p)
REDUCE = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)


def join_threads(devices, parallel):
    grid = np.array(devices).reshape(parallel.data, parallel.tensor)
    for name, communicators in (("group", grid), ("data_group", grid.T)):
        for members in communicators if communicators.shape[1] > 1 else ():
            join = _join_cpus if members[0].name == "cpu" else _join_on_one_gpu
            for device, group in zip(members, join(members), strict=True):
                setattr(device.kernels, name, group)


def _join_cpus(devices):
    token = devices[0].create_rendezvous(hosts := ["127.0.0.1"] * len(devices))
    return [device.join(token, rank, hosts)[0] for rank, device in enumerate(devices)]


def _join_on_one_gpu(devices):
    """In place of NCCL's functions, each thread copies through the host."""
    barrier, parts = Barrier(len(devices), timeout=60), [None] * len(devices)

    def join(rank, device):
        def run(source, size, target, combine):
            parts[rank] = device.fetch(device.kernels.view_bytes(source, [size]))
            barrier.wait()
            result = combine(np.stack(parts))
            barrier.wait()
            device.copy_now(target, result.ctypes.data, result.nbytes)
            return 0

        def add(everything):
            return bfloat16_bits(from_bits(everything.view(np.uint16)).sum(0))

        def own_share(everything):
            return add(everything).reshape(len(devices), -1)[rank]

        nothing = CFUNCTYPE(c_int)(lambda: 0)
        functions = [
            GATHER(lambda x, out, count, *_: run(x, count, out, np.ravel)),
            REDUCE(lambda x, out, count, *_: run(x, 2 * count, out, add)),
            nothing,
            REDUCE(lambda x, out, count, *_: run(x, 2 * count * len(devices), out, own_share)),
            nothing,
            nothing,
        ]
        addresses = tuple(ctypes.cast(function, c_void_p).value for function in functions)
        return ProcessGroup(rank, len(devices), 0, addresses, functions)

    return [join(rank, device) for rank, device in enumerate(devices)]
