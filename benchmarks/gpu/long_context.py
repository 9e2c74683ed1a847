"""Times one request that fills 131,072 positions, at the llama-8b shape on a GPU.

python -m benchmarks.gpu.long_context
"""

import argparse
import json
import time

from benchmarks.common.models import LLAMA_8B, model_folder
from benchmarks.common.workloads import random_prompt
from tandem import LLM, SamplingParams

POSITIONS, OUTPUT = 131_072, 64


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    config = json.loads(LLAMA_8B.read_text()) | {"max_position_embeddings": POSITIONS}
    with model_folder(config) as folder:
        llm = LLM(folder, load_format="dummy", device="cuda")
    prompt = random_prompt(POSITIONS - OUTPUT, config["vocab_size"])
    for tokens, label in ((1, f"a prompt of {len(prompt):,} tokens"), (OUTPUT, "then, cached")):
        began = time.perf_counter()
        [result] = llm.generate(prompt, SamplingParams(max_tokens=tokens, ignore_eos=True))
        generated = len(result.outputs[0].token_ids)
        print(f"{label}: {generated} new in {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
