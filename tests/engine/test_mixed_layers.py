"""The five promises for models whose layers keep windows, states, or heads of two sizes.

A GPU runs them under --deterministic.
"""

import random
import time
from collections import Counter

import numpy as np
import pytest

from tandem import LLM, SamplingParams
from tandem.core.config import EngineConfig
from tandem.core.errors import TandemError
from tandem.core.request import RequestLimits
from tandem.engine.kv_cache.cache_groups import CacheGroups
from tandem.engine.spec_resolution import resolve_spec
from tandem.models.loader.mtp_weights import save_head
from tandem.text.structured_output.grammar_state import GrammarState
from tests.cluster.simulation.simulated_cluster import SimulatedCluster
from tests.cluster.simulation.test_random_faults import play
from tests.engine.simulation import Cluster, make_engine, run_alone
from tests.engine.test_non_finite import CLEAN, cut_at_poison
from tests.engine.test_one_answer import STYLES
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.eagle3_heads import add_eagle3
from tests.helpers.mtp_heads import random_head, save_random_assistant
from tests.helpers.overflow import POISON, with_overflow
from tests.helpers.step_costs import size_steps
from tests.helpers.tiny_models import EOS, SMALL_GEMMA4, VOCAB, save_random_model

LONGEST = 192  # several windows, and two snapshot intervals
LIMITS = RequestLimits(VOCAB, frozenset([EOS]), LONGEST, LONGEST)
COLD = {"enable_prefix_caching": False, "max_num_seqs": 1}
NGRAM = {"speculative": "ngram", "adaptive_speculation": False}
MTP = {"speculative": "mtp", "adaptive_speculation": False}
ASSISTED = MTP | {"num_speculative_tokens": 3}
EAGLE3 = {"speculative": "eagle3"}
CASES = {
    "an EAGLE-3 head with other KV heads": ("llama", {"num_key_value_heads": 4}, EAGLE3),
    "only windows": ("mistral", {}, MTP),
    "sinks": ("gpt_oss", {}, NGRAM),
    "two head sizes": ("gemma4_text", {"num_key_value_heads": 4}, {"kv_cache_dtype": "fp8"}),
    "shared KV and an assistant": ("gemma4_text", SMALL_GEMMA4, ASSISTED),
    "states": ("qwen3_5_text", {}, MTP),
    "states and experts": ("qwen3_next", {}, {"kv_cache_dtype": "int8"}),
}


def pool_for(folder, requests, **settings):
    """The blocks that so many of the longest requests may take."""
    config = EngineConfig(model=str(folder), **settings)
    groups = CacheGroups(resolve_spec(config, settings["device"]).limits)
    return int(requests * groups.most_taken(LONGEST))


def turns(engine, rng, count, tokens=range(VOCAB)):
    """Chats that share a system prompt, each with the answer that it gets alone."""
    system, chats, pairs = rng.choices(tokens, k=70), [[]] * 3, []
    for seed in range(count):
        chat = rng.randrange(len(chats))
        prompt = chats[chat] if 0 < len(chats[chat]) < LONGEST - 50 else system
        prompt = prompt + rng.choices(tokens, k=rng.choice([1, 9]))
        params = SamplingParams(seed=seed, max_tokens=rng.choice([2, 40, 40]), **STYLES[seed % 5])
        request = LIMITS.make_request(prompt, params)
        pairs.append((request, *run_alone(engine, [request])))
        chats[chat] = prompt + pairs[-1][1][0]
    return pairs


@pytest.mark.parametrize("name", CASES)
def test_no_history_changes_a_bit_or_loses_a_stream_or_a_block(tmp_path, backend, name):
    family, overrides, own = CASES[name]
    save_random_model(tmp_path, family, **overrides)
    if own is MTP:
        save_head(tmp_path, random_head(tmp_path), np.arange(VOCAB, dtype=np.int32))
    if own is EAGLE3:
        own = add_eagle3(tmp_path)
    if own is ASSISTED:
        save_random_assistant(tmp_path / "assistant", family, overrides)
        own = own | {"mtp_weights": tmp_path / "assistant"}
    common = {"device": backend.device, "deterministic": True, "max_model_len": LONGEST}
    plain = common | COLD | {"kv_cache_dtype": own.get("kv_cache_dtype", "auto")}
    alone = make_engine(tmp_path, num_blocks=pool_for(tmp_path, 1, **plain), **plain)
    answers, counts = turns(alone, random.Random(0), 10), Counter()
    paths = ["handoffs", "migrations", "replays", "device_hits", "host_hits", "peer_hits"]
    for seed in range(40):
        rng = random.Random(seed)
        sizes = {"block_size": rng.choice([8, 16]), "max_num_batched_tokens": rng.choice([9, 70])}
        settings = common | own | sizes | {"max_num_seqs": 4}
        blocks = pool_for(tmp_path, rng.choice([1, 3]), **settings)

        def engine(rng=rng, settings=settings | {"num_blocks": blocks}):
            made = make_engine(tmp_path, rng.random() < 0.5, kv_offloading_size=0.03, **settings)
            size_steps(made, 9)
            made.scheduler.kv_cache.host.min_waiting_length = 0
            return made

        cluster = SimulatedCluster(rng, engine, block_size=sizes["block_size"], decode=2)
        counts.update(play(cluster, rng, answers))
        if seed and all(counts[path] for path in paths):
            return
    pytest.fail(f"the histories missed a path: {counts}")


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_preempted_requests_keep_their_answers(tmp_path, backend, family):
    save_random_model(tmp_path, family)
    settings = {"device": backend.device, "deterministic": True, "max_model_len": LONGEST}
    params = [SamplingParams(seed=seed, max_tokens=150, ignore_eos=True) for seed in range(6)]
    requests = [LIMITS.make_request([5, 6 + each.seed], each) for each in params]
    blocks = pool_for(tmp_path, 1, **settings)
    expected = run_alone(make_engine(tmp_path, num_blocks=blocks, **settings | COLD), requests)
    crowded = make_engine(tmp_path, True, num_blocks=blocks, kv_cache_ratio=1, **settings)
    assert run_alone(crowded, requests) == expected
    assert crowded.scheduler.counters.preemptions


@pytest.mark.parametrize("speculative", [{}, NGRAM])
def test_a_token_that_runs_again_for_a_late_mask_enters_a_state_once(
    tmp_path, monkeypatch, speculative
):
    save_random_model(tmp_path, "qwen3_5_text")
    settings = {"deterministic": True, "num_blocks": 400, "max_num_seqs": 4}
    llm = LLM(add_tokenizer(tmp_path), **settings, **speculative)
    guided = SamplingParams(seed=0, max_tokens=30, structured_outputs={"regex": "(ab|yes){40}"})
    params = [guided, SamplingParams(seed=1, max_tokens=200, ignore_eos=True)]
    expected = llm.generate([[9, 10]] * 2, params)

    accept, masks_of, late = GrammarState.accept_tokens, llm._engine.runner.launch_rest, []
    monkeypatch.setattr(GrammarState, "accept_tokens", lambda *a: time.sleep(0.02) or accept(*a))

    def launch_rest(pool, step, masks):
        late.extend(entry for entry, ready in masks.items() if not ready)
        return masks_of(pool, step, masks)

    monkeypatch.setattr(llm._engine.runner, "launch_rest", launch_rest)
    assert llm.generate([[9, 10]] * 2, params) == expected
    assert late


@pytest.mark.parametrize(
    ("family", "weight"),
    [("qwen3_5_text", "linear_attn.in_proj_qkv"), ("ministral", "self_attn.v_proj")],
)
def test_a_request_that_overflows_hurts_no_other(tmp_path, backend, family, weight):
    save_random_model(healthy := tmp_path / "healthy", family)
    overflowing = with_overflow(healthy, tmp_path / "bad", f"model.layers.0.{weight}.weight")
    settings = {"device": backend.device, "deterministic": True, "max_model_len": LONGEST}
    settings["num_blocks"] = pool_for(healthy, 2, **settings)
    rng, requests = random.Random(0), []
    stem = rng.choices(CLEAN, k=140)
    for seed in range(9):
        prompt = stem[: rng.randint(60, 140)] + [POISON, 5] * (seed % 3 == 0)
        requests.append(LIMITS.make_request(prompt, SamplingParams(seed=seed, max_tokens=20)))
    sound = run_alone(make_engine(healthy, **settings | COLD), requests)
    answers = list(map(cut_at_poison, requests, sound))
    assert 3 <= sum(reason == "non_finite" for _, _, reason in answers) <= 5

    cluster = Cluster(*(make_engine(overflowing, **settings) for _ in range(2)))
    for number, request in enumerate(requests):
        cluster.submit(request, remote=number % 2 == 0)
    cluster.settle()
    assert [cluster.answer(request) for request in requests] == answers


def test_a_state_with_room_for_other_drafts_is_not_taken(tmp_path, caplog):
    save_random_model(tmp_path, "qwen3_5_text")
    request = LIMITS.make_request(CLEAN[:40], SamplingParams(seed=1, max_tokens=8))
    cluster = Cluster(*(make_engine(tmp_path, num_blocks=200, **own) for own in ({}, NGRAM)))
    cluster.submit(request)
    cluster.settle()
    assert "states for 0 drafts at the sender" in caplog.text
    assert [cluster.answer(request)] == run_alone(cluster.prefill.engine, [request])


def test_a_pool_too_small_for_one_state_is_refused(tmp_path):
    save_random_model(tmp_path, "qwen3_5_text")
    with pytest.raises(TandemError, match=r"has 9 blocks, but .* takes \d\d; raise --num-blocks"):
        make_engine(tmp_path, num_blocks=9)
