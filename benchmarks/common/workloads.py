"""The four standard GPU workloads, and their timing through tandem.LLM."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from tandem import LLM, LoRARequest, SamplingParams

RUNS = 2  # a benchmark reports the fastest of this many


@dataclass(frozen=True)
class Workload:
    temperature: float
    lengths: list[tuple[int, int]]  # (prompt tokens, output tokens); all submitted at once


WARM_UP = Workload(0.6, [(512, 8)] * 32)


def workloads() -> dict[str, Workload]:
    """Prompts are random token ids with no shared prefix; end-of-sequence is ignored."""
    rng = random.Random(0)
    mixed = [(rng.randint(100, 1024), rng.randint(100, 1024)) for _ in range(256)]
    return {
        "single": Workload(0.0, [(128, 512)]),
        "mixed": Workload(0.6, mixed),
        "prefill": Workload(0.0, [(4096, 1)] * 32),
        "long": Workload(0.0, [(4096, 512)] * 32),
    }


def random_prompt(length: int, vocab: int) -> list[int]:
    """Unseeded, so that the prefix cache has never seen it."""
    return random.choices(range(vocab), k=length)


def time_workload(
    llm: LLM,
    workload: Workload,
    vocab: int,
    rng: random.Random,
    adapters: Sequence[LoRARequest] = (),
) -> float:
    """Returns seconds. The prompts are new each time, so that the prefix cache cannot help. They
    take any `adapters` in turn."""
    prompts = [rng.choices(range(vocab), k=length) for length, _ in workload.lengths]
    params = [
        SamplingParams(temperature=workload.temperature, max_tokens=output, ignore_eos=True)
        for _, output in workload.lengths
    ]
    own = list(islice(cycle(adapters), len(prompts))) or None
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False, lora_request=own)
    seconds = time.perf_counter() - start
    generated = [len(result.outputs[0].token_ids) for result in results]
    if generated != [output for _, output in workload.lengths]:
        raise RuntimeError("some requests did not get their tokens")
    return seconds
