"""Writes the cluster's /metrics. A scrape reads what has been reported, and calls nobody.

The text is written here because prometheus_client is too slow for the loop that carries tokens.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import attrgetter
from typing import get_args

from tandem.cluster.common.messages import ROLES, ActorSnapshot, QueueStats, SleepState
from tandem.cluster.common.metric_counts import Counts, CountsBySource
from tandem.cluster.metrics.definitions import (
    ACTOR_COUNTERS,
    ACTOR_GAUGES,
    BLOCK_GAUGES,
    CLUSTER_WIDE_FOR_VLLM,
    COUNTERS,
    HISTOGRAMS,
    LABELLED_COUNTERS,
    SECONDS_BUCKETS,
    TOKEN_BUCKETS,
    TRANSFER_COUNTERS,
    VLLM_HISTOGRAMS,
)
from tandem.core.messages import ActorState, RoleName
from tandem.core.stats import TIERS
from tandem.core.step_budget import StepBudget

_FEW_ACTORS = 16  # up to so many, every scrape gets a new text
_LOOP_SHARE = 0.05  # the most that writing texts may take of the event loop, with more actors

Samples = Iterable[tuple[str, float]]  # labels, each after a comma, and a value


@dataclass(frozen=True)
class MetricsSnapshot:
    """What an ingress replica knows."""

    counts_by_source: CountsBySource
    counted: Sequence[ActorSnapshot]  # for counters: every replica has the same
    live: Sequence[ActorSnapshot]  # for gauges: the latest, and no controller is needed
    queued: QueueStats
    starting: Sequence[RoleName] = ()
    controller_silence: float = 0  # seconds
    sleep_state: SleepState | None = None
    limits: StepBudget | None = None  # once an actor has measured their defaults
    adapter_names: dict[str, str] = field(default_factory=dict)  # by digest


class Exposition:
    """Answers scrapes, at a bounded cost to the event loop however often they come."""

    def __init__(
        self,
        prefix: str,
        model_name: str,
        take_snapshot: Callable[[], MetricsSnapshot],
        max_loras: int = 0,
    ) -> None:
        self._writer = _Writer(prefix, model_name, max_loras)
        self._take_snapshot = take_snapshot
        self._lock = asyncio.Lock()
        self._text = b""
        self._cached_until = 0.0

    async def text(self) -> bytes:
        async with self._lock:
            if time.monotonic() < self._cached_until:
                return self._text
            began = time.thread_time()
            snapshot, parts, cost = self._take_snapshot(), [], 0.0
            is_large = len(snapshot.live) > _FEW_ACTORS
            for family in self._writer.families(snapshot):
                parts.append(family.encode())
                if is_large:
                    cost += time.thread_time() - began
                    await asyncio.sleep(0)  # lets tokens pass
                    began = time.thread_time()
            self._text = b"".join(parts)
            self._cached_until = time.monotonic() + cost / _LOOP_SHARE
            return self._text


def _escape(label: str) -> str:
    return label.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


class LineFormat:
    def __init__(self, prefix: str, model_name: str) -> None:
        self._prefix = prefix
        self._model = f'model_name="{_escape(model_name)}"'

    def header(self, name: str, text: str, kind: str) -> str:
        return f"# HELP {self._prefix}:{name} {text}\n# TYPE {self._prefix}:{name} {kind}\n"

    def lines(self, name: str, samples: Samples) -> str:
        start = f"{self._prefix}:{name}{{{self._model}"
        return "".join([f"{start}{labels}}} {value}\n" for labels, value in samples])


class _Writer(LineFormat):
    def __init__(self, prefix: str, model_name: str, max_loras: int) -> None:
        super().__init__(prefix, model_name)
        self._max_loras = max_loras
        self._is_vllm = prefix == "vllm"

    def families(self, snapshot: MetricsSnapshot) -> Iterator[str]:
        counts: Counts = defaultdict(float)
        for theirs in snapshot.counts_by_source.values():
            for key, count in theirs.items():
                counts[key] += count
        yield from self._totals(counts)
        yield from self._actor_states(snapshot)
        yield from self._sleep(snapshot.sleep_state)
        yield from self._limits(snapshot.limits)
        if self._max_loras:
            yield self._adapters(snapshot)
        if self._is_vllm:
            yield from self._as_one_engine(snapshot, counts)
        yield from self._actor_gauges(snapshot)
        yield from self._actor_counters(snapshot.counted)

    def _totals(self, counts: Counts) -> Iterator[str]:
        for name, text in COUNTERS.items():
            yield self._family(f"{name}_total", text, [("", counts[name, ""])])
        for name, (label, values, text) in LABELLED_COUNTERS.items():
            samples = [(f',{label}="{value}"', counts[name, value]) for value in values]
            yield self._family(f"{name}_total", text, samples)
        for name in HISTOGRAMS:
            yield self._histogram(name, name, counts)

    def _actor_states(self, snapshot: MetricsSnapshot) -> Iterator[str]:
        by_state: Counter[tuple[str, str]] = Counter(
            (role, "starting") for role in snapshot.starting
        )
        by_state.update((a.status.role, a.status.state) for a in snapshot.live if not a.info.group)
        samples = [
            (f',role="{role}",state="{state}"', by_state[role, state])
            for role in ROLES
            for state in ("starting", *get_args(ActorState))
        ]
        yield self._family("actors", "Actors by role and state.", samples)
        yield self._family(
            "controller_silence_seconds",
            "Time since the controller last answered.",
            [("", snapshot.controller_silence)],
        )

    def _sleep(self, sleep_state: SleepState | None) -> Iterator[str]:
        """The states are vLLM's."""
        now = "awake"
        if sleep_state and sleep_state.is_sleeping:
            now = "weights_offloaded" if sleep_state.keeps_actors else "discard_all"
        states = ("awake", "weights_offloaded", "discard_all")
        samples = [(f',sleep_state="{state}"', int(state == now)) for state in states]
        yield self._family("engine_sleep_state", "1 for the state that holds.", samples)
        version = sleep_state.version if sleep_state else 0
        yield self._family("weight_version", "Updates and wake-ups so far.", [("", version)])

    def _adapters(self, snapshot: MetricsSnapshot) -> str:
        """In vLLM's form, whose readers take the series with the latest time as its value."""
        names, stats = snapshot.adapter_names, [a.status.report.adapters for a in snapshot.live]
        labels = f',max_lora="{self._max_loras}"'
        for label, kind in ("running", "running"), ("waiting", "awaited"):
            own = {names[d] for each in stats for d in getattr(each, kind) if d in names}
            labels += f',{label}_lora_adapters="{_escape(",".join(sorted(own)))}"'
        return self._family("lora_requests_info", "The adapters in use.", [(labels, time.time())])

    def _limits(self, limits: StepBudget | None) -> Iterator[str]:
        seconds = {"itl": limits.target_seconds, "ttft": limits.ttft_seconds} if limits else {}
        samples = [(f',latency="{name}"', value) for name, value in seconds.items()]
        yield self._family("latency_target_seconds", "The limits, given or by default.", samples)

    def _as_one_engine(self, snapshot: MetricsSnapshot, counts: Counts) -> Iterator[str]:
        """Every routed request is on one decode actor, also while it waits at a prefill actor."""
        decodes = [a.status.report for a in snapshot.live if a.status.role == "decode"]
        at_prefill = sum(
            a.status.report.waiting for a in snapshot.live if a.status.role == "prefill"
        )
        running = max(sum(report.running for report in decodes) - at_prefill, 0)
        waiting = snapshot.queued.requests + at_prefill + sum(report.waiting for report in decodes)
        pools = [a.status.report.blocks for a in snapshot.live if a.serves("decode")]
        total = sum(pool.total for pool in pools)
        usage = sum(pool.used for pool in pools) / total if total else 1
        asked, found = counts["request_prompt_tokens", "sum"], counts["prompt_tokens_cached", ""]
        for name, text, value in (
            ("num_requests_running", "Requests that are being worked on.", running),
            ("num_requests_waiting", "Requests in any queue.", waiting),
            ("kv_cache_usage_perc", "The share of the decode pools in use, from 0 to 1.", usage),
            ("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", usage),
            ("prefix_cache_queries_total", "Prompt tokens of finished requests.", asked),
            ("prefix_cache_hits_total", "Of those, the ones that came from a cache.", found),
        ):
            yield self._family(name, text, [(',actor="cluster",role="cluster"', value)])
        if pools:
            size = snapshot.live[0].info.endpoint.fingerprint.block_size
            labels = f',block_size="{size}",num_gpu_blocks="{total}"'
            yield self._family("cache_config_info", "The decode pools together.", [(labels, 1)])
        for name, ours in VLLM_HISTOGRAMS.items():
            yield self._histogram(name, ours, counts)

    def _actor_gauges(self, snapshot: MetricsSnapshot) -> Iterator[str]:
        reports = [(_labels(actor), actor.status.report) for actor in snapshot.live]
        for name, (path, text) in ACTOR_GAUGES.items():
            read = attrgetter(path)
            yield self._by_actor(name, text, ((labels, read(r)) for labels, r in reports))
        queued = ',actor="ingress",role="ingress"', snapshot.queued.requests
        yield self._by_actor(
            "num_requests_waiting",
            "Requests that hold no blocks yet.",
            [queued, *((labels, r.waiting) for labels, r in reports)],
        )
        yield self._by_actor(
            "kv_cache_usage_perc",
            "The share of the KV pool in use, from 0 to 1.",
            ((labels, r.blocks.used / r.blocks.total) for labels, r in reports),
        )
        for name, (path, text) in BLOCK_GAUGES.items():
            samples = (
                (f'{labels},state="{state}"', attrgetter(f"{path}.{state}")(r))
                for labels, r in reports
                for state in ("free", "cached", "used")
            )
            yield self._by_actor(name, text, samples)

    def _actor_counters(self, actors: Sequence[ActorSnapshot]) -> Iterator[str]:
        reports = [(_labels(actor), actor.status.report) for actor in actors]
        for name, (path, text) in ACTOR_COUNTERS.items():
            read = attrgetter(path)
            yield self._by_actor(
                f"{name}_total", text, ((labels, read(r)) for labels, r in reports)
            )
        yield self._by_actor(
            "prefix_cache_tier_hits_total",
            "Prompt tokens found in the cache, by where they lay.",
            (
                (f'{labels},tier="{tier}"', report.counters.hits_in(tier))
                for labels, report in reports
                for tier in TIERS
            ),
        )
        for name, text in TRANSFER_COUNTERS.items():
            samples = (
                (f'{labels},transport="{transport}"', amount)
                for labels, report in reports
                for transport, amount in getattr(report, name).items()
            )
            yield self._by_actor(f"kv_{name}_total", text, samples)
        yield self._by_actor(
            "spec_decode_num_accepted_tokens_per_pos_total",
            "Accepted tokens by their place among a step's drafts, from 0.",
            (
                (f'{labels},position="{position}"', count)
                for labels, report in reports
                for position, count in enumerate(report.drafts.accepted_by_position or (0,))
            ),
        )
        busy = ((_labels(actor), actor.status.busy_seconds) for actor in actors)
        yield self._by_actor("busy_seconds_total", "Time in which the engine had work.", busy)

    def _by_actor(self, name: str, text: str, samples: Samples) -> str:
        is_taken = self._is_vllm and name in CLUSTER_WIDE_FOR_VLLM
        return self._family(f"actor_{name}" if is_taken else name, text, samples)

    def _family(self, name: str, text: str, samples: Samples) -> str:
        kind = "counter" if name.endswith("_total") else "gauge"
        return self.header(name, text, kind) + self.lines(name, samples)

    def _histogram(self, name: str, source: str, counts: Counts) -> str:
        edges = [*(SECONDS_BUCKETS if source.endswith("_seconds") else TOKEN_BUCKETS), "+Inf"]
        key = source.removesuffix("_seconds")
        below = list(accumulate(counts[key, bucket] for bucket in range(len(edges))))
        buckets = zip((f',le="{edge}"' for edge in edges), below, strict=True)
        return (
            self.header(name, HISTOGRAMS[source], "histogram")
            + self.lines(f"{name}_bucket", buckets)
            + self.lines(f"{name}_count", [("", below[-1])])
            + self.lines(f"{name}_sum", [("", counts[key, "sum"])])
        )


def _labels(actor: ActorSnapshot) -> str:
    return f',actor="{actor.id}",role="{actor.status.role}"'
