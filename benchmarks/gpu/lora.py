"""Times the standard workloads with LoRA adapters, against an engine that has none.

    python -m benchmarks.gpu.lora [--shape llama-8b] [--adapters 8] [--rank 16]

Each adapter covers every attention and feed-forward matrix, and the requests take them in turn.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.common.models import LLAMA_8B, model_folder, shape_file
from benchmarks.common.workloads import RUNS, WARM_UP, time_workload, workloads
from tandem import LLM, LoRARequest
from tandem.core.foreign_checkpoints import PEFT_CONFIG, PEFT_WEIGHTS
from tandem.models.registry import read_architecture


def write_adapter(folder: Path, model: Path, rank: int, seed: int) -> LoRARequest:
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in read_architecture(model).weight_shapes().items():
        if name.endswith("_proj.weight") and ".experts." not in name:
            for half, own in ("A", (rank, shape[1])), ("B", (shape[0], rank)):
                key = f"base_model.model.{name.removesuffix('weight')}lora_{half}.weight"
                tensors[key] = (rng.random(own, np.float32) - 0.5) * own[1] ** -0.5
    folder.mkdir()
    save_file(tensors, folder / PEFT_WEIGHTS)
    (folder / PEFT_CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return LoRARequest(folder.name, seed, folder)


def best_seconds(
    llm: LLM, vocab: int, options: argparse.Namespace, adapters: Sequence[LoRARequest] = ()
) -> list[float]:
    rng = random.Random(0)
    time_workload(llm, WARM_UP, vocab, rng, adapters)
    llm.reset_prefix_cache()
    return [
        min(
            time_workload(llm, workloads()[name], vocab, rng, adapters) for _ in range(options.runs)
        )
        for name in options.workloads
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=shape_file, default=LLAMA_8B)
    parser.add_argument("--workloads", nargs="+", choices=workloads(), default=["single", "mixed"])
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--quantization")
    parser.add_argument("--runs", type=int, default=RUNS)
    options = parser.parse_args()
    config = json.loads(options.shape.read_text())
    settings = {"load_format": "dummy", "device": "cuda", "quantization": options.quantization}
    with model_folder(config) as model, tempfile.TemporaryDirectory() as scratch:
        adapters = [
            write_adapter(Path(scratch, str(seed)), Path(model), options.rank, seed)
            for seed in range(options.adapters)
        ]
        with LLM(model, **settings) as llm:
            base = best_seconds(llm, config["vocab_size"], options)
        with LLM(model, enable_lora=True, max_lora_rank=options.rank, **settings) as llm:
            adapted = best_seconds(llm, config["vocab_size"], options, adapters)
    print("| workload | base, tokens/s | with adapters | ratio |\n" + "| --- " * 4 + "|")
    for name, plain, seconds in zip(options.workloads, base, adapted, strict=True):
        tokens = sum(lengths[name != "prefill"] for lengths in workloads()[name].lengths)
        print(
            f"| {name} | {tokens / plain:,.0f} | {tokens / seconds:,.0f} | {plain / seconds:.3f} |"
        )


if __name__ == "__main__":
    main()
