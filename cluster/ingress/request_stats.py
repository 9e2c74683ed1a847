"""What ingress replicas and controllers count, in a form that outlives each of them.

Each counts under its own name, and they pass all counts round. Counts only rise, so of two copies
the larger is the later.
"""

import time
from bisect import bisect_left
from collections import defaultdict

from tandem.cluster.ingress.generation import Generation

SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]  # buckets
TOKENS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]

Counts = dict[tuple[str, str | int], float]  # by metric, and by label or bucket
Ledger = dict[str, Counts]  # by who counted


def absorb(ledger: Ledger, other: Ledger) -> None:
    for name, counts in other.items():
        known = ledger.setdefault(name, {})
        for key, count in counts.items():
            known[key] = max(known.get(key, 0), count)


def snapshot(ledger: Ledger) -> Ledger:
    return {name: dict(counts) for name, counts in ledger.items()}


class IngressTotals:
    def __init__(self) -> None:
        self.counts: Counts = defaultdict(float)

    def tokens_came(self, generation: Generation, count: int) -> None:
        if count == 0:
            return
        now = time.monotonic()
        if generation.last_token is None:
            generation.first_token = now
            self._observe("time_to_first_token", now - generation.arrived)
            self.counts["prompt_tokens", ""] += generation.request.prompt_length
        else:
            self._observe("inter_token_latency", now - generation.last_token)
        generation.last_token = now
        self.counts["generation_tokens", ""] += count

    def request_ended(self, generation: Generation) -> None:
        reason = generation.output.finish_reason
        self.counts["request_success", reason or "abort"] += 1
        if not reason:
            return
        made, prompt = len(generation.output.token_ids), generation.output.prompt
        self._observe("e2e_request_latency", time.monotonic() - generation.arrived)
        self._observe("request_prompt_tokens", generation.request.prompt_length, TOKENS)
        self._observe("request_generation_tokens", made, TOKENS)
        self.counts["prompt_tokens_cached", ""] += prompt.cached_tokens
        if generation.first_token is not None and generation.last_token is not None:
            decoding = generation.last_token - generation.first_token
            self._observe("request_decode_time", decoding)
            if made > 1:
                self._observe("request_time_per_output_token", decoding / (made - 1))

    def replayed(self) -> None:
        self.counts["replays", ""] += 1

    def rejected(self) -> None:
        self.counts["admission_rejections", ""] += 1

    def _observe(self, name: str, value: float, edges: list[float] = SECONDS) -> None:
        self.counts[name, bisect_left(edges, value)] += 1
        self.counts[name, "sum"] += value
