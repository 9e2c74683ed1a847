"""Times new weights and a sleep in `tandem.LLM` on a GPU, at the llama-8b shape.

    python -m benchmarks.loading.update_time [--folder DIR]

It writes 16 GB of safetensors into the folder, unless they are there. PyTorch holds the tensors.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.common.models import LLAMA_8B
from benchmarks.loading.random_checkpoint import write_checkpoint
from tandem import LLM, SamplingParams
from tandem.core.weight_files import weight_files

SHARDS, RUNS = 4, 3
PROMPT, GREEDY = [*range(100)], SamplingParams(temperature=0, max_tokens=8)


def measure(folder: Path) -> None:
    import torch
    from safetensors.torch import load_file

    def show(name: str, call: Callable[[], object]) -> None:
        began = time.perf_counter()
        call()
        seconds, (free, total) = time.perf_counter() - began, torch.cuda.mem_get_info()
        print(f"| {name} | {seconds:.2f} | {(total - free) / 2**30:.1f} |", flush=True)

    def require_same_answer() -> None:
        if llm.generate(PROMPT, GREEDY) != expected:
            raise RuntimeError("the same weights gave another answer")

    llm = LLM(folder, device="cuda", gpu_memory_utilization=0.7)
    expected = llm.generate(PROMPT, GREEDY)
    print("| call | seconds | GiB in use on the card afterwards |\n" + "| --- " * 3 + "|")
    for _ in range(RUNS):
        show("update from the page cache", partial(llm.update_weights, folder))
        require_same_answer()
    for _ in range(RUNS):
        show("sleep", llm.sleep)
        show("wake-up", llm.wake_up)
        require_same_answer()
    tensors = {n: x for path in weight_files(folder) for n, x in load_file(path, "cuda").items()}
    for _ in range(RUNS):
        show("update from device tensors", partial(llm.update_weights, tensors))
        require_same_answer()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if not (folder / "config.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(LLAMA_8B, folder / "config.json")
            write_checkpoint(folder, SHARDS)
        measure(folder)


if __name__ == "__main__":
    main()
