"""Shows that a request's KV in windowed layers stops growing, by counting the pool's blocks in use.

python -m benchmarks.gpu.window_cache gemma-3-12b gpt-oss-20b [--device cpu]

Each request runs alone. The exit status is 1 if one holds more than its window needs.
"""

import argparse
import gc
import json
import sys
from pathlib import Path
from unittest.mock import patch

from benchmarks.common.models import model_folder, shape_file
from benchmarks.common.workloads import random_prompt
from tandem import LLM, SamplingParams

OUTPUT = 136  # tokens; a request then ends in the middle of a block
_LAST_STEPS = 4
_SPARE_BLOCKS = 3  # of a table: a window's two ends, and one that is kept for a chat's next turn


def blocks_in_use(llm: LLM, prompt: list[int]) -> list[int]:
    """After each step of one request."""
    step, counts = llm._local.role.step, []

    def counting_step() -> bool:
        has_stepped = step()
        counts.append(llm._engine.scheduler.kv_cache.block_counts().used)
        return has_stepped

    with patch.object(llm._local.role, "step", counting_step):
        llm.generate([prompt], SamplingParams(max_tokens=OUTPUT, ignore_eos=True))
    return [count for count in counts if count]


def measure(shape: Path, device: str, longest: int) -> bool:
    config = json.loads(shape.read_text())
    with model_folder(config) as folder:
        llm = LLM(folder, load_format="dummy", device=device)
    limits, mib = llm._engine.scheduler.limits, llm._engine.pool.layout.block_bytes / 2**20
    windowed = [group for group in limits.groups if group.window]
    if not windowed or limits.state_blocks:
        sys.exit(f"{shape} must have windowed layers, and no recurrent ones")
    columns = sum(group.tables * group.parts for group in windowed)
    window = max(group.window for group in windowed)
    bound, is_bounded = columns * (limits.blocks_for(window) + _SPARE_BLOCKS), True
    prompt = limits.block_size
    while prompt + OUTPUT <= min(longest, limits.max_length):
        counts = blocks_in_use(llm, random_prompt(prompt, config["vocab_size"]))
        used, depth = max(counts[-_LAST_STEPS:]), limits.blocks_for(prompt + OUTPUT)
        in_windows = used - depth * (sum(limits.table_parts) - columns)
        is_bounded &= in_windows <= bound
        sizes = (f"{mib * n:,.1f}" for n in (used, in_windows, depth * columns, max(counts)))
        print(
            f"| {shape.stem} | {window:,} | {prompt + OUTPUT:,} | {' | '.join(sizes)} |", flush=True
        )
        prompt = 2 * prompt if prompt >= window else limits.blocks_for(window) * limits.block_size
    return is_bounded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", type=shape_file)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--longest", type=int, default=32768, help="tokens of a request")
    options = parser.parse_args()
    print(
        "| shape | window | tokens | in use at the end, MiB | of that, in windowed layers "
        "| those without windows | most in use, with the prompt |\n" + "| --- " * 7 + "|"
    )
    results = []
    for shape in options.shapes:
        results.append(measure(shape, options.device, options.longest))
        gc.collect()  # the next model needs this one's memory
    sys.exit(0 if all(results) else "the windowed layers grew past their window")


if __name__ == "__main__":
    main()
