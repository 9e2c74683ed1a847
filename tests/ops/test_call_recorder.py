"""Recording and replaying a step's calls, and the lifetime of the memory that they use."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.engine.kv_cache.kv_pool import KVPool


def test_blocks_that_another_thread_copies_during_a_recording_are_copied(harness, rng):
    layout = KVLayout(
        layers=2, heads=1, head_dim=64, block_size=16, dtype=harness.device.activations
    )
    pool, size = KVPool(harness.device, layout, 2), layout.block_bytes
    x, out = harness.put(np.ones((1, 16))), harness.poisoned(1, 8)
    pool.write([0], rng.integers(0, 256, size, np.uint8))
    copies = []

    def work():
        harness.kernels.swiglu(x, out, 1)
        copies.append(data := rng.integers(0, 256, size, np.uint8))
        with ThreadPoolExecutor(1) as other:
            other.submit(pool.write, [1], data).result()

    replay = harness.device.record(work)
    assert (pool.read([1]) == copies[-1]).all()
    pool.write([0], copies[-1][::-1].copy())  # so that a recorded copy would bring other bytes
    harness.set(out, np.zeros((1, 8)))
    replay()
    assert (pool.read([1]) == copies[-1]).all() and harness.get(out).all()


def test_a_tensor_keeps_its_memory_for_just_as_long_as_it_lives(device):
    memory = device.allocate(64)
    tensor, alive = (
        device.kernels.tensor_at(memory.address, [16], "int32", memory),
        weakref.ref(memory),
    )
    del memory
    gc.collect()
    assert alive()
    del tensor
    assert not alive()
