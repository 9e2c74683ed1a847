"""Prompts with pictures: the same answer in any history, and what the caches may reuse."""

import gc
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tandem.core.config import EngineConfig
from tandem.core.pictures import Picture
from tandem.core.reasoning import Reasoning
from tandem.engine.kv_cache.cache_groups import CacheGroups
from tandem.engine.spec_resolution import resolve_spec
from tandem.kvtransfer.messages import Offer
from tests.cluster.server import eventually
from tests.cluster.simulation.simulated_cluster import SimulatedCluster
from tests.cluster.simulation.test_random_faults import play
from tests.engine.distributed.rank_cases import followers
from tests.engine.simulation import Cluster, evict_to_host, make_engine, run_alone
from tests.engine.test_one_answer import BETWEEN_PEERS, STYLES, random_history
from tests.helpers.eagle3_heads import add_eagle3
from tests.helpers.mtp_heads import random_head
from tests.helpers.tiny_models import VOCAB
from tests.helpers.tiny_vision_models import (
    build_request,
    random_picture,
    random_video,
    save_random_ernie_vl,
    save_random_vision_model,
    tiny_vision_settings,
)

THINK, END_THINK = 3, 4
LONGEST = 128
SMALL = {"block_size": 4, "num_blocks": 60, "max_num_seqs": 8, "max_model_len": 96}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ernie")
    save_random_ernie_vl(folder, text={"num_attention_heads": 2, "num_key_value_heads": 2})
    path = folder / "model.safetensors"
    save_file(load_file(path) | random_head(folder), path)
    return folder


@pytest.fixture(scope="module")
def exact(backend):
    return {"device": backend.device, "deterministic": True}


@pytest.fixture(scope="module")
def answers(folder, exact):
    """Prompts that differ only in what their pictures show, and each one's answer when alone,
    whole and cold. A third of them think within a budget."""
    rng, pixels = random.Random(0), np.random.default_rng(0)
    images = [random_picture(pixels, 1, 2, 5) for _ in range(3)]
    videos = [random_video(pixels, 3, 2, 2) for _ in range(2)]
    engine, pairs = make_engine(folder, **SMALL, **exact), []
    for seed in range(24):
        parts = [*range(9, rng.choice([9, 12, 17])), rng.choice(images)]
        parts += rng.choice([[], [7], [8, rng.choice(videos)], [rng.choice(images), 5, 6]])
        length = rng.choice([1, 2, 30, 44])
        request = build_request(parts, seed=seed, max_tokens=length, **STYLES[seed % 6])
        if seed % 3 == 0:
            request = replace(request, reasoning=Reasoning(THINK, END_THINK, True, 5))
        engine.scheduler.pool.reset_cache()
        engine.scheduler.encoder_cache.reset_cache()
        pairs.append((request, *run_alone(engine, [request])))
    thoughts = [ids for request, (ids, *_) in pairs if request.reasoning and len(ids) > 6]
    assert thoughts and all(END_THINK in ids[:6] for ids in thoughts)
    return pairs


def test_batching_cutting_caching_preemption_and_failures_change_no_bit(folder, answers, exact):
    totals = Counter()
    for seed in range(7):
        settings = {"speculative": [None, "mtp"][seed % 2], "encoder_cache_tokens": 1}
        settings |= add_eagle3(folder) if seed == 6 else {}
        scheduler = random_history(folder, answers, seed, max_model_len=96, **settings, **exact)
        totals.update(vars(scheduler.counters))
    for name in (*BETWEEN_PEERS, "adapter_loads"):  # there is one decode actor, and no adapter
        del totals[name]
    assert min(totals.values()) > 0, f"the histories missed a path: {totals}"


@pytest.fixture(scope="module", params=["qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def family(request, tmp_path_factory, exact):
    """Qwen3-VL has deep-stack features, Qwen3.5 recurrent layers, and Gemma pictures that may not
    be split, here longer than its window. A picture has 16 tokens."""
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    text = {"sliding_window": 10} if name.startswith("gemma") else {}
    changes = {"vision": {"image_size": 48}, "mm_tokens_per_image": 16} if name == "gemma3" else {}
    save_random_vision_model(folder, tiny_vision_settings(name, text, **changes))
    rng, pixels = random.Random(0), np.random.default_rng(0)
    side = {"gemma3": 12, "gemma4": 18}.get(name, 32)
    images = [random_picture(pixels, 1, 4, 4, side) for _ in range(3)]
    settings = exact | {"max_model_len": LONGEST, "max_num_seqs": 4, "encoder_cache_tokens": 1}
    cold, answers = engine_for(folder, 2, **settings, enable_prefix_caching=False), []
    for seed in range(10):  # after 55 tokens, a state's snapshot falls inside the picture
        parts = [*range(9, 9 + rng.choice([0, 55])), rng.choice(images[:2])]
        parts += rng.choice([[], [7], [rng.choice(images), 5, 6]])
        prompt = build_request(parts, seed=seed, max_tokens=rng.choice([2, 34]), **STYLES[seed % 5])
        answers.append((prompt, *run_alone(cold, [prompt])))
    return SimpleNamespace(
        folder=folder, images=images, settings=settings, answers=answers, cold=cold
    )


def engine_for(folder, requests, overlap=False, **settings):
    """With a pool for so many of the longest requests."""
    limits = resolve_spec(EngineConfig(model=str(folder), **settings), settings["device"]).limits
    blocks = requests * CacheGroups(limits).most_taken(LONGEST)
    return make_engine(folder, overlap, num_blocks=blocks, **settings)


def test_no_history_changes_a_bit_for_qwen_or_gemma(family):
    seen = Counter()
    for seed in range(40):  # which paths a history takes depends on the device's answers
        rng = random.Random(seed)
        settings = family.settings | {"block_size": 8, "max_num_batched_tokens": [5, 21][seed % 2]}

        def engine(rng=rng, settings=settings):
            return engine_for(family.folder, rng.choice([1, 3]), rng.random() < 0.5, **settings)

        seen.update(
            play(SimulatedCluster(rng, engine, block_size=8, decode=2), rng, family.answers)
        )
        if seed and all(
            seen[path] for path in ("handoffs", "migrations", "replays", "device_hits")
        ):
            return
    pytest.fail(f"the histories missed a path: {seen}")


def test_a_preempted_request_runs_its_picture_again(family):
    params = {"temperature": 0, "max_tokens": 100, "ignore_eos": True}
    requests = [build_request([picture], **params) for picture in family.images]
    settings = {"block_size": 8, "max_num_batched_tokens": 9, "enable_prefix_caching": False}
    crowded = engine_for(family.folder, 1, kv_cache_ratio=1, **family.settings | settings)
    assert run_alone(crowded, requests) == run_alone(family.cold, requests)
    assert crowded.scheduler.counters.preemptions


@pytest.mark.parametrize("family", ["gemma3"], indirect=True)
def test_a_picture_runs_whole_beside_streams_and_after_a_hit_inside_it(family):
    settings = family.settings | {"max_num_batched_tokens": 3}
    engine, picture = engine_for(family.folder, 3, **settings), family.images[0]
    first, second = (
        build_request([9, 9, picture, token], max_tokens=3, seed=0) for token in (5, 6)
    )
    stream = build_request([9], max_tokens=40, ignore_eos=True, seed=0)
    assert run_alone(engine, [stream, first]) == run_alone(family.cold, [stream, first])
    assert run_alone(engine, [second]) == run_alone(family.cold, [second])
    hit = engine.scheduler.counters.hits_in("device")
    assert second.pictures[0].start < hit < second.pictures[0].end


def test_migrations_and_replays_change_no_bit(folder, answers, exact):
    seen = Counter()
    for seed in range(40):  # which paths a history takes depends on the device's answers
        rng, settings = random.Random(seed), SMALL | exact | {"max_num_batched_tokens": 9}

        def engine(rng=rng, settings=settings):
            return make_engine(folder, rng.random() < 0.5, speculative="mtp", **settings)

        cluster = SimulatedCluster(rng, engine, block_size=4, decode=2)
        seen.update(play(cluster, rng, rng.sample(answers, 12)))
        if seed >= 5 and min(seen["migrations"], seen["replays"], seen["handoffs"]) >= 2:
            return
    pytest.fail(f"the histories missed a path: {seen}")


def test_two_ranks_answer_as_one_does(folder, answers):
    requests = [request for request, _ in answers if not request.params.temperature]
    split, whole = (
        run_alone(make_engine(folder, tensor_parallel_size=size, **SMALL), requests)
        for size in (2, 1)
    )
    for (ids, logprobs, _), (expected_ids, expected, _) in zip(split, whole, strict=True):
        assert ids == expected_ids and logprobs == pytest.approx(expected, abs=2e-4)
    gc.collect()
    eventually(lambda: not followers())


@pytest.mark.parametrize("tier", ["device", "host"])
def test_only_the_same_picture_is_a_hit_and_it_skips_the_tower(folder, tier):
    picture = random_picture(np.random.default_rng(0), 1, 4, 4)
    one_bit = bytes([picture.pixels[0] ^ 1]) + picture.pixels[1:]
    engine = make_engine(folder, kv_offloading_size=0.01 * (tier == "host"), **SMALL)
    counters, tower = engine.scheduler.counters, engine.runner.encoder.tower

    def reused(*parts, **params):
        """The tokens that the prefix cache had, and whether the tower was skipped."""
        if tier == "host":
            evict_to_host(engine)
        hits, layers = counters.hits_in(tier), tower.layers_run
        run_alone(engine, [build_request([*parts, *range(9, 20)], max_tokens=1, **params)])
        return counters.hits_in(tier) - hits, tower.layers_run == layers

    assert reused(*range(8), picture) == (0, False)
    assert reused(*range(8), picture) == (36, True)
    assert reused(*range(8), Picture.of(one_bit, picture.size, 4, 4)) == (8, False)
    assert reused(VOCAB // 2, picture) == (0, True)
    assert reused(*range(8), picture, cache_salt="other") == (0, False)


def test_several_requests_pictures_pass_the_tower_together(folder):
    rng, engine = np.random.default_rng(0), make_engine(folder, **SMALL)
    run_alone(
        engine, [build_request([random_picture(rng, 1, 2, n)], max_tokens=2) for n in (1, 2, 3)]
    )
    assert engine.scheduler.counters.encoder_cache_queries == 3
    assert engine.runner.encoder.tower.layers_run == 2  # its depth


def test_the_decode_actor_gets_blocks_and_never_encodes(folder):
    engines = [make_engine(folder, **SMALL) for _ in "pd"]
    cluster, picture = (
        Cluster(*engines, min_remote_prefill=64),
        random_picture(np.random.default_rng(0), 1, 2, 2),
    )
    cluster.submit(request := build_request([picture], max_tokens=9, ignore_eos=True))
    cluster.settle()
    assert len(cluster.answer(request)[0]) == 9
    assert [engine.runner.encoder.tower.layers_run for engine in engines] == [2, 0]
    [record] = [m.record for m in cluster.sent if isinstance(m, Offer) and m.record]
    assert len(record) < len(picture.pixels) / 4
