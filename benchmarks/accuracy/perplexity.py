"""Measures what quantization costs a model in perplexity.

python -m benchmarks.accuracy.perplexity [--model FOLDER] [--text FILE] [--kinds bfloat16 wint4]
"""

import argparse
import gc
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from benchmarks.cpu.throughput import MODEL
from benchmarks.gpu.quantization import KINDS
from tandem import LLM, SamplingParams
from tandem.core.hub import find_folder

WINDOWS, TOKENS = 16, 1024


def perplexity(llm: LLM, windows: list[list[int]]) -> float:
    results = llm.generate(windows, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return math.exp(-statistics.fmean(own for r in results for own, _ in r.prompt_logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path, help="default: the reference that help() shows")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    options = parser.parse_args()
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    ids = Tokenizer.from_file(str(find_folder(options.model) / "tokenizer.json")).encode(text).ids
    if (stride := len(ids) // WINDOWS) < TOKENS:
        parser.error(f"the text has {len(ids):,} tokens, but {WINDOWS * TOKENS:,} are needed")
    windows = [ids[i * stride :][:TOKENS] for i in range(WINDOWS)]
    print(f"{WINDOWS} windows of {TOKENS:,} tokens.\n")
    print("| | perplexity | over the first row's |\n" + "| --- " * 3 + "|")
    first = 0.0
    for kind in options.kinds:
        found = perplexity(LLM(options.model, **KINDS[kind]), windows)
        first = first or found
        print(f"| {kind} | {found:.3f} | {found / first - 1:+.1%} |", flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
