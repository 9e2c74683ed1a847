"""The cluster's Prometheus metrics. A scrape reads the actors' latest reports and calls nobody."""

import time
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tandem.cluster.generation import Generation
from tandem.cluster.router import Load

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_ACTOR_COUNTERS = {  # metric: (field of Counters, help)
    "prefill_tokens": ("prefill_tokens", "Prompt tokens that this actor computed."),
    "prefix_cache_queries": ("prefix_cache_queries", "Prompt tokens looked up in the cache."),
    "prefix_cache_hits": ("prefix_cache_hits", "Prompt tokens found in the cache."),
    "num_preemptions": ("preemptions", "Requests that gave up their blocks for a while."),
    "handoffs": ("handoffs", "Requests taken over from a prefill actor."),
    "handoff_failures": ("handoff_failures", "Hand-offs replaced by local prefill."),
}
_DRAFT_COUNTERS = {  # field of DraftCounts: help
    "drafts": "Steps of a request in which it had drafts.",
    "draft_tokens": "Tokens drafted.",
    "accepted_tokens": "Drafted tokens that saved a step.",
}


class Metrics:
    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"tandem:{name}", text, ["model_name", *labels], registry=self._registry)

        def seconds(name: str, text: str) -> Histogram:
            family = Histogram(
                f"tandem:{name}_seconds",
                text,
                ["model_name"],
                registry=self._registry,
                buckets=_SECONDS,
            )
            return family.labels(model_name)

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens served.").labels(model_name)
        self._tokens = counter("generation_tokens", "Tokens generated.").labels(model_name)
        self._replays = counter("replays", "Requests resumed from their tokens.").labels(model_name)
        ended = counter("request_success", "Requests that have ended.", "finished_reason")
        self._ended = {why: ended.labels(model_name, why) for why in ("stop", "length", "abort")}
        self._first_token = seconds("time_to_first_token", "From tokenized prompt to first token.")
        self._between_tokens = seconds("inter_token_latency", "Between a request's steps.")
        self._latency = seconds("e2e_request_latency", "From tokenized prompt to last token.")

    def tokens_came(self, generation: Generation, count: int) -> None:
        if count == 0:
            return
        now = time.monotonic()
        if generation.last_token is None:
            self._first_token.observe(now - generation.arrived)
            self._prompt_tokens.inc(generation.request.prompt_length)
        else:
            self._between_tokens.observe(now - generation.last_token)
        generation.last_token = now
        self._tokens.inc(count)

    def request_ended(self, generation: Generation) -> None:
        reason = generation.output.finish_reason
        self._ended[reason or "abort"].inc()
        if reason:
            self._latency.observe(time.monotonic() - generation.arrived)

    def replayed(self) -> None:
        self._replays.inc()

    def render(self, loads: Mapping[str, Load]) -> bytes:
        return generate_latest(self._registry) + generate_latest(_Actors(self._model_name, loads))


class _Actors(Collector):
    def __init__(self, model_name: str, loads: Mapping[str, Load]) -> None:
        self._reports = [([model_name, i, load.role], load.report) for i, load in loads.items()]

    def collect(self) -> Iterator[Metric]:
        names = ["model_name", "actor", "role"]
        running, waiting, usage = (
            GaugeMetricFamily(f"tandem:{name}", text, labels=names)
            for name, text in (
                ("num_requests_running", "Requests that hold blocks."),
                ("num_requests_waiting", "Requests that wait for blocks."),
                ("kv_cache_usage_perc", "The share of the KV pool in use, from 0 to 1."),
            )
        )
        received = CounterMetricFamily(
            "tandem:kv_transfer_bytes", "Bytes of KV blocks received.", labels=[*names, "transport"]
        )
        for labels, report in self._reports:
            running.add_metric(labels, report.running)
            waiting.add_metric(labels, report.waiting)
            usage.add_metric(labels, report.blocks.used / report.blocks.total)
            for transport, size in report.transfer_bytes.items():
                received.add_metric([*labels, transport], size)
        yield from (running, waiting, usage, received)

        for name, (field, text) in _ACTOR_COUNTERS.items():
            family = CounterMetricFamily(f"tandem:{name}", text, labels=names)
            for labels, report in self._reports:
                family.add_metric(labels, getattr(report.counters, field))
            yield family
        yield from self._speculation(names)

    def _speculation(self, names: list[str]) -> Iterator[Metric]:
        for field, text in _DRAFT_COUNTERS.items():
            family = CounterMetricFamily(f"tandem:spec_decode_num_{field}", text, labels=names)
            for labels, report in self._reports:
                family.add_metric(labels, getattr(report.drafts, field))
            yield family
        family = CounterMetricFamily(
            "tandem:spec_decode_num_accepted_tokens_per_pos",
            "Accepted tokens by their place among a step's drafts, from 0.",
            labels=[*names, "position"],
        )
        for labels, report in self._reports:
            for position, count in enumerate(report.drafts.accepted_by_position):
                family.add_metric([*labels, str(position)], count)
        yield family
