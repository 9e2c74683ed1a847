"""What an ingress counts and times for /metrics, request by request."""

import time
from bisect import bisect_left
from collections import defaultdict

from tandem.cluster.common.metric_counts import Counts
from tandem.cluster.ingress.generation import Generation
from tandem.cluster.metrics.definitions import SECONDS_BUCKETS, TOKEN_BUCKETS
from tandem.core.messages import Submit
from tandem.core.request_events import RequestEvent


class RequestStats:
    def __init__(self) -> None:
        self.counts: Counts = defaultdict(float)

    def record_start(self, generation: Generation) -> None:
        """Called in the context of the task that answers the HTTP request."""

    def record_submit(self, generation: Generation, decode_actor: str, submit: Submit) -> None:
        pass

    def record_event(self, generation: Generation, actor: str, event: RequestEvent) -> None:
        pass

    def record_tokens(self, generation: Generation, count: int) -> None:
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

    def record_finish(self, generation: Generation) -> None:
        reason = generation.output.finish_reason
        self.counts["request_success", reason or ("error" if generation.error else "abort")] += 1
        if not reason:
            return
        generated, prompt = len(generation.output.token_ids), generation.output.prompt
        self._observe("e2e_request_latency", time.monotonic() - generation.arrived)
        self._observe("request_prompt_tokens", generation.request.prompt_length, TOKEN_BUCKETS)
        self._observe("request_generation_tokens", generated, TOKEN_BUCKETS)
        self.counts["prompt_tokens_cached", ""] += prompt.cached_tokens
        if generation.first_token is not None and generation.last_token is not None:
            decoding = generation.last_token - generation.first_token
            self._observe("request_decode_time", decoding)
            if generated > 1:
                self._observe("request_time_per_output_token", decoding / (generated - 1))

    def record_replay(self, generation: Generation) -> None:
        self.counts["replays", ""] += 1

    def record_non_finite(self) -> None:
        self.counts["non_finite_logits", ""] += 1

    def record_rejection(self) -> None:
        self.counts["admission_rejections", ""] += 1

    def _observe(self, name: str, value: float, edges: list[float] = SECONDS_BUCKETS) -> None:
        self.counts[name, bisect_left(edges, value)] += 1
        self.counts[name, "sum"] += value
