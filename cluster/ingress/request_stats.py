"""What an ingress counts and times for /metrics and for traces, request by request."""

import time
from bisect import bisect_left
from collections import defaultdict

from tandem.cluster.common.metric_counts import Counts
from tandem.cluster.ingress.generation import Generation
from tandem.cluster.ingress.request_trace import HTTP_TRACE, RequestTrace
from tandem.cluster.metrics.definitions import SECONDS_BUCKETS, TOKEN_BUCKETS
from tandem.core.messages import Submit
from tandem.core.request_events import RequestEvent, Scheduled
from tandem.core.step_budget import StepBudget

_HISTOGRAMS = {  # by the latency's name in a trace
    "e2e": "e2e_request_latency",
    "time_in_queue": "request_queue_time",
    "time_in_model_prefill": "request_prefill_time",
    "time_in_model_decode": "request_decode_time",
    "time_in_model_inference": "request_inference_time",
}


class RequestStats:
    def __init__(self) -> None:
        self.counts: Counts = defaultdict(float)
        self.limits: StepBudget | None = None
        self._scheduled: dict[Generation, float] = {}  # when an engine first ran it
        self._traces: dict[Generation, RequestTrace] = {}

    def adopt_limits(self, budget: StepBudget | None) -> None:
        """Actors may measure slightly different defaults. The first that is seen counts."""
        self.limits = self.limits or budget

    def record_start(self, generation: Generation) -> None:
        """Called in the context of the task that answers the HTTP request."""
        if (http := HTTP_TRACE.get()) and (trace := http.trace_choice(generation)):
            self._traces[generation] = trace

    def record_submit(self, generation: Generation, decode_actor: str, submit: Submit) -> None:
        if trace := self._traces.get(generation):
            trace.on_submit(decode_actor, submit, time.monotonic())

    def record_event(self, generation: Generation, actor: str, event: RequestEvent) -> None:
        """An event seems later by the time that its message took, as a token does."""
        at = max(time.monotonic() - event.age, generation.arrived)
        if isinstance(event, Scheduled) and generation.first_token is None:
            if generation not in self._scheduled:
                self.counts["prompts_run", "prefill" if event.on_prefill_actor else "decode"] += 1
            self._scheduled.setdefault(generation, at)
        if trace := self._traces.get(generation):
            trace.on_event(actor, event, at)

    def record_tokens(self, generation: Generation, count: int) -> None:
        if count == 0:
            return
        now = time.monotonic()
        if generation.last_token is None:
            generation.first_token = now
            self._observe("time_to_first_token", now - generation.arrived)
            self.counts["prompt_tokens", ""] += generation.request.prompt_length
        else:
            self._observe("inter_token_latency", gap := now - generation.last_token)
            generation.gaps += 1
            generation.long_gaps += bool(self.limits and gap > self.limits.target_seconds)
        generation.last_token = now
        self.counts["generation_tokens", ""] += count
        if self._traces and (trace := self._traces.get(generation)):
            trace.on_tokens(count, now)

    def record_finish(self, generation: Generation) -> None:
        now, reason = time.monotonic(), generation.output.finish_reason
        outcome = reason or ("error" if generation.error else "abort")
        latencies = _latencies(generation, self._scheduled.pop(generation, None), now)
        self.counts["request_success", outcome] += 1
        if trace := self._traces.pop(generation, None):
            trace.on_finish(outcome, latencies, now)
        if not reason:
            return
        generated, prompt = len(generation.output.token_ids), generation.output.prompt
        for name in latencies.keys() & _HISTOGRAMS:
            self._observe(_HISTOGRAMS[name], latencies[name])
        self._observe("request_prompt_tokens", generation.request.prompt_length, TOKEN_BUCKETS)
        self._observe("request_generation_tokens", generated, TOKEN_BUCKETS)
        self.counts["requests_by_latency", self._verdict(generation, latencies)] += 1
        self.counts["prompt_tokens_cached", ""] += prompt.cached_tokens
        if generated > 1 and (decoding := latencies.get("time_in_model_decode")) is not None:
            self._observe("request_time_per_output_token", decoding / (generated - 1))

    def record_replay(self, generation: Generation) -> None:
        self.counts["replays", ""] += 1
        if trace := self._traces.get(generation):
            trace.on_replay(time.monotonic())

    def record_non_finite(self) -> None:
        self.counts["non_finite_logits", ""] += 1

    def record_rejection(self) -> None:
        self.counts["admission_rejections", ""] += 1

    def _verdict(self, generation: Generation, latencies: dict[str, float]) -> str:
        """The limit on gaps is for a request's 99th percentile."""
        if self.limits and latencies.get("time_to_first_token", 0) > self.limits.ttft_seconds:
            return "late_first_token"
        return "long_gaps" if 100 * generation.long_gaps >= max(generation.gaps, 1) else "within"

    def _observe(self, name: str, value: float, edges: list[float] = SECONDS_BUCKETS) -> None:
        self.counts[name, bisect_left(edges, value)] += 1
        self.counts[name, "sum"] += value


def _latencies(generation: Generation, scheduled: float | None, now: float) -> dict[str, float]:
    """Those that the request got far enough to have, by vLLM's names. As there, only the first wait
    is time in the queue: a later one counts towards the phase that it interrupts."""
    arrived, first, last = generation.arrived, generation.first_token, generation.last_token
    intervals = {
        "e2e": (arrived, now),
        "time_to_first_token": (arrived, first),
        "time_in_queue": (arrived, scheduled),
        "time_in_model_prefill": (scheduled, first),
        "time_in_model_decode": (first, last),
        "time_in_model_inference": (scheduled, last),
    }
    return {
        name: end - start
        for name, (start, end) in intervals.items()
        if start is not None and end is not None
    }
