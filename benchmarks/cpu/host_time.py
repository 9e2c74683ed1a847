"""The host's time for a decode step, without its kernels, by batch size and queue length.

python -m benchmarks.cpu.host_time
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tandem import LLM, SamplingParams
from tandem.engine.runner.model_runner import ModelRunner

STEPS = 64
TINY_CONFIG = {  # its kernels take little time, and leave the CPU's caches much as they were
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


def step_seconds(folder: str, rows: int, waiting: int) -> float:
    """The mean time from the end of one step's kernels to the start of the next one's."""
    sizes = {"max_num_seqs": rows, "num_blocks": 8 * rows, "max_num_batched_tokens": 8 * rows}
    llm = LLM(folder, load_format="dummy", device="cpu", num_threads=1, **sizes)
    run, starts, ends = ModelRunner._run, [], []

    def timed(*arguments: Any) -> None:
        starts.append(time.perf_counter())
        run(*arguments)
        ends.append(time.perf_counter())

    params = [SamplingParams(max_tokens=STEPS + 4)] * rows
    params += [SamplingParams(max_tokens=1)] * waiting
    with patch.object(ModelRunner, "_run", timed):
        llm.generate([[1, 2, 3, 4]] * len(params), params)
    return statistics.mean(starts[step + 1] - ends[step] for step in range(1, STEPS + 1))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| rows | ms a step | with 10,000 requests waiting |\n" + "| --- " * 3 + "|")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(TINY_CONFIG))
        for rows in (16, 64, 256, 1024):
            times = [min(step_seconds(folder, rows, n) for _ in range(3)) for n in (0, 10_000)]
            print(f"| {rows:,} | {1e3 * times[0]:.2f} | {1e3 * times[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
