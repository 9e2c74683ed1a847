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

from benchmarks.common.models import QUANTIZATIONS, SMOLLM2
from tandem import LLM, SamplingParams
from tandem.core.hub import find_folder

WINDOWS, TOKENS = 16, 1024


def perplexity(llm: LLM, windows: list[list[int]]) -> float:
    results = llm.generate(windows, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return math.exp(-statistics.fmean(logprob for r in results for logprob, _ in r.prompt_logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--text", type=Path, help="default: the reference that help() shows")
    parser.add_argument("--kinds", nargs="+", choices=QUANTIZATIONS, default=list(QUANTIZATIONS))
    options = parser.parse_args()
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    ids = Tokenizer.from_file(str(find_folder(options.model) / "tokenizer.json")).encode(text).ids
    if (stride := len(ids) // WINDOWS) < TOKENS:
        parser.error(f"the text has {len(ids):,} tokens, but {WINDOWS * TOKENS:,} are needed")
    windows = [ids[i * stride :][:TOKENS] for i in range(WINDOWS)]
    print(f"{WINDOWS} windows of {TOKENS:,} tokens.\n")
    print("| | perplexity | over the first row's |\n" + "| --- " * 3 + "|")
    baseline = 0.0
    for kind in options.kinds:
        value = perplexity(LLM(options.model, **QUANTIZATIONS[kind]), windows)
        baseline = baseline or value
        print(f"| {kind} | {value:.3f} | {value / baseline - 1:+.1%} |", flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
