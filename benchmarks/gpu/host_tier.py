"""The host tier on one GPU: how fast it copies, and what it costs when nothing is found in it.

python -m benchmarks.gpu.host_tier rates
python -m benchmarks.gpu.host_tier no-hits [--shapes qwen3-0.6b] [--runs 4]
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

from benchmarks.common.models import SHAPES, STANDARD_SHAPES, model_folder
from benchmarks.common.workloads import RUNS, time_workload, workloads
from tandem import LLM
from tandem.core.config import EngineConfig
from tandem.engine.kv_cache.block_pool import BlockPool
from tandem.engine.kv_cache.host_pool import HostPool
from tandem.engine.kv_cache.host_tier import Direction, HostTier
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.spec_resolution import prepare_spec
from tandem.ops.device import Device

COPIED_BYTES, COPIES = 4 << 30, 5
HOST_GIB = 32
DIRECTIONS: tuple[Direction, ...] = ("restore", "save")


def shape_config(shape: str) -> dict[str, int]:
    return json.loads((SHAPES / f"{shape}.json").read_text())


def link_seconds(device: Device, direction: Direction, pinned: int, on_device: int) -> float:
    """Of one contiguous copy between the two addresses."""
    target, source = (pinned, on_device) if direction == "save" else (on_device, pinned)
    return _seconds(partial(device.copy_now, target, source, COPIED_BYTES))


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
    ends = device.allocate_pinned(COPIED_BYTES), device.allocate(COPIED_BYTES)
    count, slots = COPIED_BYTES // layout.block_bytes, (HOST_GIB << 30) // layout.block_bytes

    def copy(host: HostPool, direction: Direction, num_blocks: int) -> Future[float]:
        blocks = rng.sample(range(num_blocks), count)
        return host.copy(direction, blocks, rng.sample(range(slots), count))

    for num_blocks in (16384, int(0.9 * device.memory()[0]) // layout.block_bytes):
        host = HostPool(KVPool(device, layout, num_blocks), slots)
        for direction in DIRECTIONS:
            rates, links = [], []
            for _ in range(COPIES):  # in turns, since a shared host's link varies
                seconds = copy(host, direction, num_blocks).result()
                rates.append(count * layout.block_bytes / seconds)
                seconds = link_seconds(device, direction, *(end.address for end in ends))
                links.append(COPIED_BYTES / seconds)
            rate, link = np.median(rates), np.median(links)
            delay = step_copy_seconds(device, copy(host, direction, num_blocks))
            figures = f"{rate / 1e9:.1f} | {link / 1e9:.1f} | {rate / link:.0%} | {1e3 * delay:.1f}"
            print(f"| {shape} | {num_blocks:,} | {direction} | {figures} |", flush=True)
        del host


def fill_cache(pool: BlockPool, rng: random.Random) -> None:
    """With blocks that no prompt will find, so that each new block evicts one."""
    blocks = pool.allocate(pool.counts().free)
    for block in blocks:
        pool.publish(block, rng.randbytes(32))
    pool.release(blocks)


def finish_saves(llm: LLM) -> None:
    while llm._local.role.step():
        pass


def print_costs(shape: str, runs: int) -> None:
    """One engine takes turns with its tier and without it. Its pool is full throughout."""
    config, rng = shape_config(shape), random.Random(0)
    with model_folder(config) as folder:
        llm = LLM(folder, load_format="dummy", device="cuda", kv_offloading_size=HOST_GIB)
    kv_cache = llm._engine.scheduler.kv_cache
    host = kv_cache.host
    assert host
    for name, workload in workloads().items():
        best: dict[HostTier | None, float] = {}
        saved = 0
        for tier in (None, host) * runs:
            finish_saves(llm)
            kv_cache.host = tier
            fill_cache(kv_cache.pool, rng)
            finish_saves(llm)  # as a server would while it waits
            saved -= host.stats().saved_bytes
            seconds = time_workload(llm, workload, config["vocab_size"], rng)
            saved += host.stats().saved_bytes
            best[tier] = min(seconds, best.get(tier, seconds))
        gib, loss = saved / runs / 2**30, best[host] / best[None] - 1
        figures = f"{best[None]:.3f} | {best[host]:.3f} | {loss:.1%} | {gib:.1f}"
        print(f"| {shape} | {name} | {figures} | {host.min_waiting_length:,} |", flush=True)


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    shapes = sorted(path.stem for path in SHAPES.glob("*.json"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["rates", "no-hits"])
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=STANDARD_SHAPES)
    parser.add_argument("--runs", type=int, default=RUNS, help="for no-hits; the fastest counts")
    options = parser.parse_args()
    if options.table == "rates":
        columns = ["pool's blocks", "copy", "GB/s", "the link's", "share", "a step's copies, ms"]
    else:
        columns = ["workload", "seconds without", "with", "loss", "GiB saved", "waits from, tokens"]
    print(f"| shape | {' | '.join(columns)} |\n" + "| --- " * (len(columns) + 1) + "|")
    for shape in options.shapes:
        if options.table == "rates":
            print_rates(shape)
        else:
            print_costs(shape, options.runs)
        gc.collect()  # the next one needs this one's memory


if __name__ == "__main__":
    main()
