"""The cluster's Prometheus metrics. A scrape reads what has been reported, and calls nobody."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tandem.cluster.policy.terms import KINDS, Held, Seen
from tandem.cluster.totals import SECONDS, Counts, Ledger

_COUNTERS = {
    "prompt_tokens": "Prompt tokens served.",
    "generation_tokens": "Tokens generated.",
    "replays": "Requests resumed from their tokens.",
    "admission_rejections": "Requests refused with 429.",
    "actors_lost": "Actors that died or fell silent.",
}
_LABELLED_COUNTERS = {  # metric: (label, its values, help)
    "request_success": (
        "finished_reason",
        ("stop", "length", "abort", "error"),
        "Requests that ended.",
    ),
    "controller_decisions": ("kind", KINDS, "What the controller has decided."),
}
_HISTOGRAMS = {
    "time_to_first_token": "From tokenized prompt to first token.",
    "inter_token_latency": "Between a request's steps.",
    "e2e_request_latency": "From tokenized prompt to last token.",
}
_ACTOR_COUNTERS = {  # metric: (field of Counters, help)
    "prefill_tokens": ("prefill_tokens", "Prompt tokens that this actor computed."),
    "prefix_cache_queries": ("prefix_cache_queries", "Prompt tokens looked up in the cache."),
    "prefix_cache_hits": ("prefix_cache_hits", "Prompt tokens found in the cache."),
    "num_preemptions": ("preemptions", "Requests that gave up their blocks for a while."),
    "handoffs": ("handoffs", "Requests taken over from a prefill actor."),
    "handoff_failures": ("handoff_failures", "Hand-offs replaced by local prefill."),
    "migrations": ("migrations", "Running requests taken over from another decode actor."),
}
_DRAFT_COUNTERS = {  # field of DraftCounts: help
    "drafts": "Steps of a request in which it had drafts.",
    "draft_tokens": "Tokens drafted.",
    "accepted_tokens": "Drafted tokens that saved a step.",
}


def render(
    prefix: str, model_name: str, ledger: Ledger, actors: Sequence[Seen], held: Held
) -> bytes:
    return generate_latest(_Totals(model_name, ledger)) + generate_latest(
        _Actors(model_name, actors, held)
    )


class _Totals(Collector):
    def __init__(self, model_name: str, ledger: Ledger) -> None:
        self._model = model_name
        self._counts: Counts = defaultdict(float)
        for counts in ledger.values():
            for key, count in counts.items():
                self._counts[key] += count

    def collect(self) -> Iterator[Metric]:
        model, counts = self._model, self._counts
        for name, text in _COUNTERS.items():
            family = CounterMetricFamily(f"tandem:{name}", text, labels=["model_name"])
            family.add_metric([model], counts[name, ""])
            yield family
        for name, (label, values, text) in _LABELLED_COUNTERS.items():
            family = CounterMetricFamily(f"tandem:{name}", text, labels=["model_name", label])
            for value in values:
                family.add_metric([model, value], counts[name, value])
            yield family
        for name, text in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"tandem:{name}_seconds", text, labels=["model_name"])
            edges = [*map(str, SECONDS), "+Inf"]
            below = accumulate(counts[name, bucket] for bucket in range(len(edges)))
            histogram.add_metric([model], list(zip(edges, below, strict=True)), counts[name, "sum"])
            yield histogram


class _Actors(Collector):
    def __init__(self, model_name: str, actors: Sequence[Seen], held: Held) -> None:
        self._reports = [([model_name, a.id, a.status.role], a.status.report) for a in actors]
        self._held = [model_name, "ingress", "ingress"], held.requests

    def collect(self) -> Iterator[Metric]:
        names = ["model_name", "actor", "role"]
        running, waiting, usage = (
            GaugeMetricFamily(f"tandem:{name}", text, labels=names)
            for name, text in (
                ("num_requests_running", "Requests that hold blocks."),
                ("num_requests_waiting", "Requests that hold no blocks yet."),
                ("kv_cache_usage_perc", "The share of the KV pool in use, from 0 to 1."),
            )
        )
        received = CounterMetricFamily(
            "tandem:kv_transfer_bytes", "Bytes of KV blocks received.", labels=[*names, "transport"]
        )
        waiting.add_metric(*self._held)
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
