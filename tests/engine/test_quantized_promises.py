"""Promises 1, 3, 4 and 5 for an FP8 checkpoint with an FP8 cache, and for one in 4 bits.

Real clusters keep promise 2 with them in tests/cluster: test_many_actors.py has FP8, and
worker/test_rank.py and test_fairness.py have GPTQ.
"""

import random
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from tandem import SamplingParams
from tests.engine.simulation import Cluster, make_engine, run_alone
from tests.engine.test_non_finite import CLEAN, cut_at_poison
from tests.engine.test_one_answer import LIMITS, STYLES, plain_answers, random_history, text_paths
from tests.helpers.eagle3_heads import add_eagle3
from tests.helpers.mtp_heads import random_head, save_predictable_model
from tests.helpers.overflow import POISON, with_overflow
from tests.helpers.quantized.checkpoint import edit_tensors, quantize_checkpoint
from tests.helpers.quantized.models import FORMATS
from tests.helpers.tiny_models import save_random_model

# format: the engine's settings, and the name of a matrix's scales
CASES = {
    "fp8-block": ({"kv_cache_dtype": "fp8"}, "weight_scale_inv"),
    "gptq-act-order": ({}, "scales"),
}
pytestmark = pytest.mark.parametrize("format", CASES)


@pytest.fixture
def settings(format, backend):
    return CASES[format][0] | {"device": backend.device}


def save_model(folder, has_experts=False):
    """With an MTP head. The output and down projections have two groups, so their order matters."""
    sizes = {"intermediate_size": 256}
    if has_experts:
        experts = {"moe_intermediate_size": 256, "moe_num_experts": 4, "moe_k": 2}
        save_random_model(folder, "ernie4_5_moe", moe_num_shared_experts=1, **experts, **sizes)
        edit_tensors(folder, {name: torch.tensor(x) for name, x in random_head(folder).items()})
    else:
        save_predictable_model(folder, noise=0.15, **sizes)
    return folder


def test_no_history_changes_a_bit_or_loses_a_block(tmp_path, format, settings):
    """A history checks every block's owner after each event, and that none is in use at its end."""
    totals = Counter()
    for has_experts, seeds in ((False, range(4)), (True, range(4, 8))):
        folder = save_model(tmp_path / str(has_experts), has_experts)
        quantize_checkpoint(folder, FORMATS[format])
        answers = plain_answers(folder, count=18, **settings)
        for seed in seeds:
            drafts = {"speculative": [None, "mtp", "ngram", "mtp"][seed % 4]}
            drafts["adaptive_speculation"] = False
            drafts |= add_eagle3(folder) if seed == 7 else {}
            scheduler = random_history(
                folder, answers, seed, deterministic=True, **drafts, **settings
            )
            totals.update(text_paths(scheduler), accepted=scheduler.drafts.accepted_tokens)
    assert min(totals.values()) > 0, f"the histories missed a path: {totals}"


@pytest.mark.parametrize("difference", ["scales", "cache", "format"])
def test_blocks_from_other_weights_or_another_cache_are_not_taken(
    tmp_path, format, settings, difference, caplog
):
    ours, theirs = save_model(tmp_path / "ours"), tmp_path / "theirs"
    unpacked = quantize_checkpoint(ours, FORMATS[format])
    shutil.copytree(unpacked if difference == "format" else ours, theirs)
    if difference == "scales":  # and not one code
        name = f"model.layers.0.self_attn.v_proj.{CASES[format][1]}"
        edit_tensors(theirs, {name: 2 * load_file(ours / "model.safetensors")[name]})
    settings |= {"num_blocks": 8, "deterministic": True}
    changes = {"kv_cache_dtype": "int8"} if difference == "cache" else {}
    request = LIMITS.make_request(CLEAN[:40], SamplingParams(seed=1, max_tokens=8))

    cluster = Cluster(make_engine(theirs, **settings | changes), make_engine(ours, **settings))
    cluster.submit(request)
    cluster.settle()
    assert "at the sender" in caplog.text
    assert cluster.decode.engine.scheduler.counters.handoffs == 0
    assert [cluster.answer(request)] == run_alone(make_engine(ours, **settings), [request])


def test_a_request_that_overflows_hurts_no_other(tmp_path, format, settings):
    """One scale for a batch's inputs, or for a block of the cache, would spread the overflow."""
    healthy = save_model(tmp_path / "healthy")
    weight = "model.layers.0.input_layernorm.weight"
    overflowing = with_overflow(healthy, tmp_path / "overflowing", weight)
    norm = load_file(overflowing / "model.safetensors")[weight]
    for folder in (healthy, overflowing):
        quantize_checkpoint(folder, FORMATS[format])
    edit_tensors(overflowing, {weight: norm})  # which float16 does not hold

    rng, requests = random.Random(0), []
    stem = rng.choices(CLEAN, k=40)
    for seed in range(16):
        prompt = stem[: rng.randint(1, 40)] + [POISON, 5] * (seed % 3 == 0)
        params = SamplingParams(seed=seed, max_tokens=20, **STYLES[seed % 5])
        requests.append(LIMITS.make_request(prompt, params))
    settings |= {"deterministic": True}
    sound = run_alone(make_engine(healthy, num_blocks=100, **settings), requests)
    answers = list(map(cut_at_poison, requests, sound))
    assert 6 <= sum(reason == "non_finite" for _, _, reason in answers) <= 10
    for seed in range(2):
        random_history(overflowing, list(zip(requests, answers, strict=True)), seed, **settings)
