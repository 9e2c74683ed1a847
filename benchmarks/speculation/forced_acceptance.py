"""The speed-up of one request from an EAGLE-3 head, if 2.5 tokens come of each step.

Model and head have random weights, so that rate is forced, by the request's own parameters: biases
and banned pairs make the output a cycle of ten tokens. The head drafts under them too, but four of
the ten are outside its vocabulary. So steps give 4, 3, 2 and 1 tokens in turn.

python -m benchmarks.speculation.forced_acceptance [--shape llama-8b] [--device cuda]
"""

import argparse
import json
import time
from itertools import pairwise, product
from typing import Any

from benchmarks.common.models import model_folder, shape_file
from benchmarks.common.workloads import RUNS, random_prompt, workloads
from tandem import LLM, SamplingParams

TOKENS_BY_STEP = (4, 3, 2, 1)
DRAFT_VOCAB = 32000  # a head with dummy weights drafts the first so many tokens
_LAYER_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads",
    "head_dim",
)  # fmt: skip


def head_config(model: dict[str, Any], draft_vocab: int) -> dict[str, Any]:
    """One layer of the model's sizes, as published heads have."""
    sizes = {key: model[key] for key in _LAYER_KEYS if key in model}
    return sizes | {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": draft_vocab}


def forced_cycle(draft_vocab: int) -> list[int]:
    """Each step's tokens end in one that the head cannot draft."""
    ends = [place == count - 1 for count in TOKENS_BY_STEP for place in range(count)]
    return [index + draft_vocab * is_end for index, is_end in enumerate(ends)]


def forcing(tokens: list[int]) -> dict[str, Any]:
    """Sampling parameters under which each of the tokens can only be followed by the next."""
    banned = sorted(set(product(tokens, tokens)) - set(pairwise(tokens * 2)))
    return {"logit_bias": dict.fromkeys(tokens, 100), "bad_token_sequences": banned}


def time_request(llm: LLM, vocab: int, tokens: list[int] | None) -> float:
    """Seconds for the workload `single`, whose output is forced to any cycle of `tokens`."""
    [(prompt_length, length)] = workloads()["single"].lengths
    prompt, forced = random_prompt(prompt_length, vocab), forcing(tokens) if tokens else {}
    params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, **forced)
    start = time.perf_counter()
    [result] = llm.generate([prompt], params, use_tqdm=False)
    seconds, output = time.perf_counter() - start, result.outputs[0].token_ids
    if tokens and not set(pairwise(output)) <= set(pairwise(tokens * 2)):
        raise RuntimeError("the output is not the forced cycle")
    return seconds


def measure(model: dict[str, Any], device: str, draft_vocab: int) -> dict[str, tuple[float, float]]:
    """The seconds and the tokens a step of each setup. They take turns."""
    tokens = forced_cycle(draft_vocab)
    with model_folder(model) as folder, model_folder(head_config(model, draft_vocab)) as head:

        def load(**settings: Any) -> LLM:
            sizes: dict[str, Any] = {"max_num_seqs": 8, "num_blocks": 200}
            return LLM(folder, load_format="dummy", device=device, **sizes, **settings)

        off, eagle3 = load(), {"speculative": "eagle3", "mtp_weights": head}
        setups = {
            "off": (off, None),
            "off, with the forced output": (off, tokens),
            "eagle3, always 3 drafts": (load(adaptive_speculation=False, **eagle3), tokens),
            "eagle3, adaptive": (load(**eagle3), tokens),
        }
        runs = [
            {name: time_request(llm, model["vocab_size"], t) for name, (llm, t) in setups.items()}
            for _ in range(RUNS)
        ]
    return {
        name: (min(run[name] for run in runs), llm.draft_counts().tokens_per_step)
        for name, (llm, _) in setups.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=shape_file, default="llama-8b")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    options = parser.parse_args()
    results = measure(json.loads(options.shape.read_text()), options.device, DRAFT_VOCAB)
    print("| drafts | tokens a step, forced | seconds | speed-up |\n" + "| --- " * 4 + "|")
    for name, (seconds, per_step) in results.items():
        print(f"| {name} | {per_step:.2f} | {seconds:.3f} | {results['off'][0] / seconds:.2f} |")


if __name__ == "__main__":
    main()
