"""Every family on several ranks, against one rank. The ranks are threads, which start at once."""

import socket
import sys
from collections import defaultdict
from contextlib import suppress
from threading import Thread, get_ident

import numpy as np
import pytest

from tandem import LLM
from tandem.engine import setup
from tandem.engine.ranks import Follower, Leader
from tandem.engine.runner import Runner
from tandem.models.mtp_weights import save_head
from tests.engine.draft_spy import watch_drafts
from tests.engine.test_ranks import GREEDY, PROMPTS, SMALL, assert_alike
from tests.heads import random_head
from tests.models.test_agreement import TOLERANCE, assert_agrees
from tests.tiny import VOCAB, save_random_model

MTP = {"speculative": "mtp", "adaptive_speculation": False}
IN_64S = {"intermediate_size": 256, "moe_intermediate_size": 128}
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
        {"tensor_parallel_size": 4, "tensor_library": "torch"},
    ),
    "wint8 with biases": (
        ("llama", {"attention_bias": True, "mlp_bias": True, **IN_64S}),
        {"tensor_parallel_size": 2, "quantization": "wint8"},
    ),
    "wint4": (("qwen3", IN_64S), {"tensor_parallel_size": 4, "quantization": "wint4"}),
    "ernie4_5_moe in wint4 with a head": (
        ("ernie4_5_moe", IN_64S),
        {"tensor_parallel_size": 2, "quantization": "wint4", **MTP},
    ),
}


class FollowerThread(Follower):
    def _exit(self, status):
        sys.exit()

    def _beat(self):
        with suppress(SystemExit):
            super()._beat()


def follow(end):
    with end, suppress(SystemExit):
        follower = FollowerThread(end)
        try:
            follower.follow(*setup.load_rank(*follower.invitation, follower))
        except Exception as error:
            follower.fail(error)


@pytest.fixture
def _ranks_as_threads(monkeypatch):
    leaders = []

    def start_followers(size, device):
        pairs = [socket.socketpair() for _ in range(1, size)]
        for _, far in pairs:
            Thread(target=follow, args=(far,), daemon=True).start()
        leaders.append(Leader([near for near, _ in pairs]))
        return leaders[-1]

    monkeypatch.setattr(setup, "start_followers", start_followers)
    yield
    for leader in leaders:
        leader.close()


def run(llm):
    """Its results, and the logits of an MTP head's drafts, which results would not show."""
    engine, launch, drafts = llm._role._engine, Runner.launch, defaultdict(list)
    with pytest.MonkeyPatch.context() as patch:
        watch_drafts(patch, engine.pool.device, lambda *d: drafts[get_ident()].append(d[2]))
        patch.setattr(Runner, "launch", launch)  # the spy's cannot be sent to a follower
        patch.setattr(engine.runner, "_graphs", {})
        return llm.generate(PROMPTS, GREEDY), np.array(drafts[get_ident()])


@pytest.mark.usefixtures("_ranks_as_threads")
@pytest.mark.parametrize("name", CASES)
def test_ranks_agree_with_one_rank_and_keep_one_answer(tmp_path, name):
    (family, overrides), settings = CASES[name]
    reference = save_random_model(tmp_path, family, **overrides)
    if has_head := settings.get("speculative") == "mtp":
        save_head(tmp_path, random_head(tmp_path), np.arange(VOCAB, dtype=np.int32))
    settings = settings | SMALL | {"num_threads": 1}
    split, whole = (LLM(tmp_path, **settings | own) for own in ({}, {"tensor_parallel_size": 1}))
    (results, drafts), (expected, expected_drafts) = run(split), run(whole)

    assert_alike(results, expected, TOLERANCE["cpu"])
    assert bool(len(drafts)) == has_head
    np.testing.assert_allclose(drafts, expected_drafts, rtol=0, atol=TOLERANCE["cpu"])
    if "quantization" not in settings:
        assert_agrees(reference, results, TOLERANCE["cpu"])
    assert split._role._engine.fingerprint == whole._role._engine.fingerprint
    assert [split.generate(prompt, GREEDY)[0] for prompt in PROMPTS] == results
