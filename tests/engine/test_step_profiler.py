"""A real engine's cost model: fitted at start, and corrected as it runs."""

import itertools
import random
from functools import partial
from statistics import median

import numpy as np
import pytest

from benchmarks.common.models import SMOLLM2
from tandem import LLM, SamplingParams
from tandem.core.config import EngineConfig, ServeConfig
from tandem.core.request import RequestLimits
from tandem.core.step_costs import StepWork
from tandem.engine.setup import load_engine
from tandem.engine.spec_resolution import prepare_spec
from tandem.engine.step_profiler import profile_budget
from tests.engine.block_ownership import check_idle
from tests.engine.simulation import make_engine, run_alone
from tests.helpers.mtp_heads import save_predictable_model
from tests.helpers.pangu_reference import Pangu
from tests.helpers.tiny_models import save_random_model
from tests.helpers.tiny_vision_models import save_random_ernie_vl


@pytest.mark.serial  # it compares predicted and measured times
def test_the_default_target_follows_the_model_and_the_predictions_follow_its_steps(tiny_llama):
    small, engine = (
        load_engine(prepare_spec(ServeConfig(model=str(model), device="cpu")))
        for model in (tiny_llama, SMOLLM2)
    )
    scheduler, budget = engine.scheduler, engine.scheduler.step_budget
    assert small.scheduler.step_budget.target_seconds == 0.05
    shortest = budget.costs.seconds(StepWork(1, 1))
    assert 6 * shortest < budget.target_seconds <= max(0.05, 8 * shortest + 0.011)
    assert budget.ttft_seconds == pytest.approx(20 * budget.target_seconds)
    check_idle(scheduler)
    assert not scheduler.pool.counts().cached

    rng, limits, steps = random.Random(0), RequestLimits(1000, frozenset(), 999, 999), []
    for length in 9, 500, 40, 300, 700, 200:
        prompt = rng.choices(range(1000), k=length)
        scheduler.add(limits.make_request(prompt, SamplingParams(max_tokens=60)))
    while scheduler.waiting or scheduler.running:
        for sequence in scheduler.admit():
            scheduler.start(sequence)
        engine.step()
        steps.append(engine.timer.latest)
    mixed = [step.measured for step in steps if step.work.span and step.work.keys]
    assert median(abs(step.predicted / step.measured - 1) for step in steps) < 0.1
    assert len(mixed) > 9 and 0.4 < median(mixed) / budget.target_seconds < 1


@pytest.mark.parametrize("speculative", [None, "ngram"])
def test_the_smallest_engines_can_be_profiled_and_give_the_same_answer(tiny_llama, speculative):
    params = SamplingParams(seed=1, max_tokens=1)
    expected = LLM(tiny_llama, device="cpu").generate([5], params)
    names = "max_model_len", "num_blocks", "block_size", "max_num_seqs", "max_num_batched_tokens"
    for sizes in itertools.product([2, 9, 99], [2, 9], [1, 16], [1, 64], [1, 7]):
        settings = dict(zip(names, sizes, strict=True), speculative=speculative)
        llm = LLM(tiny_llama, device="cpu", target_itl_ms=50, **settings)
        assert llm.generate([5], params) == expected, settings


def test_a_target_that_no_step_meets_gives_one_warning_and_the_same_answers(tiny_llama, caplog):
    prompts, params = [[n] * 20 * n for n in range(1, 6)], SamplingParams(seed=1, max_tokens=30)
    expected = LLM(tiny_llama, device="cpu").generate(prompts, params)
    llm = LLM(tiny_llama, device="cpu", target_itl_ms=1e-6, max_num_seqs=3)
    assert llm.generate(prompts, params) == expected
    [warning] = caplog.messages
    assert warning.startswith("--target-itl-ms is 1e-06, but the shortest step takes")


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("mtp", {"speculative": "mtp", "quantization": "wint4", "kv_cache_dtype": "int8"}),
        ("moe", {}),
        ("latent", {"speculative": "mtp"}),
        ("vision", {}),
    ],
)
def test_a_profile_on_a_pool_full_of_nans_changes_no_answer(tmp_path, backend, model, settings):
    {
        "mtp": partial(save_predictable_model, noise=0.15),
        "moe": partial(save_random_model, family="ernie4_5_moe"),
        "latent": Pangu,
        "vision": save_random_ernie_vl,
    }[model](tmp_path)
    settings = settings | {"device": backend.device, "deterministic": True, "num_blocks": 64}
    plain, engine = (make_engine(tmp_path, max_num_seqs=8, **settings) for _ in range(2))
    pool, config = engine.pool, EngineConfig(model="-", target_itl_ms=1e-6)
    pool.write(range(64), np.full(64 * pool.layout.block_bytes, 0xFF, np.uint8))
    budget = profile_budget(engine.runner, pool, engine.scheduler.limits, 4, config)
    engine.scheduler.step_budget = budget
    limits, params = RequestLimits(99, frozenset(), 200, 200), SamplingParams(seed=1, max_tokens=20)
    requests = [limits.make_request([n] * 31 * n, params) for n in range(1, 6)]
    assert run_alone(engine, requests) == run_alone(plain, requests)


def test_the_ranks_of_an_actor_are_profiled_together(tiny_llama):
    prompts, params = [[n] * 20 * n for n in range(1, 4)], SamplingParams(seed=1, max_tokens=9)
    settings = {"device": "cpu", "tensor_parallel_size": 2, "num_threads": 1}
    timed, plain = (LLM(tiny_llama, **settings, target_itl_ms=ms) for ms in (1e-6, None))
    assert timed.generate(prompts, params) == plain.generate(prompts, params)
