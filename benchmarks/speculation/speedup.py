"""Acceptance and speed of each proposer, through tandem.LLM, against speculation off.

python -m benchmarks.speculation.speedup MODEL HEAD [--prompts FILE] [--device cpu]
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from tandem import LLM, SamplingParams

OUTPUT_TOKENS = 128
FIXED = {"adaptive_speculation": False}
WORKLOADS = {  # name: (temperature, whether all prompts run at once)
    "one at a time, greedy": (0.0, False),
    "one at a time, temperature 0.7": (0.7, False),
    "all at once, greedy": (0.0, True),
}


def generate_all(
    llm: LLM, records: list[dict[str, Any]], params: SamplingParams
) -> list[list[int]]:
    if "messages" in records[0]:
        results = llm.chat([record["messages"] for record in records], params)
    else:
        results = llm.generate([record["prompt"] for record in records], params)
    return [result.outputs[0].token_ids for result in results]


def measure(
    engines: dict[str, LLM], groups: list[list[dict[str, Any]]], temperature: float
) -> None:
    """The engines take turns on each group, so that a drift in the machine's speed hits all."""
    seconds = dict.fromkeys(engines, 0.0)
    outputs: dict[str, list[list[int]]] = {name: [] for name in engines}
    before = {name: llm.draft_counts() for name, llm in engines.items()}
    for seed, group in enumerate(groups):
        params = SamplingParams(temperature=temperature, max_tokens=OUTPUT_TOKENS, seed=seed)
        for name, llm in engines.items():
            start = time.perf_counter()
            outputs[name] += generate_all(llm, group, params)
            seconds[name] += time.perf_counter() - start
    rates = {name: sum(map(len, outputs[name])) / seconds[name] for name in engines}
    for name, llm in engines.items():
        start_counts, end_counts = before[name], llm.draft_counts()
        per_step = 1 + (end_counts.accepted_tokens - start_counts.accepted_tokens) / max(
            end_counts.steps - start_counts.steps, 1
        )
        same = sum(a == b for a, b in zip(outputs[name], outputs["off"], strict=True))
        print(
            f"| {name} | {per_step:.2f} | {rates[name]:,.0f} | {rates[name] / rates['off']:.2f} "
            f"| {same} of {len(outputs[name])} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("head", type=Path)
    parser.add_argument(
        "--prompts", type=Path, default=Path(__file__).parent / "chat_prompts.jsonl"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"])
    options = parser.parse_args()
    records = [json.loads(line) for line in options.prompts.read_text().splitlines()]
    mtp = {"speculative": "mtp", "mtp_weights": options.head}
    setups: dict[str, dict[str, Any]] = {
        "off": {},
        "mtp, always 2 drafts": mtp | FIXED,
        "mtp": mtp,
        "ngram": {"speculative": "ngram"},
    }
    sizes = {"max_num_seqs": len(records), "num_blocks": 32 * len(records)}
    engines = {
        name: LLM(options.model, device=options.device, **sizes, **settings)
        for name, settings in setups.items()
    }
    for llm in engines.values():  # every workload then finds the prompts in the cache
        generate_all(llm, records, SamplingParams(max_tokens=1))
    for workload, (temperature, together) in WORKLOADS.items():
        print(f"\n{len(records)} prompts, {workload}\n")
        print("| drafts | tokens a step | tokens/s | speed-up | same answer as off |")
        print("| --- " * 5 + "|")
        measure(engines, [records] if together else [[record] for record in records], temperature)


if __name__ == "__main__":
    main()
