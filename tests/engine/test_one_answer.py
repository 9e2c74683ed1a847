"""On the CPU, an answer has the same bits whatever happens, and every block comes back."""

import random
from collections import Counter

import numpy as np
import pytest

from tandem import LLM, SamplingParams
from tandem.core.request import RequestLimits
from tandem.kvtransfer.leases import LEASE_SECONDS
from tests.engine.simulation import Cluster, make_engine
from tests.helpers.step_costs import size_steps
from tests.helpers.tiny_models import EOS, VOCAB

LIMITS = RequestLimits(VOCAB, frozenset([EOS]), 96, 96)
ALONE = {"num_blocks": 8, "max_num_seqs": 1}
BETWEEN_PEERS = ("migrations", "peer_hits", "prefix_pulls", "prefix_pull_failures")  # counters
STYLES = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
    {"temperature": 1.4, "min_p": 0.05, "top_n_sigma": 2},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"logit_bias": {EOS: 4}, "presence_penalty": 1},
]


@pytest.fixture(scope="module")
def answers(tiny_llama):
    return plain_answers(tiny_llama)


def plain_answers(folder, device="cpu", count=40, **settings):
    """Requests with shared prefixes, and the answer of each when alone, whole and cold."""
    rng = random.Random(0)
    stems, pairs = [rng.choices(range(VOCAB), k=50) for _ in range(3)], []
    for seed in range(count):
        prompt = rng.choice(stems)[: rng.randint(1, 50)] + rng.choices(range(VOCAB), k=seed % 3)
        params = SamplingParams(
            seed=seed, max_tokens=rng.choice([1, 2, 30, 44]), **STYLES[seed % 6]
        )
        llm = LLM(folder, device=device, deterministic=True, **ALONE, **settings)
        [output] = llm.generate(prompt, params)[0].outputs
        answer = (output.token_ids, output.token_logprobs, output.finish_reason)
        pairs.append((LIMITS.make_request(prompt, params), answer))
    assert {answer[2] for _, answer in pairs} == {"stop", "length"}
    return pairs


def random_history(folder, answers, seed, **settings):
    rng = random.Random(seed)
    block_size = rng.choice([1, 4, 16])
    engines = [
        make_engine(
            folder,
            overlap=rng.random() < 0.5,
            block_size=block_size,
            num_blocks=rng.choice([96, 112, 160, 800]) // block_size,
            kv_cache_ratio=rng.choice([0.7, 1]),
            max_num_seqs=rng.choice([2, 8, 16]),
            max_num_batched_tokens=rng.choice([3, 16, 33, 200]),
            num_threads=rng.choice([1, 2]),
            kv_offloading_size=[0.01, 0, 0.0003][seed % 3],
            **settings,
        )
        for _ in range(2)
    ]
    for engine in engines:
        if target := rng.choice([None, 0.001, 0.03]):
            size_steps(engine, target)
    cluster = Cluster(*engines, seed, min_remote_prefill=rng.choice([0, 0, 10]))
    chosen, aborted = rng.sample(answers, 16), set()
    for count, (request, _) in enumerate(chosen, 1):
        cluster.submit(request, remote=rng.random() < 0.8)
        for _ in range(rng.choice([0, 3, 10, 60])):
            cluster.run_events()
        fault_draw = rng.random()
        if fault_draw < 0.2:
            victim, _ = rng.choice(chosen[:count][-3:])
            aborted.add(victim.id)
            cluster.abort(victim)
        elif fault_draw < 0.4:
            cluster.now += LEASE_SECONDS
        elif fault_draw < 0.42 and "prefill" in cluster.alive:
            cluster.kill("prefill")
    cluster.settle()
    for request, (ids, logprobs, finish_reason) in chosen:
        got = cluster.answer(request)
        if request.id in aborted:
            assert got[:2] == (ids[: len(got[0])], logprobs[: len(got[0])])
        else:
            assert got == (ids, logprobs, finish_reason)
    return engines[1].scheduler


def text_paths(scheduler):
    """The counts that such a history can raise. It has one decode actor, and only text."""
    others = (*BETWEEN_PEERS, "encoder_cache_queries", "encoder_cache_hits", "adapter_loads")
    return {name: n for name, n in vars(scheduler.counters).items() if name not in others}


@pytest.mark.parametrize("first_seed", [0, 40])
def test_batching_splitting_caching_preemption_and_failures_change_no_bit(
    tiny_llama, answers, first_seed
):
    totals = Counter()
    for seed in range(first_seed, first_seed + 40):
        totals.update(text_paths(random_history(tiny_llama, answers, seed)))
    assert min(totals.values()) >= 10, f"the histories missed a path: {totals}"


@pytest.mark.parametrize("right_share", [0, 0.6, 1])
def test_a_step_of_several_tokens_a_row_changes_no_bit(tiny_llama, answers, right_share):
    """The test is the proposer: it writes three drafts into each decoding row between steps."""
    fixed = {"speculative": "ngram", "num_speculative_tokens": 3, "adaptive_speculation": False}
    engine = make_engine(tiny_llama, num_blocks=500, block_size=4, **fixed)
    engine.runner.proposer, scheduler, device = None, engine.scheduler, engine.pool.device
    engine.runner.record_graphs(engine.pool)  # again, with no proposer in them
    batch, rng = engine.runner.bound.batch, random.Random(0)
    expected = {scheduler.add(request): answer for request, answer in answers}
    got, sizes = {sequence: ([], []) for sequence in expected}, set()
    while scheduler.waiting or scheduler.running:
        for sequence in scheduler.admit():
            scheduler.start(sequence)
        for sequence, tokens in engine.step():
            got[sequence][0].extend(tokens.ids)
            got[sequence][1].extend(tokens.logprobs)
            sizes.add(len(tokens.ids))
            if not tokens.finish_reason:
                future = [*expected[sequence][0][len(got[sequence][0]) :], 7, 7, 7][:3]
                drafts = [t if rng.random() < right_share else (t + 1) % VOCAB for t in future]
                at = sequence.row * batch.tokens.shape[1] + len(sequence.tokens)
                device.write(batch.tokens, np.int32(drafts), 4 * at)
                device.write(batch.num_drafts, np.int32([3]), 4 * sequence.row)
    assert got == {sequence: answer[:2] for sequence, answer in expected.items()}
    assert max(sizes) == (4 if right_share else 1)
