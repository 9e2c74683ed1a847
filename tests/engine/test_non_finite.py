"""A request whose activations overflow ends there, and every other keeps its exact answer.

The oracle is the same model without the weight that overflows.
"""

import random
from collections import Counter
from unittest.mock import ANY

import numpy as np
import pytest
from safetensors.torch import load_file

from tandem import LLM, SamplingParams
from tandem.models.loader.mtp_weights import save_head
from tests.engine.simulation import make_engine, run_alone
from tests.engine.test_one_answer import LIMITS, STYLES, random_history
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.eagle3_heads import add_eagle3
from tests.helpers.mtp_heads import random_head, save_predictable_model
from tests.helpers.overflow import POISON, with_overflow
from tests.helpers.pangu_reference import Pangu
from tests.helpers.quantized.checkpoint import edit_tensors
from tests.helpers.tiny_models import VOCAB, save_random_model

CLEAN = [token for token in range(3, VOCAB) if token != POISON]
NEVER = {"bad_token_sequences": [[POISON]], "ignore_eos": True}
# name: the family, the weight of its first layer that overflows, and the engine's settings
CASES = {
    "everything": ("llama", "input_layernorm", {}),
    "only values": ("llama", "self_attn.v_proj", {}),
    "only keys, int8": ("llama", "self_attn.k_proj", {"kv_cache_dtype": "int8"}),
    "only values, int8": ("llama", "self_attn.v_proj", {"kv_cache_dtype": "int8"}),
    "only keys, fp8": ("llama", "self_attn.k_proj", {"kv_cache_dtype": "fp8"}),
    "quantized": ("llama", "input_layernorm", {"kv_cache_dtype": "int8", "quantization": "wint4"}),
    "only latents": ("pangu", "self_attn.kv_a_proj_with_mqa", {}),
    "latents, int8": ("pangu", "self_attn.kv_a_proj_with_mqa", {"kv_cache_dtype": "int8"}),
    "latents, fp8": ("pangu", "self_attn.kv_a_proj_with_mqa", {"kv_cache_dtype": "fp8"}),
    "experts": ("qwen3_moe", "input_layernorm", {"quantization": "wint8"}),
    "only the router": ("qwen3_moe", "mlp.gate", {}),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory, backend):
    """The healthy model, the one that overflows, and the settings for both."""
    family, weight, settings = CASES[request.param]
    healthy = tmp_path_factory.mktemp("healthy")
    if family == "llama":
        save_predictable_model(healthy, noise=0.15)
        if settings.get("quantization") == "wint4":
            give_first_input_full_importance(healthy)
    elif family == "pangu":
        Pangu(healthy, attention_kv_lora_dim=512 if backend.device == "cuda" else 48)
    else:
        save_random_model(healthy, family)
        (healthy / "mtp").mkdir()
        settings = settings | {"mtp_weights": save_head(healthy / "mtp", *head_of(healthy, CLEAN))}
    folder = tmp_path_factory.mktemp("overflowing") / "model"
    overflowing = with_overflow(healthy, folder, f"model.layers.0.{weight}.weight")
    settings = {"device": backend.device, "adaptive_speculation": False} | settings
    return healthy, overflowing, settings


def give_first_input_full_importance(folder):
    """wint4 weighs columns by the norm before them, up to a limit. This way both models reach it,
    and so round alike."""
    name = "model.layers.0.input_layernorm.weight"
    norm = load_file(folder / "model.safetensors")[name]
    norm[0] = 1024
    edit_tensors(folder, {name: norm})


def head_of(folder, vocabulary):
    return random_head(folder), np.int32(vocabulary)


def with_proposer(settings, name):
    own = {key: value for key, value in settings.items() if key != "mtp_weights" or name == "mtp"}
    return own | {"speculative": name}


def cut_at_poison(request, answer):
    """The overflowing model's answer, from the healthy one's."""
    ids, logprobs, _ = answer
    ran = [*request.tokens, *ids[:-1]]
    if POISON not in ran:
        return answer
    kept = max(ran.index(POISON) + 1 - request.prompt_length, 0)
    return [*ids[:kept], ANY], [*logprobs[:kept], ANY], "non_finite"


def test_no_history_lets_an_overflow_reach_another_request(case):
    """They share batches, prefixes and blocks, and are handed off, preempted and aborted."""
    healthy, overflowing, settings = case
    rng, requests = random.Random(0), []
    stems = [rng.choices(CLEAN, k=40) for _ in range(2)]
    for seed in range(24):
        prompt, style = rng.choice(stems)[: rng.randint(1, 40)], STYLES[seed % 5]
        if seed % 4 == 0:
            prompt += [POISON, *rng.choices(CLEAN, k=rng.choice([0, 2, 20]))]
        elif seed % 4 == 1:
            style = {"temperature": 2, "logit_bias": {POISON: 8}}
        params = SamplingParams(seed=seed, max_tokens=30, **style)
        requests.append(LIMITS.make_request(prompt, params))
    plain = make_engine(
        healthy, num_blocks=200, deterministic=True, **with_proposer(settings, None)
    )
    answers = list(map(cut_at_poison, requests, run_alone(plain, requests)))
    ends = Counter((reason == "non_finite", len(ids) > 1) for ids, _, reason in answers)
    assert min(ends[True, False], ends[True, True], ends[False, True]) >= 3
    for seed, name in enumerate([None, "mtp", "ngram", "mtp"]):
        pairs = list(zip(requests, answers, strict=True))
        random_history(
            overflowing, pairs, seed, deterministic=True, **with_proposer(settings, name)
        )
    if "pangu" not in (healthy / "config.json").read_text():  # which cannot have such a head
        random_history(overflowing, pairs, 4, deterministic=True, **settings | add_eagle3(healthy))


def test_the_tokens_before_an_overflow_leave_sound_blocks_in_the_cache(case):
    """On a GPU they share a tile with it, where they give its values a weight of zero."""
    stem = random.Random(0).choices(CLEAN, k=35)
    aborted, later = (
        LIMITS.make_request([*stem, *rest], SamplingParams(seed=1, max_tokens=9, **NEVER))
        for rest in ([POISON, *stem], [5])
    )

    def answer(folder):
        settings = with_proposer(case[2], None)
        engine = make_engine(folder, num_blocks=16, max_num_batched_tokens=48, **settings)
        engine.scheduler.start(sequence := engine.scheduler.admit_now(aborted))
        assert engine.step() == []
        engine.scheduler.end(sequence)
        result = run_alone(engine, [later])
        assert engine.scheduler.counters.prefix_cache_hits == 32
        return result

    assert answer(case[1]) == answer(case[0])


def test_a_wrong_draft_that_overflows_changes_nothing(case, tmp_path):
    healthy, overflowing, settings = case
    head = save_head(tmp_path, *head_of(healthy, [POISON]))
    settings = settings | {"speculative": "mtp", "mtp_weights": head, "num_blocks": 64}
    prompts = [CLEAN[:length] for length in (1, 15, 130)]
    params = SamplingParams(seed=1, max_tokens=40, **NEVER)
    llm = LLM(overflowing, max_num_seqs=4, **settings)
    got = llm.generate(prompts, params)
    assert got == LLM(healthy, max_num_seqs=4, **settings).generate(prompts, params)
    assert llm.draft_counts().draft_tokens > 100


def test_the_default_kernels_keep_neighbours_and_reused_blocks_exact(case):
    """Those of a GPU depend on the batch, so the requests that overflow are over in one step."""
    rng = random.Random(0)
    prompts = [[POISON] * (i % 2) + rng.choices(CLEAN, k=rng.randint(1, 70)) for i in range(40)]
    params = [SamplingParams(seed=i, max_tokens=1 if i % 2 else 20, **NEVER) for i in range(40)]
    settings = with_proposer(case[2], None) | {"num_blocks": 48, "max_num_seqs": 8}

    def outputs(folder):
        llm = LLM(folder, **settings)
        rounds = (llm.generate(prompts[i : i + 8], params[i : i + 8]) for i in range(0, 40, 8))
        return [result.outputs[0] for results in rounds for result in results]

    got = outputs(case[1])
    assert got[::2] == outputs(case[0])[::2]
    assert all((one.token_ids, one.finish_reason) == ([], "non_finite") for one in got[1::2])


@pytest.fixture(scope="module")
def logits_overflow(tmp_path_factory):
    """Only the logits after POISON overflow, and not its keys and values."""
    save_predictable_model(healthy := tmp_path_factory.mktemp("healthy"), noise=0.15)
    folder = tmp_path_factory.mktemp("overflowing") / "model"
    return healthy, with_overflow(healthy, folder, "model.norm.weight")


def test_a_prompt_whose_logprobs_are_not_finite_ends_only_if_it_wants_them(logits_overflow):
    settings = {"num_blocks": 32, "max_num_seqs": 4, "max_num_batched_tokens": 16}
    prompts = [[*CLEAN[:5], POISON, *CLEAN[:30]]] * 2 + [CLEAN[:30]]
    params = [SamplingParams(seed=1, prompt_logprobs=n, **NEVER) for n in (None, 2, 2)]
    expected, got = (
        LLM(folder, deterministic=True, **settings).generate(prompts, params)
        for folder in logits_overflow
    )
    assert got[::2] == expected[::2]
    [output] = got[1].outputs
    assert (output.finish_reason, output.token_ids, got[1].prompt_logprobs) == (
        "non_finite",
        [],
        [],
    )


@pytest.mark.parametrize("speculative", [None, "mtp"])
def test_llm_gives_the_tokens_before_the_overflow_and_warns(logits_overflow, speculative, caplog):
    params = SamplingParams(seed=3, max_tokens=200, logprobs=2, logit_bias={POISON: 4})
    settings = {"num_blocks": 32, "max_num_seqs": 2, "deterministic": True}
    whole, cut = (
        LLM(folder, speculative=speculative, **settings).generate([5], params)[0].outputs[0]
        for folder in logits_overflow
    )
    count = whole.token_ids.index(POISON) + 1
    assert count > 1 and cut.finish_reason == "non_finite"
    assert cut.token_ids == whole.token_ids[:count]
    assert cut.token_logprobs == whole.token_logprobs[:count]
    assert cut.top_logprobs == whole.top_logprobs[:count]
    assert f"ends after {count} tokens, since the model's logits were not finite" in caplog.text


def test_a_grammar_hides_no_overflow(tmp_path):
    save_random_model(tmp_path / "healthy", "llama")
    add_tokenizer(tmp_path / "healthy")
    folder = with_overflow(tmp_path / "healthy", tmp_path / "model", "model.norm.weight")
    params = SamplingParams(seed=1, structured_outputs={"regex": "[0-9]{5}"})
    results = LLM(folder, num_blocks=8, max_num_seqs=2).generate([[5, POISON], [5, 6]], params)
    assert [result.outputs[0].finish_reason for result in results] == ["non_finite", "stop"]


def test_a_retry_gets_past_a_cached_block_that_a_fault_has_spoilt(tiny_llama, backend):
    engine = make_engine(tiny_llama, num_blocks=8, device=backend.device)
    request = LIMITS.make_request(CLEAN[:40], SamplingParams(seed=1, max_tokens=5))
    [sound] = run_alone(engine, [request])
    engine.pool.write(range(8), np.full(8 * engine.pool.layout.block_bytes, 255, np.uint8))
    assert run_alone(engine, [request]) == [([ANY], [ANY], "non_finite")]
    assert run_alone(engine, [request]) == [sound]
