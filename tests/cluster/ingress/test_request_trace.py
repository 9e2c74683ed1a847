"""Phases, in histograms and in spans, from the real roles and dispatcher on a simulated clock."""

import asyncio
import random
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tandem.cluster.ingress import generation as generation_module
from tandem.cluster.ingress import request_stats
from tandem.cluster.ingress.request_trace import HTTP_TRACE, MAX_TRACED_CHOICES, HttpTrace
from tandem.core.messages import Drain
from tandem.engine.batch_limits import BatchLimits
from tests.cluster.simulation import simulated_cluster
from tests.cluster.simulation.fake_engine import fake_engine
from tests.cluster.simulation.simulated_cluster import INGRESS, SimulatedCluster
from tests.cluster.simulation.test_random_faults import run_history
from tests.cluster.simulation.test_scenarios import make_request

STEP_TOKENS = 64


@pytest.fixture
def traces(monkeypatch):
    """A function that takes the spans so far. Each actor's clock is off by days."""
    clusters, rng = [], random.Random(0)
    start, core = SimulatedCluster.__init__, simulated_cluster.WorkerCore

    def start_and_note(cluster, *arguments, **flags):
        clusters[:] = [cluster]
        start(cluster, *arguments, **flags)

    def skewed_core(*arguments):
        skew = rng.randrange(-(10**6), 10**6)
        return core(*arguments[:-1], lambda: arguments[-1]() + skew)

    monkeypatch.setattr(SimulatedCluster, "__init__", start_and_note)
    monkeypatch.setattr(simulated_cluster, "WorkerCore", skewed_core)
    for module in (request_stats, generation_module):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clusters[0].now))

    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("test")
    token = HTTP_TRACE.set(HttpTrace(tracer, tracer.start_span("POST"), "model", epoch=0))

    def take():
        spans = exporter.get_finished_spans()
        exporter.clear()
        HTTP_TRACE.get().choices = 0
        roots = [span for span in spans if span.name == "llm_request"]
        return [(r, [s for s in spans if s.parent.span_id == r.context.span_id]) for r in roots]

    yield take
    HTTP_TRACE.reset(token)


class TimedCluster(SimulatedCluster):
    """A step takes a second, and a message no time unless its link is held."""

    def __init__(self, blocks=200, **flags):
        rng, self.held = random.Random(0), set()

        def make_engine():
            engine = fake_engine(BatchLimits(8, 800, STEP_TOKENS, 4), blocks, rng, 1, overlap=False)
            step = engine.step

            def timed_step():
                generated = step()
                self.now += generated is not None
                return generated

            engine.step = timed_step
            return engine

        super().__init__(rng, make_engine, block_size=4, rebalance=False, **flags)

    def run_events(self, count=1):
        for actor in list(self.actors.values()):
            actor.step()
            while self.deliver_one():
                pass

    def deliver_one(self):
        for actor in self.actors.values():
            while actor.jobs:
                actor.jobs.popleft()()
        link = next((link for link in self.links if link not in self.held), None)
        return link and (self.deliver(*link) or True)

    def finish(self, *generations):
        self.run_until(lambda: all(generation.finish_reason for generation in generations))
        for generation in generations:
            while not generation.output.finish_reason:
                asyncio.run(generation.advance())
            self.hang_up(generation)

    def seconds(self):
        names = ("queue", "prefill", "decode", "inference")
        return [self.stats.counts[f"request_{name}_time", "sum"] for name in names]


def is_transfer(span):
    return "tandem.kv_bytes" in span.attributes


def phases(spans):
    return [(s.name, (s.end_time - s.start_time) / 1e9) for s in spans if not is_transfer(s)]


def actors(spans):
    return [span.attributes.get("tandem.actor") for span in spans if not is_transfer(span)]


@pytest.mark.parametrize("prefill", [0, 1])
def test_a_request_waits_until_an_engine_runs_its_prompt(traces, prefill):
    cluster = TimedCluster(prefill=prefill)
    decode, *others = cluster.actors
    cluster.held = {(decode, others[0]) if prefill else (INGRESS, decode)}
    generation = cluster.submit(make_request(3 * STEP_TOKENS, max_tokens=10))
    cluster.run_events()
    cluster.run_events()
    cluster.now += 5
    cluster.held = set()
    cluster.finish(generation)
    assert cluster.seconds() == [5, 3, 9, 12]
    [(root, spans)] = traces()
    assert phases(spans) == [("wait", 5), ("prefill", 3), ("decode", 9)]
    assert actors(spans) == [decode, [decode, *others][prefill], decode]
    assert root.attributes["gen_ai.latency.time_in_model_inference"] == 12
    handoffs = [(s.name, s.end_time - s.start_time) for s in filter(is_transfer, spans)]
    assert handoffs == [("hand-off", 2e9)] * prefill  # from the end of the first chunk


@pytest.mark.parametrize("max_tokens", [1, 10])
def test_the_prefill_time_is_known_if_the_decode_actors_first_token_comes_first(traces, max_tokens):
    cluster = TimedCluster()
    _, prefill = cluster.actors
    cluster.held = {(prefill, INGRESS)}
    cluster.finish(cluster.submit(make_request(3 * STEP_TOKENS, max_tokens)))
    assert cluster.seconds() == [0, 3, max_tokens - 1, max_tokens + 2]
    [(_, spans)] = traces()
    assert actors(spans)[1] == prefill


def test_a_preemption_counts_as_decode_time_and_not_as_time_in_the_queue(traces):
    cluster = TimedCluster(blocks=30, prefill=0)
    cluster.finish(*(cluster.submit(make_request(20, 60, first)) for first in (1, 2)))
    [(root, spans)] = [trace for trace in traces() if len(trace[1]) > 3]
    names, seconds = zip(*phases(spans), strict=True)
    assert names == ("wait", "prefill", "decode", "preemption", "prefill", "decode")
    assert seconds[3] > 10 and cluster.seconds()[:2] == [0, 2]
    assert root.attributes["gen_ai.latency.time_in_model_decode"] == sum(seconds[2:])


@pytest.mark.parametrize("tokens_before", [0, 5])
def test_a_replay_counts_towards_the_phase_that_it_interrupts(traces, tokens_before):
    cluster = TimedCluster(prefill=0, decode=2)
    generation = cluster.submit(make_request(2 * STEP_TOKENS - 5, max_tokens=10))
    length = generation.length + tokens_before
    cluster.run_until(lambda: cluster.stats._scheduled and generation.length == length)
    [lost] = [name for name, actor in cluster.actors.items() if actor.scheduler.running]
    cluster.now += 8
    cluster.kill(lost)
    cluster.finish(generation)
    [(_, spans)], [other] = traces(), cluster.actors
    if tokens_before:
        assert cluster.seconds() == [0, 2, 18, 20]
        assert phases(spans)[2:] == [("decode", 4), ("replay", 8), ("prefill", 2), ("decode", 4)]
    else:
        assert cluster.seconds() == [0, 11, 9, 20]
    assert actors(spans)[-4:] == [lost, other, other, other]
    assert spans[-3].attributes["tandem.source_actor"] == lost


def test_a_failed_hand_off_says_why_and_the_decode_actor_runs_the_prompt(traces):
    cluster = TimedCluster()
    decode, prefill = cluster.actors
    generation = cluster.submit(make_request(3 * STEP_TOKENS, max_tokens=10))
    cluster.run_until(lambda: cluster.stats._scheduled)
    cluster.kill(prefill)
    cluster.finish(generation)
    [(root, spans)] = traces()
    assert [name for name, _ in phases(spans)] == ["wait", "prefill", "wait", "prefill", "decode"]
    assert actors(spans) == [decode, prefill, decode, decode, decode]
    [handoff] = filter(is_transfer, spans)
    assert handoff.status.description == "it is gone" and root.status.is_ok


def test_a_waiting_request_migrates_with_no_transfer(traces):
    cluster = TimedCluster(blocks=30, prefill=0, decode=2)
    cluster.start_seconds = float("inf")
    generations = [cluster.submit(make_request(80, 20, first)) for first in (1, 2, 3)]
    cluster.run_until(lambda: all(a.scheduler.running for a in cluster.actors.values()))
    [full] = [name for name, actor in cluster.actors.items() if actor.scheduler.waiting]
    cluster.send("controller", full, Drain())
    cluster.finish(*generations)
    names = [[name for name, _ in phases(spans)] for _, spans in traces()]
    assert ["wait", "migration", "prefill", "decode"] in names


def test_a_request_that_is_aborted_in_its_prefill_shows_that_phase(traces):
    cluster = TimedCluster(prefill=0)
    generation = cluster.submit(make_request(5 * STEP_TOKENS))
    cluster.run_until(lambda: cluster.now >= generation.arrived + 2)
    cluster.hang_up(generation)
    [(root, spans)] = traces()
    assert phases(spans) == [("wait", 0), ("prefill", 2)] and cluster.seconds() == [0] * 4
    assert root.attributes["gen_ai.response.finish_reasons"] == ("abort",) and root.status.is_ok
    assert not cluster.stats._scheduled and not cluster.stats._traces


def test_a_request_of_very_many_choices_makes_a_bounded_number_of_spans(traces):
    cluster = TimedCluster()
    for generation in [cluster.submit(make_request()) for _ in range(3 * MAX_TRACED_CHOICES)]:
        cluster.hang_up(generation)
    assert len(traces()) == MAX_TRACED_CHOICES


def test_through_random_faults_the_phases_follow_one_another_and_add_up(traces):
    seen = Counter()
    for seed in range(60):
        run_history(seed)
        for root, spans in (found := traces()):
            seen.update((span.name, span.status.is_ok) for span in [root, *spans])
            assert all(
                root.start_time <= s.start_time <= s.end_time <= root.end_time for s in spans
            )
            in_turn = [span for span in spans if not is_transfer(span)]
            assert (in_turn[0].name, in_turn[0].start_time) == ("wait", root.start_time)
            assert all(a.end_time == b.start_time for a, b in pairwise(in_turn))
            latency = {name.split(".")[-1]: value for name, value in root.attributes.items()}
            if "time_to_first_token" in latency:
                queue, prefill = latency["time_in_queue"], latency["time_in_model_prefill"]
                assert min(queue, prefill) >= 0
                assert queue + prefill == latency["time_to_first_token"]
        assert len(found) == 8, seed
    names = ("hand-off", "migration", "preemption", "replay")
    assert min(seen[name, True] for name in names) >= 3 and seen["hand-off", False] >= 3, seen
