"""What one rank reads of a checkpoint as it loads, by the kernel's counters.

    python -m benchmarks.loading.rank_share [--full-size]

The models have their real widths, but few layers, experts and tokens. The actor's last rank loads
alone on the CPU, from files that are not in the page cache, so TMPDIR must be on a disk. With
--full-size it times all but the reading instead, for whole models in 160 sparse files.
"""

import argparse
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from benchmarks.common.models import model_folder, shape_file
from benchmarks.loading.random_checkpoint import write_checkpoint
from tandem.commands.plan.counting_device import CountingDevice
from tandem.commands.plan.gpus import find_gpu
from tandem.core.config import EngineConfig
from tandem.core.parallel import ParallelConfig
from tandem.engine.distributed.rank_group import RankGroup, Value
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.model_setup import load_runner
from tandem.engine.spec_resolution import resolve_spec
from tandem.models.loader.load_queue import LoadQueue
from tandem.ops.collectives import ProcessGroup
from tandem.ops.device import Device

SMALLER = {
    "llama-8b": {"num_hidden_layers": 4, "vocab_size": 4096},
    "deepseek-v3": {
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "n_routed_experts": 32,
        "vocab_size": 4096,
    },
}
TENSOR_8, EXPERTS_8 = ParallelConfig(8), ParallelConfig.of(1, 8, True, 0)
LAYOUTS = {
    "llama-8b": [ParallelConfig(), ParallelConfig(2), TENSOR_8],
    "deepseek-v3": [ParallelConfig(), TENSOR_8, ParallelConfig.of(8, 1, True, 0), EXPERTS_8],
}
FULL_SIZE = [ParallelConfig(16), ParallelConfig.of(1, 32, True, 0)]
_BATCH = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 16}


class LastRank(RankGroup):
    """It loads without the others, since loading makes no collective."""

    def __init__(self, parallel: ParallelConfig) -> None:
        super().__init__(parallel, parallel.ranks - 1)

    def all_gather(self, value: Value) -> list[Value]:
        return [value] * self.parallel.ranks

    def join(self, device: Device) -> None:
        sizes = (self.parallel.tensor, self.parallel.data)
        groups = [ProcessGroup(size - 1, size, comm=0) if size > 1 else None for size in sizes]
        device.kernels.group, device.kernels.data_group = groups


@contextmanager
def checkpoint(shape: str, changes: dict[str, int], is_full_size: bool) -> Iterator[Path]:
    with model_folder(json.loads(shape_file(shape).read_text()) | changes) as name:
        write_checkpoint(Path(name), 160 if is_full_size else 4, is_sparse=is_full_size)
        yield Path(name)


def spec_for(folder: Path, parallel: ParallelConfig) -> EngineSpec:
    settings = {"model": str(folder)} | _BATCH | parallel.settings
    return resolve_spec(EngineConfig.model_validate(settings), "cpu")


def describe(parallel: ParallelConfig) -> str:
    return f"TP {parallel.tensor}, DP {parallel.data}" + ", EP" * parallel.expert


def measure_reads(folder: Path, parallel: ParallelConfig) -> str:
    spec, rank = spec_for(folder, parallel), LastRank(parallel)
    spec.fetch_and_build()
    rank.join(device := spec.backend.open(1))
    total = 0
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        total += path.stat().st_size
    before, start = psutil.Process().io_counters(), time.process_time()
    load_runner(spec, device, rank, id)
    after, seconds = psutil.Process().io_counters(), time.process_time() - start
    asked, fetched = after.read_chars - before.read_chars, after.read_bytes - before.read_bytes
    return f"{total / 1e6:,.0f} | {asked / 1e6:,.0f} | {fetched / 1e6:,.0f} | {seconds:.1f}"


def measure_bookkeeping(folder: Path, parallel: ParallelConfig) -> str:
    """On a device that only counts, and with the jobs that read the matrices left out."""
    start, rank = time.process_time(), LastRank(parallel)
    _ = (spec := spec_for(folder, parallel)).weights
    opened = time.process_time()
    device: Any = CountingDevice(find_gpu("h200"), 1, deterministic=False)
    rank.join(device)
    with patch.object(LoadQueue, "submit", lambda *_: None):
        load_runner(spec, device, rank, id)
    return f"{opened - start:.1f} | {time.process_time() - opened:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full-size", action="store_true", help="Time whole models' bookkeeping.")
    if parser.parse_args().full_size:
        print("| model | layout | CPU s to open | CPU s to build |\n" + "| --- " * 4 + "|")
        for shape in ("deepseek-v3", "pangu-718b"):
            with checkpoint(shape, {}, is_full_size=True) as folder:
                for each in FULL_SIZE:
                    print(f"| {shape} | {describe(each)} | {measure_bookkeeping(folder, each)} |")
        return
    print("| model | layout | files, MB | read, MB | from the disk, MB | CPU s |")
    print("| --- " * 6 + "|")
    for shape, changes in SMALLER.items():
        with checkpoint(shape, changes, is_full_size=False) as folder:
            for each in LAYOUTS[shape]:
                print(f"| {shape} | {describe(each)} | {measure_reads(folder, each)} |", flush=True)


if __name__ == "__main__":
    main()
