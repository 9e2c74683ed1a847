"""What /metrics says of made-up clusters."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tandem.cluster.common.errors import Unavailable
from tandem.cluster.common.messages import ClusterState, QueueStats
from tandem.cluster.ingress import cluster_client, request_stats
from tandem.cluster.ingress.generation import Generation
from tandem.cluster.metrics import exposition
from tandem.cluster.metrics.exposition import Exposition, MetricsSnapshot
from tandem.core.config import ServeConfig
from tandem.core.output_tokens import PromptReport, Tokens
from tandem.core.request import RequestLimits
from tandem.core.request_events import Scheduled
from tandem.core.sampling_params import SamplingParams
from tests.cluster.snapshots import actor_snapshot
from tests.helpers.step_costs import BUDGET


def scrape(actors=(), prefix="tandem", model="m", counts_by_source=None, **fields):
    """Gives a function that lists the values of the series with a name and labels."""
    view = MetricsSnapshot(
        counts_by_source or {}, actors, actors, **{"queued": QueueStats()} | fields
    )
    text = asyncio.run(Exposition(prefix, model, lambda: view).text()).decode()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert len({(s.name, *s.labels.items()) for s in samples}) == len(samples)
    assert {(s.name.split(":")[0], s.labels["model_name"]) for s in samples} == {(prefix, model)}
    return lambda name, **labels: [
        s.value
        for s in samples
        if s.name == f"{prefix}:{name}" and labels.items() <= s.labels.items()
    ]


def test_event_counters_start_at_zero_whatever_the_model_is_called():
    values = scrape([actor_snapshot("d")], prefix="own", model='a "b"\\c\nd')
    for name in ("replays", "actors_lost", "migrations", "spec_decode_num_accepted_tokens_per_pos"):
        assert values(f"{name}_total") == [0]
    assert values("controller_decisions_total") == [0] * 6


def test_actors_and_blocks_are_counted_by_state():
    actors = [
        actor_snapshot("a", used=30),
        actor_snapshot("b"),
        actor_snapshot("c", state="draining"),
    ]
    values = scrape(actors, starting=["prefill"])
    assert values("actors", role="decode") == [0, 2, 0, 1, 0]
    assert values("actors", role="prefill", state="starting") == [1]
    assert [values("kv_blocks", actor="a", state=s) for s in ("free", "used")] == [[70], [30]]


def test_under_vllms_prefix_a_gateway_finds_one_series_that_counts_each_request_once():
    actors = [
        actor_snapshot("p", "prefill", running=1, waiting=2, used=99),
        actor_snapshot("a", running=5, waiting=1, used=80),
        actor_snapshot("b", running=4, used=20),
        actor_snapshot("c", state="draining", running=1),
    ]
    values = scrape(actors, "vllm", queued=QueueStats(4, 400))
    assert values("num_requests_running") == [8] and values("num_requests_waiting") == [7]
    assert values("kv_cache_usage_perc") == values("gpu_cache_usage_perc") == [0.5]
    assert values("cache_config_info", block_size="16", num_gpu_blocks="200") == [1]
    assert values("actor_num_requests_running") == [1, 5, 4, 1]
    assert scrape(actors[:1], "vllm")("kv_cache_usage_perc") == [1]


def test_a_finished_request_is_in_the_histograms_of_vllms_dashboard(monkeypatch):
    request = RequestLimits(10, frozenset(), 99, 99).make_request([1] * 20, SamplingParams())
    generation, counter = Generation(request, None), request_stats.RequestStats()
    generation.arrived, times = 0, iter([1, 4, 5])
    monkeypatch.setattr(request_stats, "time", SimpleNamespace(monotonic=lambda: next(times)))
    first = Tokens("r", 0, [1], [0], None, prompt=PromptReport(cached_tokens=16))
    for tokens in (first, Tokens("r", 1, [2, 3], [0, 0], "length")):
        counter.record_tokens(generation, generation.receive(tokens))
    asyncio.run(generation.advance())
    counter.record_finish(generation)

    values = scrape(
        prefix="vllm", counts_by_source={"one": counter.counts, "another": counter.counts}
    )
    for name, each in {
        "time_to_first_token_seconds_sum": 1,
        "inter_token_latency_seconds_sum": 3,
        "e2e_request_latency_seconds_sum": 5,
        "request_decode_time_seconds_sum": 3,
        "request_time_per_output_token_seconds_sum": 1.5,
        "request_max_num_generation_tokens_sum": 3,
        "prefix_cache_queries_total": 20,
        "prefix_cache_hits_total": 16,
    }.items():
        assert values(name) == [2 * each], name
    assert [values("request_prompt_tokens_bucket", le=le) for le in ("10.0", "20.0")] == [[0], [2]]


@pytest.mark.parametrize(("actors", "expected"), [(3, 11), (64, 2)])
def test_a_large_clusters_text_is_reused_for_a_while(monkeypatch, actors, expected):
    snapshots, snapshots_taken, cpu = (
        [actor_snapshot(str(i)) for i in range(actors)],
        [],
        iter(range(10**6)),
    )
    clock = SimpleNamespace(monotonic=lambda: 0, thread_time=lambda: next(cpu))
    monkeypatch.setattr(exposition, "time", clock)

    async def scrapes():
        view = MetricsSnapshot({}, snapshots, snapshots, QueueStats())
        metrics = Exposition("tandem", "m", lambda: snapshots_taken.append(1) or view)
        assert len(set(await asyncio.gather(*(metrics.text() for _ in range(10))))) == 1
        clock.monotonic = lambda: 10**6
        await metrics.text()

    asyncio.run(scrapes())
    assert len(snapshots_taken) == expected


def test_a_replica_gives_no_count_that_falls_and_no_gauge_that_is_stale(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(cluster_client, "time", clock)
    cluster_state = ClusterState(
        [], True, None, {"dead replica": {("replays", ""): 7}}, QueueStats(5, 50)
    )

    async def scenario():
        replies, asked = asyncio.Queue(), asyncio.Semaphore(0)
        config = ServeConfig(model="m", api_server_count=2)
        replica = cluster_client.ClusterClient(
            config, 100, lambda *_: asked.release() or replies.get()
        )
        await asked.acquire()
        with pytest.raises(Unavailable):  # zeros would look like a restart of the whole cluster
            replica.view()
        for answer in (
            cluster_state,
            replace(cluster_state, counts_by_source={}),
        ):  # the second is a new controller's
            replies.put_nowait(answer)
            await asked.acquire()
            view = replica.view()
            assert (view.counts_by_source["dead replica"], view.queued.requests) == (
                {("replays", ""): 7},
                5,
            )

        clock.monotonic, actor = lambda: 60, actor_snapshot("d", running=3)
        replica.router.add(actor.info, actor.status)
        view = replica.view()
        assert (view.controller_silence, view.queued.requests) == (60, 0)
        assert (view.live, view.counted) == ([actor], [])
        await replica._tasks.cancel()

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("first", "long_gaps", "gaps", "outcome"),
    [
        (1, 0, 0, "within"),
        (1, 1, 101, "within"),
        (1, 1, 100, "long_gaps"),
        (1, 2, 150, "long_gaps"),
        (1.1, 1, 1, "late_first_token"),
    ],
)
def test_a_request_counts_by_its_first_token_its_p99_gap_and_where_its_prompt_ran(
    monkeypatch, first, long_gaps, gaps, outcome
):
    request = RequestLimits(10, frozenset(), 999, 999).make_request([1], SamplingParams())
    generation, stats, clock = Generation(request, None), request_stats.RequestStats(), [0.0]
    monkeypatch.setattr(request_stats, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    generation.arrived = 0
    stats.adopt_limits(BUDGET)
    for _copy in range(2):
        stats.record_event(generation, "p", Scheduled("r", on_prefill_actor=True))
    for index, wait in enumerate([first, *[0.051] * long_gaps, *[0.049] * (gaps - long_gaps)]):
        clock[0] += wait
        tokens = Tokens("r", index, [1], [0], "length" if index == gaps else None)
        stats.record_tokens(generation, generation.receive(tokens))
        asyncio.run(generation.advance())
    stats.record_finish(generation)

    values = scrape(counts_by_source={"one": stats.counts})
    assert values("requests_by_latency_total", outcome=outcome) == [1]
    assert sum(values("requests_by_latency_total")) == sum(values("prompts_run_total")) == 1
    assert values("prompts_run_total", role="prefill") == [1]
