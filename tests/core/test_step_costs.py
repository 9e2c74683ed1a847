"""The cost model's fit and correction, and the steps that a budget makes of it."""

import random
from dataclasses import replace
from statistics import median

import pytest

from tandem.core.step_costs import StepCostModel, StepWork
from tests.helpers.step_costs import BUDGET, COSTS, SIZES

TRUE = replace(COSTS, per_logit=3e-6, per_prompt_step=1e-3)


def rows(count, context=1000):
    return StepWork(count, count, count * context)


def random_step(rng):
    work = rows(rng.randint(1, 200), rng.randint(100, 2000))
    return (
        work.with_chunk(rng.randrange(20_000), rng.randint(1, 1500)) if rng.random() < 0.5 else work
    )


def median_error(costs, true, rng):
    steps = [random_step(rng) for _ in range(200)]
    return median(abs(costs.seconds(step) / true.seconds(step) - 1) for step in steps)


def test_a_fit_to_a_few_steps_predicts_others_and_sizes_beyond_them():
    probes = [StepWork().with_chunk(0, size, 1) for size in SIZES if 1 < size <= 1024]
    probes += [rows(1), rows(128, 1), rows(256, 1), rows(128), StepWork().with_chunk(8000, 512)]
    costs = StepCostModel.fit([(work, TRUE.seconds(work)) for work in probes], SIZES, 512)
    for unseen in rows(50, 7000), rows(9).with_chunk(50_000, 64), rows(99).with_chunk(0, 6000):
        assert costs.seconds(unseen) == pytest.approx(TRUE.seconds(unseen), rel=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_a_fit_to_nothing_but_noise_has_no_negative_term(seed):
    rng = random.Random(seed)
    probes = [rows(1), rows(128), rows(128, 1), *(StepWork().with_chunk(n, 128) for n in (0, 900))]
    costs = StepCostModel.fit([(work, rng.uniform(1, 9)) for work in probes], SIZES, 1)
    assert min(*costs.by_size, costs.per_logit, costs.per_key, costs.per_pair) > 0


@pytest.mark.parametrize(
    "change", [{"scale": 3}, {"scale": 0.4}, {"per_key": 2e-7}, {"per_pair": 4e-9}]
)
def test_measured_steps_correct_the_model_in_spite_of_noise_and_stalls(change):
    rng, costs, true = random.Random(0), TRUE, replace(TRUE, **change)
    before = median_error(costs, true, rng) + abs(true.per_pair / TRUE.per_pair - 1)
    for _ in range(600):
        work, stall = random_step(rng), 1 + 99 * (rng.random() < 0.02)
        costs = costs.corrected(work, true.seconds(work) * rng.gauss(1, 0.03) * stall)
    assert median_error(costs, true, rng) < 0.05 < before / 4


def test_sizes_that_are_out_of_use_neither_drift_nor_stay_wrong():
    slow = [
        seconds * (3 if size == 4096 else 1)
        for size, seconds in zip(SIZES, TRUE.by_size, strict=True)
    ]
    rng, costs = random.Random(0), replace(TRUE, by_size=tuple(slow), fitted=TRUE.by_size)
    for number in range(40_000):
        work = rows(8).with_chunk(0, rng.randint(1, 200)) if number % 10 == 0 else rows(8)
        costs = costs.corrected(work, TRUE.seconds(work) * rng.lognormvariate(0, 0.15))
    for size in 1024, 4096:
        assert costs.seconds(StepWork(size)) == pytest.approx(TRUE.seconds(StepWork(size)), rel=0.1)


def test_a_step_takes_as_many_prompt_tokens_as_fit_and_fewer_beside_more_work():
    sizes = []
    for decoding, before in (rows(1), 0), (rows(200), 0), (rows(200), 20_000):
        step = BUDGET.fill(decoding, [(before, 9000)])
        larger = decoding.with_chunk(before, SIZES[SIZES.index(step.tokens) + 1] - decoding.tokens)
        assert COSTS.seconds(step) <= BUDGET.aim_seconds(decoding) < COSTS.seconds(larger)
        sizes.append(step.tokens)
    assert sizes == [1536, 1024, 640]


def test_a_step_comes_near_the_aim_only_when_prompts_queue_or_time_is_short():
    assert [BUDGET.fill(rows(1), [(0, left)]).tokens for left in (1500, 9000)] == [1280, 1536]
    tight = replace(BUDGET, target_seconds=0.02)
    assert [tight.fill(rows(1), [(0, left)]).tokens for left in (1500, 9000)] == [640, 640]


def test_a_step_ends_with_its_prompts_or_at_the_cap_if_that_comes_first():
    assert BUDGET.fill(rows(10), [(0, 70), (0, 21)]).tokens == 101
    assert replace(BUDGET, max_tokens=300).fill(rows(10), [(0, 9000)]).tokens == 300
    assert replace(BUDGET, max_tokens=8).fill(rows(10), [(0, 9000)]).tokens == 10


def test_a_size_at_which_the_matmuls_run_badly_is_passed_over():
    by_size = [
        seconds * (1.1 if size == 1536 else 1)
        for size, seconds in zip(SIZES, COSTS.by_size, strict=True)
    ]
    budget = replace(BUDGET, costs=replace(COSTS, by_size=tuple(by_size)))
    assert budget.costs.seconds(rows(1).with_chunk(0, 1535)) < budget.aim_seconds(rows(1))
    assert budget.fill(rows(1), [(0, 9000)]).tokens == 1280


def test_a_model_that_errs_more_aims_lower():
    costs, rng = COSTS, random.Random(0)
    for _ in range(500):
        work = rows(9).with_chunk(0, 1015)
        costs = costs.corrected(work, COSTS.seconds(work) * rng.uniform(0.8, 1.2))
    assert replace(BUDGET, costs=costs).aim_seconds(rows(1)) < 0.037 < BUDGET.aim_seconds(rows(1))


@pytest.mark.parametrize("count", [1, 127, 128, 255])
def test_under_a_target_that_no_step_meets_prompts_keep_most_of_their_rate(count):
    budget = replace(BUDGET, target_seconds=1e-6)
    step = budget.fill(rows(count, 100), [(0, 9000)])
    assert step.tokens >= 1.25 * count and 256 <= step.tokens <= 512
    assert "--target-itl-ms is 0.001, but the shortest step takes 6.00 ms" in budget.warning
    assert BUDGET.warning is None
