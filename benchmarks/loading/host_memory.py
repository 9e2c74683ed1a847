"""Host memory and time to load a sharded model, for each kind of checkpoint and tensor library.

    python -m benchmarks.loading.host_memory

The figure is the highest RSS of the load, less the RSS before it and the loaded weights, whose
scales count towards the figure if they are quantized. The largest tensor fills a shard and is
loaded last, the worst case. With several ranks, it is rank 0's figure.
Needs Paddle, which writes the files.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tandem.core.config import EngineConfig
from tandem.engine.memory import weight_bytes
from tandem.engine.setup import load_engine
from tandem.engine.spec_resolution import prepare_spec
from tandem.models.registry import read_architecture
from tandem.models.specs.shapes import Shapes

DENSE = {
    "model_type": "ernie4_5",
    "vocab_size": 24576,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "tie_word_embeddings": False,
}
MOE = DENSE | {
    "model_type": "ernie4_5_moe",
    "num_hidden_layers": 4,
    "moe_num_experts": 16,
    "moe_intermediate_size": 768,
}
SHARD_BYTES = 48 << 20
SAFETENSORS = ["hugging face", "stacked experts", "paddle safetensors"]
CASES = {
    "dense": ["hugging face", "paddle safetensors", "pdparams", "pdparams, protocol 2", "8 ranks"],
    "mixture": ["stacked experts", "pdparams", "8 ranks"],
}
VARIANTS: dict[str, dict[str, object]] = {
    "wint8": {"quantization": "wint8"},
    "wint4": {"quantization": "wint4"},
    "2 ranks": {"tensor_parallel_size": 2},
}
QUANTIZED_OR_SPLIT = ["paddle, wint4", "torch, wint8", "paddle, 2 ranks", "torch, 2 ranks"]


def write_checkpoint(folder: Path, model: str, kind: str) -> None:
    import paddle

    (folder / "config.json").write_text(json.dumps(DENSE if model == "dense" else MOE))
    shapes, ranks = read_architecture(folder).weight_shapes(), 8 if kind == "8 ranks" else 1
    if kind == "stacked experts":
        shapes = stacked_shapes(shapes)
    elif kind != "hugging face":
        shapes = paddle_shapes(shapes, ranks)
    shards: list[Shapes] = [{}]
    for name, shape in shapes.items():
        if ranks == 1 and 2 * sum(map(math.prod, [*shards[-1].values(), shape])) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
    for number, shard in enumerate(shards * ranks):
        state = {name: paddle.rand(shape).astype("bfloat16") for name, shape in shard.items()}
        part = f".tp{number:02}" if ranks > 1 else f"-{number + 1:05}-of-{len(shards):05}"
        if kind in SAFETENSORS:
            paddle.save(state, str(folder / f"model{part}.safetensors"), safetensors=True)
        else:
            protocol = 2 if "protocol 2" in kind else 4
            paddle.save(state, str(folder / f"model_state{part}.pdparams"), protocol=protocol)


def stacked_shapes(shapes: Shapes) -> Shapes:
    """Stacks each layer's experts into one tensor, as transformers does."""
    result: Shapes = {}
    for name, shape in shapes.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", name):
            stack, width = ("down_proj", 1) if match[3] == "down_proj" else ("gate_up_proj", 2)
            result[f"{match[1]}.{stack}"] = (int(match[2]) + 1, width * shape[0], shape[1])
        else:
            result[name] = shape
    return result


def paddle_shapes(shapes: Shapes, ranks: int) -> Shapes:
    """One rank's tensors, as ERNIEKit names, fuses and transposes them."""
    result: Shapes = {}
    for name, shape in shapes.items():
        name = re.sub(r"\b[qkv]_proj", "qkv_proj", name.replace("model.", "ernie."))
        name = re.sub(r"\b(gate|up)_proj", "up_gate_proj", name)
        if len(shape) == 1 or "moe_statics" in name:
            result[name] = shape
        elif ".gate." in name:
            result[name] = shape[::-1]
        elif "embed_tokens" in name:
            result[name] = (shape[0] // ranks, shape[1])
        elif "o_proj" in name or "down_proj" in name:
            result[name] = (shape[1] // ranks, shape[0])
        else:
            result[name] = (shape[1], result.get(name, (0, 0))[1] + shape[0] // ranks)
    return result


def status_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def measure(folder: str, load: str) -> None:
    sizes = {"num_blocks": 1, "max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 16}
    library, _, variant = load.partition(", ")
    settings = {"model": folder, "device": "cpu", "tensor_library": library}
    config = EngineConfig.model_validate(settings | sizes | VARIANTS.get(variant, {}))
    prepare_spec(config).backend.open(1, False).zeros([1], "float32")  # imports the library
    before, start = status_mib("VmRSS"), time.process_time()
    load_engine(spec := prepare_spec(config), report=id)
    weights = weight_bytes(spec.architecture, config.quantization, config.parallel) / 2**20
    peak = status_mib("VmHWM") - before - weights
    print(f"{weights:.0f} | {peak:.0f} | {time.process_time() - start:.1f} |")


def measure_all() -> None:
    print("| model | files | largest, MiB | load | weights, MiB | peak beyond them, MiB | CPU s |")
    print("| --- " * 7 + "|")
    for model, kind in ((model, kind) for model, kinds in CASES.items() for kind in kinds):
        with tempfile.TemporaryDirectory() as scratch:
            write_checkpoint(Path(scratch), model, kind)
            largest = max(path.stat().st_size for path in Path(scratch).iterdir()) >> 20
            for load in ("paddle", "torch", *(QUANTIZED_OR_SPLIT if kind == "pdparams" else [])):
                print(f"| {model} | {kind} | {largest} | {load} | ", end="", flush=True)
                command = [
                    sys.executable,
                    "-m",
                    "benchmarks.loading.host_memory",
                    "--only",
                    scratch,
                    load,
                ]
                subprocess.run(command, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs=2, metavar=("FOLDER", "LOAD"), help="One load, in this process."
    )
    if only := parser.parse_args().only:
        measure(*only)
    else:
        measure_all()


if __name__ == "__main__":
    main()
