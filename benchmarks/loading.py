"""Host memory and time to load a sharded model, for each kind of checkpoint and tensor library.

    python -m benchmarks.loading

The figure is the highest RSS of the load, less the RSS before it and the loaded weights. The largest
tensor fills a shard and is loaded last, the worst case. Needs Paddle, which writes the files.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tandem.core.config import LibraryName

CONFIG = {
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
SHARD_BYTES = 48 << 20
KINDS = ["hugging face", "paddle safetensors", "pdparams", "pdparams, protocol 2", "8 ranks"]


def write(folder: Path, kind: str) -> None:
    import paddle

    from tandem.models.registry import read_architecture

    (folder / "config.json").write_text(json.dumps(CONFIG))
    shapes, ranks = read_architecture(folder).weight_shapes(), 8 if kind == "8 ranks" else 1
    if kind != "hugging face":
        shapes = paddle_shapes(shapes, ranks)
    shards: list[dict[str, tuple[int, ...]]] = [{}]
    for name, shape in shapes.items():
        if ranks == 1 and 2 * sum(map(math.prod, [*shards[-1].values(), shape])) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
    for number, shard in enumerate(shards * ranks):
        state = {name: paddle.rand(shape).astype("bfloat16") for name, shape in shard.items()}
        part = f".tp{number:02}" if ranks > 1 else f"-{number + 1:05}-of-{len(shards):05}"
        if kind in KINDS[:2]:
            paddle.save(state, str(folder / f"model{part}.safetensors"), safetensors=True)
        else:
            protocol = 2 if "protocol 2" in kind else 4
            paddle.save(state, str(folder / f"model_state{part}.pdparams"), protocol=protocol)


def paddle_shapes(shapes: dict[str, tuple[int, ...]], ranks: int) -> dict[str, tuple[int, ...]]:
    """One rank's tensors, as ERNIEKit names, fuses and turns them."""
    result: dict[str, tuple[int, ...]] = {}
    for name, shape in shapes.items():
        name = re.sub(r"\b[qkv]_proj", "qkv_proj", name.replace("model.", "ernie."))
        name = re.sub(r"\b(gate|up)_proj", "up_gate_proj", name)
        if len(shape) == 1 or "embed_tokens" in name:
            result[name] = shape if len(shape) == 1 else (shape[0] // ranks, shape[1])
        elif "o_proj" in name or "down_proj" in name:
            result[name] = (shape[1] // ranks, shape[0])
        else:
            result[name] = (shape[1], result.get(name, (0, 0))[1] + shape[0] // ranks)
    return result


def status_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def measure(folder: Path, library: LibraryName) -> None:
    from tandem.core.config import EngineConfig
    from tandem.engine.setup import load_engine, prepare

    sizes = {"num_blocks": 1, "max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 16}
    settings = {"model": str(folder), "device": "cpu", "tensor_library": library}
    config = EngineConfig.model_validate(settings | sizes)
    prepare(config).backend.open(1, False).zeros([1], "float32")  # imports the library
    before, start = status_mib("VmRSS"), time.process_time()
    load_engine(blueprint := prepare(config))
    weights = 2 * sum(map(math.prod, blueprint.architecture.weight_shapes().values())) / 2**20
    peak = status_mib("VmHWM") - before - weights
    print(f"{weights:.0f} | {peak:.0f} | {time.process_time() - start:.1f} |")


def main() -> None:
    print("| files | largest, MiB | library | weights, MiB | peak beyond them, MiB | CPU s |")
    print("| --- " * 6 + "|")
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch), kind)
            largest = max(path.stat().st_size for path in Path(scratch).iterdir()) >> 20
            for library in ("paddle", "torch"):
                print(f"| {kind} | {largest} | {library} | ", end="", flush=True)
                command = [sys.executable, "-m", "benchmarks.loading", scratch, library]
                subprocess.run(command, check=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure(Path(sys.argv[1]), "torch" if sys.argv[2] == "torch" else "paddle")
    else:
        main()
