"""What drafts cost on a GPU when none of them matches, with random weights in model and head.

python -m benchmarks.speculation.draft_cost [--shape llama-8b]
"""

import argparse
import gc
import json
import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common.models import SHAPES
from benchmarks.common.workloads import RUNS, time_workload, workloads
from tandem import LLM
from tandem.models.loader.mtp_weights import head_shapes, save_head
from tandem.models.registry import read_architecture


def save_random_head(folder: Path, vocab: int) -> Path:
    """With a sixth of the vocabulary, as `tandem train-mtp` would make it."""
    rng = np.random.default_rng(0)
    weights = {
        name: rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5 + ("norm" in name)
        for name, shape in head_shapes(read_architecture(folder)).items()
    }
    return save_head(folder, weights, np.arange(0, vocab, 6, dtype=np.int32))


def measure(folder: Path, vocab: int, names: list[str], **settings: Any) -> dict[str, float]:
    start, rng = time.perf_counter(), random.Random(0)
    llm = LLM(folder, load_format="dummy", device="cuda", tensor_library="torch", **settings)
    results = {"start": time.perf_counter() - start}
    for name in names:
        results[name] = min(time_workload(llm, workloads()[name], vocab, rng) for _ in range(RUNS))
    return results | {"per step": llm.draft_counts().tokens_per_step}


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=[p.stem for p in SHAPES.glob("*")], default="llama-8b")
    shape = SHAPES / f"{parser.parse_args().shape}.json"
    vocab = json.loads(shape.read_text())["vocab_size"]
    print(f"{torch.cuda.get_device_name()}. Times over those with speculation off.\n")
    print("| drafts | single | mixed | tokens a step | start-up, s |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(shape, folder / "config.json")
        whole: dict[str, Any] = {"speculative": "mtp"}
        sixth = whole | {"mtp_weights": save_random_head(folder, vocab)}
        fixed, both = {"adaptive_speculation": False}, ["single", "mixed"]
        setups: dict[str, tuple[dict[str, Any], list[str]]] = {
            "off": ({}, both),
            "mtp, always 2, a sixth of the vocabulary": (sixth | fixed, ["single"]),
            "mtp, always 2, the whole vocabulary": (whole | fixed, ["single"]),
            "mtp, the whole vocabulary": (whole, both),
            "ngram": ({"speculative": "ngram"}, ["mixed"]),  # greedy, a random model loops
        }
        off: dict[str, float] = {}
        for setup, (settings, names) in setups.items():
            measured = measure(folder, vocab, names, **settings)
            gc.collect()  # the next engine needs this one's memory
            off = off or measured
            ratios = " | ".join(
                f"{measured[n] / off[n]:.3f}" if n in measured else "" for n in both
            )
            print(
                f"| {setup} | {ratios} | {measured['per step']:.3f} | {measured['start']:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
