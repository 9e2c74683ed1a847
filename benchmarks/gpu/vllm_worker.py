"""The side of `vllm_peer.py` that runs in vLLM's environment, so it imports nothing of Tandem's.

Each line of stdin is a workload in JSON, and is answered with a line that has its seconds.
"""

import argparse
import json
import os
import random
import sys
import time
from typing import Any


def even_out_routing(model: Any) -> None:
    """Dummy router biases would send every token to the same experts."""

    def named(*endings: str) -> list[Any]:
        return [each for name, each in model.named_parameters() if name.endswith(endings)]

    if biases := named("router.bias", "e_score_correction_bias"):
        named("embedding.weight", "embed_tokens.weight")[0].data.normal_()
    for bias in biases:
        bias.data.zero_()


def time_workload(llm: Any, temperature: float, lengths: list[list[int]]) -> float:
    from vllm import SamplingParams

    vocab = range(llm.model_config.get_vocab_size())
    prompts = [{"prompt_token_ids": random.choices(vocab, k=prompt)} for prompt, _ in lengths]
    outputs = [output for _, output in lengths]
    params = [
        SamplingParams(temperature=temperature, max_tokens=n, ignore_eos=True, detokenize=False)
        for n in outputs
    ]
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    if [len(result.outputs[0].token_ids) for result in results] != outputs:
        raise RuntimeError("some requests did not get their tokens")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="one with a config.json")
    parser.add_argument("--reply-fd", type=int, default=1, help="the file descriptor for answers")
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON, for vLLM's LLM")
    options = parser.parse_args()
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # it serves only top-k and top-p
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # apply_model pickles a function
    from vllm import LLM

    llm = LLM(options.folder, load_format="dummy", skip_tokenizer_init=True, **options.settings)
    llm.apply_model(even_out_routing)
    for line in sys.stdin:
        os.write(options.reply_fd, f"{time_workload(llm, **json.loads(line))}\n".encode())


if __name__ == "__main__":
    main()
