"""The simulator, on round costs whose results can be worked out by hand, and against real runs."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import simulator
from benchmarks.simulator.measurements import Measurements, shapes_of
from benchmarks.simulator.replay import compare
from benchmarks.simulator.traffic import CHAT, DOCUMENTS, WRITING, Mix, Shifting, Trace
from tandem.commands.plan.simulator.experiment import Experiment, Limits, Setup
from tandem.commands.plan.simulator.hardware import GpuProfile, Hardware
from tandem.commands.plan.simulator.rate_search import Candidate, RateSearch
from tandem.commands.plan.simulator.workload import Arrival, Turn
from tandem.core.step_costs import StepCostModel

STEP, TOKEN, MESSAGE = 0.01, 2e-5, 0.001  # seconds for any step, for each token, and for a message
SIZES = (1, *range(128, 8193, 128))
COSTS = StepCostModel(SIZES, tuple(STEP + TOKEN * size for size in SIZES), 0, 0, 0, 0)
PROFILE = GpuProfile(COSTS, pool_tokens=400_000, block_size=16, token_bytes=100_000, max_rows=64)
LIMITS = Limits(first_token=1, gap=0.05)
COLOCATED, WHOLE_CHUNKS = Setup(), Setup(chunk=8192)
SPLIT, DEFAULT_ROLES = Setup(0.5, min_prefill=1), Setup(0.5)
MEASURED = Measurements.load(Path(simulator.__file__).with_name("h100.json"))


def hardware(**changes):
    profile = replace(PROFILE, **changes)
    return Hardware(profile, message_seconds=MESSAGE, step_noise=0, stream_noise_seconds=0)


def simulate(setup, *requests, **changes):
    """Each request is its time and the fields of a Turn."""
    cluster = setup.cluster(hardware(**changes), 2 if setup.prefill_share else 1, LIMITS)
    served = cluster.serve(Arrival(at, [Turn(*turn)]) for at, *turn in requests)
    return sorted(served, key=lambda request: request.at)


@pytest.mark.parametrize(("setup", "chunks"), [(COLOCATED, 1), (Setup(chunk=512), 4)])
def test_a_lone_request_takes_its_chunks_and_then_a_step_for_each_token(setup, chunks):
    [request] = simulate(setup, (1, 2000, 101))
    assert request.first == pytest.approx(1 + 2 * MESSAGE + chunks * STEP + 2000 * TOKEN)
    assert request.end - request.first == pytest.approx(100 * (STEP + TOKEN))


def test_a_hand_off_delays_the_second_token_by_the_copy():
    [request] = simulate(SPLIT, (1, 2000, 101))
    copy = 2 * MESSAGE + 2000 * PROFILE.token_bytes / hardware().link_bytes_per_second
    assert request.end - request.first == pytest.approx(copy + 100 * (STEP + TOKEN), abs=1e-5)


@pytest.mark.parametrize(
    ("setup", "stall", "long_gaps"),
    [(WHOLE_CHUNKS, 8000 * TOKEN, 1), (COLOCATED, 8000 * TOKEN, 0), (SPLIT, 0, 0)],
)
def test_a_long_prompt_delays_a_colocated_stream_at_once_or_a_little_at_a_time(
    setup, stall, long_gaps
):
    [alone] = simulate(setup, (0, 100, 200))
    stream, _ = simulate(setup, (0, 100, 200), (1, 8000, 2))
    assert stream.end - alone.end == pytest.approx(stall + TOKEN)
    assert stream.long_gaps == long_gaps


def test_a_prompt_does_not_run_until_a_decode_actor_has_a_row_for_it():
    first, second = simulate(SPLIT, (0, 100, 200), (0.1, 100, 2), max_rows=1)
    assert first.end < second.first < first.end + 3 * STEP


@pytest.mark.parametrize(("pool_tokens", "computed"), [(400_000, 5121 - 4096), (6000, 5121 - 768)])
def test_a_cached_prefix_is_not_computed_again_unless_it_was_evicted(pool_tokens, computed):
    turns = (0, 4097, 2, range(16)), (1, 5000, 2, range(100, 119)), (2, 5121, 2, range(20))
    *_, again = simulate(COLOCATED, *turns, pool_tokens=pool_tokens)
    assert again.first - again.at == pytest.approx(2 * MESSAGE + STEP + computed * TOKEN)


@pytest.mark.parametrize("setup", [SPLIT, DEFAULT_ROLES])
def test_every_request_ends_once_and_no_block_is_lost_in_overload(setup):
    trace = list(Shifting([WRITING, DOCUMENTS, WRITING]).arrivals(30, 60))
    cluster = setup.cluster(hardware(pool_tokens=30_000), 6, LIMITS)
    requests = list(cluster.serve(trace))
    served = sorted(Arrival(r.at, [Turn(r.prompt, r.generated)]) for r in requests)
    assert served == trace
    assert all(request.end - request.first >= (request.output - 2) * STEP for request in requests)
    cluster.events.run_until(cluster.events.now + 1)
    loads = cluster.ingress.router.loads.values()
    reports = [load.status.report for load in loads]
    assert cluster.switches and sum(report.counters.preemptions for report in reports)
    assert not any(report.running or report.waiting or report.blocks.used for report in reports)
    assert not any(load.backlog for load in loads)


def prefill_actors(cluster, arrivals, times):
    counts, serving = [], cluster.ingress.router.serving
    for when in times:
        cluster.events.add(when, lambda: counts.append(len(serving["prefill"])))
    requests = list(cluster.serve(arrivals))
    cluster.events.run_until(max(*times, cluster.events.now))
    return counts, requests


def test_with_a_prefill_actor_at_all_times_the_controller_follows_a_shift():
    arrivals = Shifting([WRITING, DOCUMENTS]).arrivals(40, 80)
    (writing, documents), _ = prefill_actors(
        SPLIT.cluster(hardware(), 8, LIMITS), arrivals, (39, 79)
    )
    assert writing <= 2 and documents >= 4


def test_the_default_roles_ride_out_the_shift_from_long_answers_to_long_prompts():
    def within(setup):
        workload = Shifting([WRITING, DOCUMENTS])
        return Experiment(shapes_of(MEASURED)["8b"], 4, workload, LIMITS, 40).run(setup, 36).within

    assert within(DEFAULT_ROLES) > 0.95 and within(SPLIT) < 0.9


def test_the_prefill_role_comes_where_it_pays_and_goes_where_it_does_not():
    shape, limits = shapes_of(MEASURED)["70b"], Limits(10, 0.03)
    arrivals = list(Shifting([Mix(12_000, 200)]).arrivals(0.5, 200))
    split, colocated = (
        prefill_actors(setup.cluster(shape, 2, limits), arrivals, (190, 300))
        for setup in (DEFAULT_ROLES, COLOCATED)
    )
    assert split[0] == [1, 0]
    within = [sum(map(limits.are_met_by, requests)) for _, requests in (split, colocated)]
    assert within[0] > 0.9 * len(arrivals) and within[1] < 0.7 * len(arrivals)

    cluster = DEFAULT_ROLES.cluster(shapes_of(MEASURED)["8b"], 4, LIMITS)
    assert prefill_actors(cluster, Shifting([CHAT]).arrivals(50, 20), (19, 19))[0] == [0, 0]


def test_a_split_sustains_no_more_than_its_prefill_actor_can_compute():
    experiment = Experiment(hardware(max_rows=256), 2, Shifting([DOCUMENTS]), LIMITS, 100)
    max_rate = 1 / (DOCUMENTS.prompt * TOKEN)
    assert experiment.run(SPLIT, 0.5 * max_rate).within > 0.9
    assert experiment.run(SPLIT, 1.1 * max_rate).within < 0.9


@pytest.mark.parametrize("guess", [150, -200, 0])
def test_the_search_finds_the_peak_from_either_side(guess):
    search = RateSearch(
        lambda c: c.rate_per_gpu <= {None: 5, 64: 0, 512: 9, 1024: 7}[c.setup.chunk]
    )
    first = search.highest(Candidate(COLOCATED, guess), 8)
    best = search.best(first, [Setup(chunk=chunk) for chunk in (64, 512, 1024)])
    assert 5 / 1.02 < first.rate_per_gpu <= 5
    assert best.setup.chunk == 512 and 9 / 1.02 < best.rate_per_gpu <= 9
    assert search.highest(Candidate(Setup(chunk=64), guess)).rate_per_gpu == 0


def test_the_traces_share_blocks_where_their_ids_do_and_nowhere_else(tmp_path):
    def read(reader, *records):
        (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, records)))
        return reader(path)

    chat = {"timestamp": 0, "input_length": 1100, "output_length": 5}
    trace = read(Trace.mooncake, chat | {"hash_ids": [0, 1, 2]}, chat | {"hash_ids": [0, 3, 4]})
    first, second, again, *_ = (set(a.turns[0].blocks) for a in trace.arrivals(9, 9))
    assert (len(first), len(first & second), len(first & again)) == (4, 2, 0)

    turn = {"input_length": 1030, "output_length": 999, "think_time": 60}
    turns = [turn | {"hash_runs": [[1, 16]]}, turn | {"hash_runs": [[1, 9], [30, 7]]}]
    (first, second), (other, _) = read(Trace.agents, *[{"requests": turns}] * 2).conversations
    assert (first.prompt, first.output, first.pause, len(first.blocks)) == (1030, 512, 5, 4)
    assert len({*first.blocks} & {*second.blocks}) == 2 and not {*first.blocks} & {*other.blocks}

    (path := tmp_path / "trace.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\r\n-,7,3")
    assert Trace.azure(path).conversations == [[Turn(7, 3)]]


def test_an_agents_next_turn_follows_its_last_answer():
    cluster = COLOCATED.cluster(hardware(), 1, LIMITS)
    arrivals = Arrival(0, [Turn(9, 9), Turn(9, 9, pause=2)]), Arrival(9, [Turn(9, 9)])
    first, second, _ = cluster.serve(arrivals)
    assert second.at == first.end + 2


@pytest.mark.parametrize("run", MEASURED.runs, ids=lambda run: f"{run.prefill}-{run.rate}")
def test_it_stays_near_the_recorded_runs_and_their_hand_offs(run):
    figures = list(compare(shapes_of(MEASURED)["8b"], run))
    assert len(figures) >= 5
    for name, real, simulated in figures:
        slack = 2.5 if name.startswith("second") else 7  # ms, or percentage points
        assert simulated == pytest.approx(real, rel=0.15, abs=slack), name
