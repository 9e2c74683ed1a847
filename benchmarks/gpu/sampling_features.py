"""What reasoning, grammars and logprobs cost through tandem.LLM, on random weights.

python -m benchmarks.gpu.sampling_features [--shapes llama-8b] [--requests 256]
    [--features reasoning] [--tokenizer FOLDER]
"""

import argparse
import gc
import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common.models import SHAPES, SMOLLM2, STANDARD_SHAPES
from benchmarks.common.workloads import RUNS
from tandem import LLM, SamplingParams
from tandem.core.hub import find_folder

PROMPT, OUTPUT, THINK = 128, 256, 3
_RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
_SCHEMA = {"structured_outputs": {"json": {"type": "array", "items": _RECORD, "minItems": 100}}}
# The sampling fields of every request, and the extra ones of the first request.
FEATURES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "reasoning": ({"reasoning_max_tokens": OUTPUT}, {}),
    "20 top logprobs": ({"logprobs": 20}, {}),
    "prompt logprobs": ({"prompt_logprobs": 1}, {}),
    "a JSON schema": (_SCHEMA, {}),
    "a JSON schema in one request": ({}, _SCHEMA),
}


def measure_rate(llm: LLM, requests: int, every: dict[str, Any], first: dict[str, Any]) -> float:
    best, rng = 0.0, random.Random()
    for _ in range(RUNS):
        prompts = [[*rng.choices(range(100, 40_000), k=PROMPT), THINK] for _ in range(requests)]
        fields = [every | first] + [every] * (requests - 1)
        params = [SamplingParams(max_tokens=OUTPUT, temperature=0.6, **own) for own in fields]
        start = time.perf_counter()
        outputs = [result.outputs[0] for result in llm.generate(prompts, params)]
        if any(output.finish_reason == "error" for output in outputs):
            raise RuntimeError("a grammar failed")
        generated = sum(len(output.token_ids) for output in outputs)
        best = max(best, generated / (time.perf_counter() - start))
    return best


def load_llm(shape: str, tokenizer: Path) -> LLM:
    """With SmolLM2's tokenizer, in which two unused tokens become the think tokens."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(SHAPES / f"{shape}.json", f"{folder}/config.json")
        for name in ("tokenizer.json", "tokenizer_config.json"):
            text = (tokenizer / name).read_text().replace("<repo_name>", "<think>")
            Path(folder, name).write_text(text.replace("<reponame>", "</think>"))
        llm = LLM(folder, load_format="dummy")
        measure_rate(llm, 1, _SCHEMA, {})  # the first grammar reads the tokenizer from the folder
    return llm


def main() -> None:
    shapes = sorted(path.stem for path in SHAPES.glob("*.json"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=STANDARD_SHAPES)
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 32, 256])
    parser.add_argument("--tokenizer", default=SMOLLM2)
    parser.add_argument("--features", nargs="+", choices=list(FEATURES), default=list(FEATURES))
    options = parser.parse_args()
    features = [FEATURES[name] for name in options.features]
    print(f"| shape | requests | plain, tokens/s | {' | '.join(options.features)} |")
    print("| --- " * (3 + len(features)) + "|")
    for shape in options.shapes:
        llm = load_llm(shape, find_folder(options.tokenizer))
        for requests in options.requests:
            plain = measure_rate(llm, requests, {}, {})
            shares = [f"{measure_rate(llm, requests, *f) / plain:.2f}" for f in features]
            print(f"| {shape} | {requests} | {plain:,.0f} | {' | '.join(shares)} |", flush=True)
        del llm
        gc.collect()  # the next model needs this one's memory


if __name__ == "__main__":
    main()
