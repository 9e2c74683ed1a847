"""Acceptance and speed of each proposer, through tandem.LLM, against speculation off.

python -m benchmarks.speculation.speedup MODEL HEAD [--prompts FILE] [--device cpu] [--pairs N]

A speed-up is the median over pairs of runs. A second engine without speculation shows the noise.
"""

import argparse
import json
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from tandem import LLM, SamplingParams

OUTPUT_TOKENS = 128
FIXED = {"adaptive_speculation": False}
WORKLOADS = {  # name: (temperature, whether all prompts run at once)
    "greedy": (0.0, False),
    "sampled": (0.7, False),
    "batch": (0.0, True),
}
COLUMNS = ("drafts", "tokens a step", "tokens/s", "speed-up", "by CPU time", "same answer as off")

Record = dict[str, Any]


def generate_all(llm: LLM, records: list[Record], params: SamplingParams) -> list[list[int]]:
    if "messages" in records[0]:
        results = llm.chat([record["messages"] for record in records], params, use_tqdm=False)
    else:
        results = llm.generate([record["prompt"] for record in records], params, use_tqdm=False)
    return [result.outputs[0].token_ids for result in results]


@dataclass(frozen=True)
class Run:
    outputs: list[list[int]]
    seconds: float
    cpu_seconds: float  # of this process, which other programs disturb less

    @classmethod
    def of(cls, llm: LLM, records: list[Record], params: SamplingParams) -> "Run":
        start, cpu_start = time.perf_counter(), time.process_time()
        outputs = generate_all(llm, records, params)
        return cls(outputs, time.perf_counter() - start, time.process_time() - cpu_start)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.outputs))


def run_pairs(
    llm: LLM, off: LLM, groups: list[list[Record]], temperature: float
) -> list[tuple[Run, Run]]:
    """Both engines run each group back to back, and take turns to go first. So a drift in the
    machine's speed hits both."""
    pairs = []
    for seed, group in enumerate(groups):
        params = SamplingParams(temperature=temperature, max_tokens=OUTPUT_TOKENS, seed=seed)
        step = -1 if seed % 2 else 1
        own, plain = [Run.of(each, group, params) for each in (llm, off)[::step]][::step]
        pairs.append((own, plain))
    return pairs


def measure(llm: LLM, off: LLM, groups: list[list[Record]], temperature: float) -> list[str]:
    """The cells of a row, after its name."""
    before, pairs = llm.draft_counts(), run_pairs(llm, off, groups, temperature)
    after = llm.draft_counts()
    accepted = after.accepted_tokens - before.accepted_tokens
    speedups = [own.tokens / plain.tokens * plain.seconds / own.seconds for own, plain in pairs]
    by_cpu = [
        own.tokens / plain.tokens * plain.cpu_seconds / own.cpu_seconds for own, plain in pairs
    ]
    same = [a == b for own, plain in pairs for a, b in zip(own.outputs, plain.outputs, strict=True)]
    return [
        f"{1 + accepted / max(after.steps - before.steps, 1):.2f}",
        f"{sum(own.tokens for own, _ in pairs) / sum(own.seconds for own, _ in pairs):,.0f}",
        f"{median(speedups):.3f} ({min(speedups):.2f} to {max(speedups):.2f})",
        f"{median(by_cpu):.3f}",
        f"{sum(same)} of {len(same)}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("head", type=Path)
    parser.add_argument(
        "--prompts", type=Path, default=Path(__file__).parent / "chat_prompts.jsonl"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--num-threads", type=int)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--pairs", type=int, default=6, help="of the batch; else one a prompt")
    options = parser.parse_args()
    records = [json.loads(line) for line in options.prompts.read_text().splitlines()]
    mtp = {"speculative": "mtp", "mtp_weights": options.head}
    setups: dict[str, dict[str, Any]] = {
        "off": {},
        "off, a second engine": {},
        "mtp, always 2 drafts": mtp | FIXED,
        "mtp": mtp,
        "ngram": {"speculative": "ngram"},
    }
    sizes = {"max_num_seqs": len(records), "num_blocks": 32 * len(records)}
    sizes["num_threads"] = options.num_threads
    engines = {
        name: LLM(options.model, device=options.device, **sizes, **settings)
        for name, settings in setups.items()
    }
    for llm in engines.values():  # every workload then finds the prompts in the cache
        generate_all(llm, records, SamplingParams(max_tokens=1))
    off = engines.pop("off")
    for workload in options.workloads:
        temperature, together = WORKLOADS[workload]
        groups = [records] * options.pairs if together else [[record] for record in records]
        manner = "all at once" if together else "one at a time"
        print(f"\n{len(records)} prompts, {manner}, at temperature {temperature:g}\n")
        print("|", " | ".join(COLUMNS), "|\n" + "| --- " * len(COLUMNS) + "|")
        for name, llm in engines.items():
            print("|", " | ".join([name, *measure(llm, off, groups, temperature)]), "|", flush=True)


if __name__ == "__main__":
    main()
