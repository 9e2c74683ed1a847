"""Times one request that fills 131,072 positions, at the llama-8b shape on a GPU.

python -m benchmarks.gpu.long_context
"""

import json
import time

from benchmarks.cluster.load_generator import model_folder
from benchmarks.gpu.serving import SHAPE, fresh
from tandem import LLM, SamplingParams

POSITIONS, OUTPUT = 131_072, 64


def main() -> None:
    config = json.loads(SHAPE.read_text()) | {"max_position_embeddings": POSITIONS}
    with model_folder(config) as folder:
        llm = LLM(folder, load_format="dummy", device="cuda")
    prompt = fresh(POSITIONS - OUTPUT)
    for tokens, what in ((1, f"a prompt of {len(prompt):,} tokens"), (OUTPUT, "then, cached")):
        began = time.perf_counter()
        [result] = llm.generate(prompt, SamplingParams(max_tokens=tokens, ignore_eos=True))
        made = len(result.outputs[0].token_ids)
        print(f"{what}: {made} new in {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
