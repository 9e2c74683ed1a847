"""Every family on several ranks, against one rank. The ranks are threads, which start at once."""

import socket
from collections import defaultdict
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from threading import Thread, get_ident

import numpy as np
import pytest

from tandem import LLM
from tandem.core.messages import Endpoint
from tandem.engine import setup
from tandem.engine.distributed.channel import RankChannel
from tandem.engine.distributed.leader import Leader
from tandem.engine.kv_cache.block_conversion import KVLayouts
from tandem.engine.runner.model_runner import ModelRunner
from tandem.kvtransfer.resharding import ActorTransport, RankTransport
from tandem.models.loader.mtp_weights import save_head
from tandem.models.loader.sharding import Shard
from tests.engine.distributed.actors import follow
from tests.engine.distributed.rank_cases import (
    GREEDY,
    IN_64S,
    PROMPTS,
    THREADED,
    assert_alike,
)
from tests.engine.spec_decode.draft_spy import watch_drafts
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.mtp_heads import random_head
from tests.helpers.pangu_reference import Pangu
from tests.helpers.tiny_models import VOCAB, save_random_model
from tests.kvtransfer.test_resharding import in_memory, on_a_thread

MTP = {"speculative": "mtp", "adaptive_speculation": False}
QUANTIZED_TOLERANCE = 0.01  # a last bit may round a cached value to the next code
CASES = {
    "two ranks a KV head, biases, tied": (
        ("ernie4_5", {"use_bias": True, "tie_word_embeddings": True}),
        {"tensor_parallel_size": 4, "speculative": "ngram"},
    ),
    "ernie4_5_moe with a head": (
        ("ernie4_5_moe", {"use_bias": True}),
        {"tensor_parallel_size": 2, **MTP},
    ),
    "qwen3_moe": (
        ("qwen3_moe", {"norm_topk_prob": True}),
        {"tensor_parallel_size": 4},
    ),
    "wint8 with biases": (
        ("llama", {"attention_bias": True, "mlp_bias": True, **IN_64S}),
        {"tensor_parallel_size": 2, "quantization": "wint8"},
    ),
    "wint4": (("qwen3", IN_64S), {"tensor_parallel_size": 4, "quantization": "wint4"}),
    "fp8": (("llama", IN_64S), {"tensor_parallel_size": 2, "quantization": "fp8"}),
    "ernie4_5_moe in wint4 with a head": (
        ("ernie4_5_moe", IN_64S),
        {"tensor_parallel_size": 2, "quantization": "wint4", **MTP},
    ),
    "deepseek_v3 with biases and a head": (
        ("deepseek_v3", {"attention_bias": True}),
        {"tensor_parallel_size": 4, **MTP},
    ),
    "deepseek_v3 in wint8 with whole queries": (
        ("deepseek_v3", {"q_lora_rank": None, "v_head_dim": 32, **IN_64S}),
        {"tensor_parallel_size": 2, "quantization": "wint8"},
    ),
    "pangu_ultra_moe with a head": (
        ("pangu_ultra_moe", {"num_attention_heads": 4}),
        {"tensor_parallel_size": 2, **MTP},
    ),
}


@pytest.fixture
def follower_pools(monkeypatch):
    """Runs the followers as threads. Each puts its rank and pool here when it has loaded."""
    leaders, pools = [], SimpleQueue()

    def start_followers(parallel, device):
        pairs = [socket.socketpair() for _ in range(1, parallel.ranks)]
        for _, far in pairs:
            Thread(target=follow, args=(RankChannel(far), pools.put), daemon=True).start()
        channels = {rank: RankChannel(near) for rank, (near, _) in enumerate(pairs, 1)}
        leaders.append(Leader(parallel, 0, channels))
        return leaders[-1]

    monkeypatch.setattr(setup, "start_followers", start_followers)
    yield pools
    for leader in leaders:
        leader.close()


def run(llm):
    """Returns the results, and the logits of an MTP head's drafts, which results would not show."""
    engine, launch, drafts = llm._engine, ModelRunner.launch, defaultdict(list)
    with pytest.MonkeyPatch.context() as patch:
        watch_drafts(patch, engine.pool.device, lambda *d: drafts[get_ident()].append(d[2]))
        patch.setattr(ModelRunner, "launch", launch)  # only the leader's graphs are dropped
        patch.setattr(engine.runner, "_graph_sizes", [])
        return llm.generate(PROMPTS, GREEDY), np.array(drafts[get_ident()])


@pytest.mark.usefixtures("follower_pools")
@pytest.mark.parametrize("name", CASES)
def test_ranks_agree_with_one_rank_and_keep_one_answer(tmp_path, name):
    (family, overrides), settings = CASES[name]
    is_pangu = family == "pangu_ultra_moe"
    save = Pangu if is_pangu else partial(save_random_model, family=family)
    reference = save(tmp_path, **overrides)
    has_head = settings.get("speculative") == "mtp"
    if has_head and not is_pangu:
        save_head(tmp_path, random_head(tmp_path), np.arange(VOCAB, dtype=np.int32))
    settings = settings | THREADED
    split, whole = (LLM(tmp_path, **settings | own) for own in ({}, {"tensor_parallel_size": 1}))
    (results, drafts), (expected, expected_drafts) = run(split), run(whole)

    assert_alike(results, expected, TOLERANCE["cpu"])
    assert bool(len(drafts)) == has_head
    np.testing.assert_allclose(drafts, expected_drafts, rtol=0, atol=TOLERANCE["cpu"])
    if "quantization" not in settings:
        assert_agrees(reference, results, TOLERANCE["cpu"])
    assert split._engine.fingerprint == whole._engine.fingerprint
    assert [split.generate(prompt, GREEDY)[0] for prompt in PROMPTS] == results


def make_transport(engine, follower_pools, layouts=None):
    """Builds a transport and its endpoint as a worker does, with the object store's format."""
    heads = int(engine.fingerprint.kv_shape.split("x")[1])
    layouts = layouts or KVLayouts({1: replace(engine.pool.layout, heads=heads, places=())})
    pools = [(0, engine.pool), *sorted(follower_pools.get() for _ in range(1, engine.ranks))]
    own, *others = (RankTransport(in_memory(p), Shard(r, engine.ranks), layouts) for r, p in pools)
    endpoint = Endpoint(str(id(engine)), None, 0, {}, ({},) * len(others))
    return ActorTransport(own, list(map(on_a_thread, others))), endpoint


@pytest.mark.parametrize(
    ("family", "sizes", "dtype"),
    [("qwen3", (1, 4, 2), "int8"), ("deepseek_v3", (2, 1, 4), "int8"), ("qwen3", (2, 1), "fp8")],
)
def test_a_quantized_cache_keeps_its_scales_between_sizes(
    tmp_path, follower_pools, family, sizes, dtype
):
    """Each engine's cached prompt is overwritten with the blocks that the one before it made of
    another prompt. It must then go on as that one does."""
    save_random_model(tmp_path, family)
    sender_prompt, receiver_prompt = PROMPTS[-1][:81], [*PROMPTS[-1][79::-1], PROMPTS[-1][80]]
    settings, blocks = THREADED | {"kv_cache_dtype": dtype}, range(64)
    sender = expected = None
    for size in sizes:
        llm = LLM(tmp_path, tensor_parallel_size=size, **settings)
        transport, endpoint = make_transport(llm._engine, follower_pools)
        prompt = receiver_prompt if sender else sender_prompt
        [first] = llm.generate(prompt, GREEDY)
        if sender:
            assert first.outputs[0].token_ids != expected.outputs[0].token_ids
            assert transport.connect(sender[1])
            transport.pull(sender[1].id, sender[0].export(blocks), blocks)
        [result] = llm.generate(prompt, GREEDY)
        assert_alike([result], [expected := expected or result], QUANTIZED_TOLERANCE)
        sender = transport, endpoint
