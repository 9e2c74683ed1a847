"""The host tier with real kernels and its own threads: on the GPU if there is one."""

import gc
import random
import threading
from dataclasses import replace

import numpy as np
import psutil
import pytest

from tandem import LLM, SamplingParams
from tandem.engine.kv_cache.host_pool import HostPool
from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.engine.kv_cache.kv_pool import KVPool
from tests.engine.distributed.rank_cases import followers
from tests.engine.simulation import evict_to_host
from tests.helpers.eagle3_heads import add_eagle3
from tests.helpers.mtp_heads import save_predictable_model
from tests.helpers.pangu_reference import Pangu
from tests.helpers.tiny_models import VOCAB

SMALL = {"num_blocks": 40, "block_size": 4, "max_num_seqs": 8, "max_model_len": 160}
TIER = {"kv_offloading_size": 0.01}
PARAMS = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
MTP = {"speculative": "mtp", "adaptive_speculation": False}


@pytest.fixture(autouse=True)
def prompts_wait_for_saves(monkeypatch):
    """A GPU computes a tiny model's block faster than it saves one, so none would."""
    monkeypatch.setattr("tandem.engine.host_tier_setup._MAX_LINK_SHARE", 1e9)


def prompt(seed, length=101):
    return random.Random(seed).choices(range(VOCAB), k=length)


@pytest.mark.parametrize("blocks", [9, pytest.param(1 << 20, marks=pytest.mark.gpu)])
def test_a_slot_brings_every_byte_back_to_any_block_and_touches_no_other(backend, blocks):
    """The larger pool's layers lie further apart than a strided copy reaches."""
    device = backend.open(1)
    layout = KVLayout(3, 2, 16, 64, device.activations, state_size=40, element="int8")
    pool, ids = KVPool(device, layout, blocks), list(range(blocks - 9, blocks))
    rng, host = np.random.default_rng(0), HostPool(pool, 5)
    for block in ids:
        pool.write([block], rng.integers(0, 256, layout.block_bytes, np.uint8))
    before = [pool.read([block]).tobytes() for block in ids]
    host.copy("save", [ids[8], ids[0], ids[3]], [4, 1, 0]).result()
    host.copy("restore", [ids[1], ids[2], ids[7]], [0, 4, 1]).result()
    expected = [before[source] for source in (0, 3, 8, 3, 4, 5, 6, 0, 8)]
    assert [pool.read([block]).tobytes() for block in ids] == expected
    with pytest.raises(ValueError, match="no block 5"):
        host.copy("save", [0], [5]).result()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"kv_cache_dtype": "int8", **MTP}),
        ("llama", {"kv_cache_dtype": "fp8", **MTP}),
        ("pangu", MTP),
        ("llama", {"tensor_parallel_size": 2, "device": "cpu", **MTP}),
        ("eagle3", {"quantization": "wint8"}),
    ],
    ids=["int8 scales", "fp8 scales", "latent vectors", "two ranks", "eagle3"],
)
def test_a_restored_prefix_gives_the_same_bits_and_the_same_drafts(tmp_path, family, settings):
    Pangu(tmp_path) if family == "pangu" else save_predictable_model(tmp_path, noise=0.15)
    settings = settings | (add_eagle3(tmp_path) if family == "eagle3" else {})
    llm = LLM(tmp_path, deterministic=True, **SMALL, **TIER, **settings)

    def answer(llm):
        before = llm.draft_counts().accepted_tokens
        [result] = llm.generate(prompt(0), PARAMS)
        return result, result.num_cached_tokens, llm.draft_counts().accepted_tokens - before

    (cold, *_), warm = answer(llm), answer(llm)
    assert warm[:2] == (cold, 100) and (warm[2] or family == "pangu")
    for seed in (1, 2):  # every rank's blocks are written over
        llm.generate(prompt(seed, 129), PARAMS)
    assert answer(llm) == warm
    assert llm._engine.scheduler.counters.host_hits == 100
    del llm
    gc.collect()
    assert not psutil.wait_procs(followers(), timeout=10)[1]


def test_a_restored_block_has_the_heads_entries(tmp_path):
    """Wrong ones would cost only drafts, and perhaps none in a short answer."""
    save_predictable_model(tmp_path, noise=0.15)
    llm = LLM(tmp_path, **SMALL, **TIER, **MTP)
    engine, pool = llm._engine, llm._engine.scheduler.pool
    llm.generate(prompt(0), SamplingParams(max_tokens=1))
    hashes = [digest for digest, _ in pool.keys_by_recency()]
    before = engine.pool.read(pool.match(hashes))
    evict_to_host(engine)
    assert not pool.find(hashes) and engine.pool.layout.state_size
    llm.generate(prompt(0), SamplingParams(max_tokens=1))
    assert np.array_equal(engine.pool.read(pool.match(hashes)), before)


def test_generate_returns_while_the_last_saves_are_under_way(tiny_llama):
    llm = LLM(tiny_llama, deterministic=True, **SMALL, **TIER)
    host, may_save = llm._engine.scheduler.kv_cache.host, threading.Event()
    host._copier._threads["save"].submit(may_save.wait, 20)
    [first] = llm.generate(prompt(0, 129), PARAMS)
    llm.generate([1], SamplingParams(max_tokens=1))
    assert host.saving
    may_save.set()
    llm.generate(prompt(1, 129), PARAMS)
    [again] = llm.generate(prompt(0, 129), PARAMS)
    assert again == first and again.num_cached_tokens == 128


def test_preempted_requests_compute_only_their_last_partial_block_again(tiny_llama):
    prompts = [prompt(seed, 20) for seed in range(5)]
    params = PARAMS.model_copy(update={"max_tokens": 120})
    results, recomputed = {}, {}
    for size in (0, 0.01):
        llm = LLM(tiny_llama, deterministic=True, kv_offloading_size=size, **SMALL)
        results[size], counters = (
            llm.generate(prompts, params),
            replace(llm._engine.scheduler.counters),
        )
        assert counters.preemptions >= 4
        recomputed[size] = (counters.prefill_tokens - 5 * 20) / counters.preemptions
    assert results[0] == results[0.01]
    assert recomputed[0.01] <= SMALL["block_size"] < recomputed[0] / 4
