"""The simulator, on round costs whose results can be worked out by hand."""

from dataclasses import replace

import pytest

from benchmarks.simulator.actors import LINK_BYTES_PER_SECOND, MESSAGE_SECONDS
from benchmarks.simulator.cluster import Cluster
from benchmarks.simulator.cost_model import CostModel, attention_pairs
from benchmarks.simulator.engine import GpuProfile
from benchmarks.simulator.experiment import Setup, sustains
from benchmarks.simulator.measure import POINTS
from benchmarks.simulator.measurements import Step
from benchmarks.simulator.rate_search import Candidate, RateSearch
from benchmarks.simulator.traffic import DOCUMENTS, WRITING, Arrival, arrivals

STEP, TOKEN = 0.01, 2e-5  # seconds for any step, and for each token in it
COSTS = CostModel([STEP + TOKEN * tokens for tokens in range(8193)], 0, 0, 0, 0)
PROFILE = GpuProfile(COSTS, pool_tokens=400_000, block_size=16, token_bytes=100_000, max_rows=64)


def simulate(setup, trace, profile=PROFILE):
    return sorted(Cluster(profile, setup.config()).serve(trace), key=lambda request: request.at)


@pytest.mark.parametrize(("budget", "chunks"), [(8192, 1), (512, 4)])
def test_a_lone_request_takes_its_chunks_and_then_a_step_for_each_token(budget, chunks):
    [request] = simulate(Setup(1, 0, token_budget=budget), [Arrival(1, 2000, 101)])
    assert request.first == pytest.approx(1 + 2 * MESSAGE_SECONDS + chunks * STEP + 2000 * TOKEN)
    assert request.end - request.first == pytest.approx(100 * (STEP + TOKEN))


def test_a_hand_off_delays_the_second_token_by_the_copy():
    [request] = simulate(Setup(2, 1), [Arrival(1, 2000, 101)])
    copy = MESSAGE_SECONDS + 2000 * PROFILE.token_bytes / LINK_BYTES_PER_SECOND
    assert request.end - request.first == pytest.approx(copy + 100 * (STEP + TOKEN))


@pytest.mark.parametrize(("setup", "stall"), [(Setup(1, 0), 8000 * TOKEN), (Setup(2, 1), 0)])
def test_a_long_prompt_stalls_a_stream_only_when_colocated(setup, stall):
    [alone] = simulate(setup, [Arrival(0, 100, 200)])
    stream, _ = simulate(setup, [Arrival(0, 100, 200), Arrival(1, 8000, 2)])
    assert stream.end - alone.end == pytest.approx(stall + TOKEN)


def test_a_prompt_does_not_run_until_a_decode_actor_has_a_row_for_it():
    trace = [Arrival(0, 100, 200), Arrival(0.1, 100, 2)]
    first, second = simulate(Setup(2, 1), trace, replace(PROFILE, max_rows=1))
    assert first.end < second.first < first.end + 3 * STEP


def test_every_request_ends_once_and_no_block_is_lost_in_overload():
    trace = list(arrivals(30, [WRITING, DOCUMENTS, WRITING], 20))
    cluster = Cluster(replace(PROFILE, pool_tokens=30_000), Setup(6, 3, may_switch=True).config())
    requests = list(cluster.serve(trace))
    assert (
        sorted(Arrival(request.at, request.prompt, request.generated) for request in requests)
        == trace
    )
    assert all(request.end - request.first >= (request.output - 1) * STEP for request in requests)
    cluster.events.run_until(cluster.events.now + 1)
    loads = cluster.ingress.router.loads.values()
    reports = [load.status.report for load in loads]
    assert cluster.switches and sum(report.counters.preemptions for report in reports)
    assert not any(report.running or report.waiting or report.blocks.used for report in reports)
    assert not any(load.backlog for load in loads)


def test_the_controller_follows_a_shift_and_a_fixed_split_stays():
    def prefills(setup):
        cluster, counts = Cluster(PROFILE, setup.config()), []
        for when in 39, 79:
            serving = cluster.ingress.router.serving
            cluster.events.add(when, lambda serving=serving: counts.append(len(serving["prefill"])))
        list(cluster.serve(arrivals(40, [WRITING, DOCUMENTS], 40)))
        return counts

    writing, documents = prefills(Setup(8, 4, may_switch=True))
    assert writing <= 2 and documents >= 4
    assert prefills(Setup(8, 4)) == [4, 4]


def test_a_split_sustains_no_more_than_its_prefill_actor_can_compute():
    profile, max_rate = replace(PROFILE, max_rows=256), 1 / (DOCUMENTS.prompt * TOKEN)
    assert sustains(profile, Setup(3, 1), 0.5 * max_rate)
    assert not sustains(profile, Setup(3, 1), 1.1 * max_rate)


@pytest.mark.parametrize("guess", [Candidate(Setup(16, 3), 150), Candidate(Setup(16, 14), 0)])
def test_the_search_finds_the_peak_from_either_side(guess):
    def is_sustained(setup, rate):
        return rate <= min(10 * setup.prefill, 30 * (16 - setup.prefill))

    best = RateSearch(is_sustained).best_split(guess, step=1)
    assert best.setup.prefill == 12 and 120 / 1.02 < best.rate <= 120


def test_the_fit_recovers_costs_between_the_measured_steps():
    true = replace(COSTS, row=3e-6, cached_token=4e-8, pair=1e-9, ungraphed=1e-3)
    steps = [
        Step(rows, context, chunk, before, true.step(rows, rows * context, chunk, pairs))
        for rows, context, chunk, before in POINTS
        for pairs in [attention_pairs(chunk, before)]
    ]
    unseen = 50, 70_000, 700, 1e6
    assert CostModel.fit(steps).step(*unseen) == pytest.approx(true.step(*unseen), rel=1e-4)
