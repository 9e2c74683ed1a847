"""Agents' contexts on a real cluster whose pools are too small for them. The tests run in order."""

import random

import pytest

from tandem import LLM, SamplingParams
from tests.cluster.server import eventually
from tests.helpers.shared_cluster import ADMIN_KEY
from tests.helpers.tiny_models import VOCAB

LENGTH, OUTPUT = 2000, 800  # a pool holds 4,096 tokens, and a host tier 26,000


def context(seed):
    return random.Random(seed).choices(range(9, VOCAB), k=LENGTH + 1)


@pytest.fixture(scope="module")
def ask(shared_server):
    """Checks the answer against a lone engine's. Returns it, and the cached tokens."""
    llm = LLM(shared_server.folder, device="cpu")

    def ask(prompt, tokens=2):
        reply = shared_server.client.completions.create(
            model="tiny",
            prompt=prompt,
            max_tokens=tokens,
            logprobs=0,
            seed=1,
            extra_body={"return_token_ids": True, "ignore_eos": True},
        )
        params = SamplingParams(seed=1, max_tokens=tokens, ignore_eos=True)
        [choice], [alone] = reply.choices, llm.generate(prompt, params)[0].outputs
        assert choice.token_ids == alone.token_ids
        assert choice.logprobs.token_logprobs == alone.token_logprobs
        return choice.token_ids, reply.usage.prompt_tokens_details.cached_tokens

    return ask


def hits(server, tier):
    return sum(actor["prefix_cache"]["hits"][tier] for actor in server.actors())


def test_contexts_that_outgrow_the_pools_come_back_from_host_memory(shared_server, ask):
    for cached in (0, LENGTH):
        assert [ask(context(seed))[1] for seed in range(8)] == [cached] * 8
    eventually(lambda: hits(shared_server, "host") >= 2 * LENGTH)
    eventually(lambda: shared_server.metric("prefix_cache_tier_hits_total", tier="host") > LENGTH)
    for name in ("saved_bytes", "save_seconds", "restored_bytes", "restore_seconds"):
        assert shared_server.metric(f"kv_host_{name}_total") > 0
    assert shared_server.metric("kv_host_blocks") == 3 * 1638  # 0.05 GiB, in blocks of 32 KiB
    assert shared_server.metric("kv_host_blocks", state="cached") > LENGTH / 16


def test_a_turn_finds_what_a_decode_actor_generated_in_the_one_before(shared_server, ask):
    pulled, (answer, _) = hits(shared_server, "peer"), ask(context(8), OUTPUT)
    assert ask([*context(8), *answer, *range(9, 60)])[1] == LENGTH + OUTPUT
    eventually(lambda: hits(shared_server, "peer") == pulled + OUTPUT)
    eventually(lambda: shared_server.metric("prefix_pulls_total", role="prefill"))


def test_a_reset_empties_both_tiers(shared_server, ask):
    assert shared_server.request("/reset_prefix_cache", b"", ADMIN_KEY)[0] == 200

    def cached_blocks():
        actors = shared_server.actors()
        return sum(actor[tier]["cached"] for actor in actors for tier in ("blocks", "host_blocks"))

    eventually(lambda: not cached_blocks())
    assert ask(context(0))[1] == 0


def test_what_only_a_drained_actor_had_outlives_it(shared_server, ask):
    """The prefill actor has the prompt too, but not the answer."""
    before = {actor["id"]: actor["blocks"]["cached"] for actor in shared_server.actors("decode")}
    answer, _ = ask(context(9), OUTPUT)
    [holder] = eventually(
        lambda: [
            actor["id"]
            for actor in shared_server.actors("decode")
            if actor["blocks"]["cached"] > before[actor["id"]] + 100
        ]
    )
    assert shared_server.request(f"/cluster/actors/{holder}/drain", b"", ADMIN_KEY)[0] == 200

    def is_replaced():
        ids = [actor["id"] for actor in shared_server.actors()]
        return len(ids) == 3 and holder not in ids

    eventually(lambda: is_replaced() and is_replaced(), 90)
    assert ask([*context(9), *answer, *range(9, 60)])[1] == LENGTH + OUTPUT
    shared_server.wait_until_idle()
