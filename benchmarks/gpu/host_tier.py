"""The host tier on one GPU: how fast it copies, and what it costs when nothing is found in it.

python -m benchmarks.gpu.host_tier rates
python -m benchmarks.gpu.host_tier no-hits [--shapes qwen3-0.6b]
"""

import argparse
import gc
import json
import random
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import numpy as np

from benchmarks.common.models import SHAPES, model_folder
from benchmarks.common.workloads import RUNS, time_workload, workloads
from tandem import LLM
from tandem.core.config import EngineConfig
from tandem.engine.engine_spec import prepare_spec
from tandem.engine.kv_cache.block_pool import BlockPool
from tandem.engine.kv_cache.host_pool import HostPool
from tandem.engine.kv_cache.host_tier import Direction, HostTier
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.ops.device import Device

COPIED_BYTES = 4 << 30
HOST_GIB = 32
DIRECTIONS: tuple[Direction, ...] = ("restore", "save")


def shape_config(shape: str) -> dict[str, int]:
    return json.loads((SHAPES / f"{shape}.json").read_text())


def link_rate(device: Device, direction: Direction) -> float:
    """Bytes a second, in one copy between pinned memory and the device."""
    ends = [device.allocate_pinned(COPIED_BYTES), device.allocate(COPIED_BYTES)]
    target, source = ends if direction == "save" else ends[::-1]
    copy = partial(device._copy_now, target.address, source.address, COPIED_BYTES)
    return COPIED_BYTES / min(_seconds(copy) for _ in range(3))


def step_copy_seconds(device: Device, copy: Future[float]) -> float:
    """The p99 of an upload and a download, such as a step makes, for as long as `copy` runs."""
    tensor, values = device.zeros([1 << 16], "int32"), np.ones(1 << 16, np.int32)
    seconds: list[float] = []

    def round_trip() -> None:
        device.write(tensor, values)
        device.download([tensor])()

    while not copy.done() or not seconds:
        seconds.append(_seconds(round_trip))
        time.sleep(0.002)
    return float(np.quantile(seconds, 0.99))


def print_rates(shape: str) -> None:
    """Blocks and slots are drawn at random, as in pools that have long been in use."""
    with model_folder(shape_config(shape)) as folder:
        spec = prepare_spec(EngineConfig(model=folder, load_format="dummy", device="cuda"))
    device = spec.backend.open(1)
    layout, rng = spec.kv_layout(device.activations), random.Random(0)
    links = {direction: link_rate(device, direction) for direction in DIRECTIONS}
    count = COPIED_BYTES // layout.block_bytes
    for num_blocks in (16384, int(0.9 * device.memory()[0]) // layout.block_bytes):
        host = HostPool(KVPool(device, layout, num_blocks), 2 * count)
        for direction, link in links.items():
            ids = rng.sample(range(num_blocks), count), rng.sample(range(2 * count), count)
            seconds = min(host.copy(direction, *ids).result() for _ in range(3))
            rate = count * layout.block_bytes / seconds
            delay = step_copy_seconds(device, host.copy(direction, *ids))
            figures = f"{rate / 1e9:.1f} | {link / 1e9:.1f} | {rate / link:.0%} | {1e3 * delay:.1f}"
            print(f"| {shape} | {num_blocks:,} | {direction} | {figures} |", flush=True)
        del host


def fill_cache(pool: BlockPool, rng: random.Random) -> None:
    """With blocks that no prompt will find, so that each new block evicts one."""
    blocks = pool.allocate(pool.counts().free)
    for block in blocks:
        pool.publish(block, rng.randbytes(32))
    pool.release(blocks)


def print_costs(shape: str) -> None:
    """One engine takes turns with its tier and without it. Its pool is full throughout."""
    config, rng = shape_config(shape), random.Random(0)
    with model_folder(config) as folder:
        llm = LLM(folder, load_format="dummy", device="cuda", kv_offloading_size=HOST_GIB)
    kv_cache = llm._scheduler.kv_cache
    host = kv_cache.host
    assert host
    for name, workload in workloads().items():
        best: dict[HostTier | None, float] = {}
        saved = host.stats().saved_bytes
        for tier in (None, host) * RUNS:
            kv_cache.host = tier
            fill_cache(kv_cache.pool, rng)
            llm.generate([1])  # after which the tier has saved ahead, as in a server that waits
            seconds = time_workload(llm, workload, config["vocab_size"], rng)
            best[tier] = min(seconds, best.get(tier, seconds))
        gib, loss = (host.stats().saved_bytes - saved) / RUNS / 2**30, best[host] / best[None] - 1
        figures = f"{best[None]:.3f} | {best[host]:.3f} | {loss:.1%} | {gib:.1f}"
        print(f"| {shape} | {name} | {figures} |", flush=True)


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    shapes = sorted(path.stem for path in SHAPES.glob("*.json"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["rates", "no-hits"])
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    options = parser.parse_args()
    if options.table == "rates":
        columns = ["pool's blocks", "copy", "GB/s", "the link's", "share", "a step's copies, ms"]
    else:
        columns = ["workload", "seconds without", "with", "loss", "GiB saved a run"]
    print(f"| shape | {' | '.join(columns)} |\n" + "| --- " * (len(columns) + 1) + "|")
    for shape in options.shapes:
        (print_rates if options.table == "rates" else print_costs)(shape)
        gc.collect()  # the next one needs this one's memory


if __name__ == "__main__":
    main()
