"""Times the four standard workloads through tandem.LLM, against this card's roofline.

python -m benchmarks.gpu.throughput [--shapes llama-8b] [--workloads single mixed] [--deterministic]
    [--tensor-library paddle]
"""

import argparse
import gc
import json
import random
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.roofline import Workload, ceilings, roofline_seconds, workloads
from tandem import LLM, SamplingParams

SHAPES = Path(__file__).parent / "shapes"
RUNS = 2

# mini-SGLang (commit 20fcd7f, FlashInfer 0.6.3) in another run, on an H100 80GB HBM3.
# (shape, workload): (its tokens a second, its share, our target, our goal)
BASELINES = {
    ("llama-8b", "single"): (155, 0.77, 0.83, 0.95),
    ("llama-8b", "mixed"): (8_214, 0.80, 0.85, 0.95),
    ("llama-8b", "prefill"): (39_752, 0.85, 0.86, 0.93),
    ("llama-8b", "long"): (1_666, 0.86, 0.88, 0.95),
    ("qwen3-0.6b", "single"): (614, 0.25, 0.32, 0.65),
    ("qwen3-0.6b", "mixed"): (18_268, 0.72, 0.78, 0.90),
    ("qwen3-0.6b", "prefill"): (278_275, 0.53, 0.56, 0.80),
    ("qwen3-0.6b", "long"): (4_016, 0.77, 0.82, 0.92),
}


def run_seconds(llm: LLM, load: Workload, vocab: int, rng: random.Random) -> float:
    """With new prompts each time, so that the prefix cache cannot help."""
    prompts = [rng.choices(range(vocab), k=length) for length, _ in load.lengths]
    params = [
        SamplingParams(temperature=load.temperature, max_tokens=output, ignore_eos=True)
        for _, output in load.lengths
    ]
    start = time.perf_counter()
    results = llm.generate(prompts, params)
    seconds = time.perf_counter() - start
    made = [len(result.outputs[0].token_ids) for result in results]
    if made != [output for _, output in load.lengths]:
        raise RuntimeError("some requests did not get their tokens")
    return seconds


def measure(shape: str, options: argparse.Namespace, bandwidth: float, flops: float) -> None:
    config, rng = json.loads((SHAPES / f"{shape}.json").read_text()), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(SHAPES / f"{shape}.json", Path(folder) / "config.json")
        llm = LLM(
            folder,
            load_format="dummy",
            device="cuda",
            tensor_library=options.tensor_library,
            deterministic=options.deterministic,
        )
    for name in options.workloads:
        load = workloads()[name]
        seconds = min(run_seconds(llm, load, config["vocab_size"], rng) for _ in range(RUNS))
        side, unit = (0, "in") if name == "prefill" else (1, "out")
        rate = sum(lengths[side] for lengths in load.lengths) / seconds
        share = roofline_seconds(config, load, bandwidth, flops) / seconds
        peer_rate, peer_share, target, goal = BASELINES[shape, name]
        print(
            f"| {shape} | {name} | {rate:,.0f} {unit} | {share:.2f} | {peer_rate:,} {unit} "
            f"| {peer_share:.2f} | {target:.2f} | {goal:.2f} |",
            flush=True,
        )


def main() -> None:
    import torch

    shapes, names = sorted(path.stem for path in SHAPES.glob("*.json")), list(workloads())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--tensor-library", choices=["paddle", "torch"])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU and a CUDA build of PyTorch")

    bandwidth, flops = ceilings()
    torch.cuda.empty_cache()
    card = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    print(f"{card}: {bandwidth / 1e12:.2f} TB/s, {flops / 1e12:.0f} TFLOP/s")
    print(f"Best of {RUNS} runs. The peer, mini-SGLang, was measured in another run on an H100.\n")
    print("| shape | workload | tokens/s | share | peer, tokens/s | peer's share | target | goal |")
    print("| --- " * 8 + "|")
    for shape in options.shapes:
        measure(shape, options, bandwidth, flops)
        gc.collect()  # the next model needs this one's memory


if __name__ == "__main__":
    main()
