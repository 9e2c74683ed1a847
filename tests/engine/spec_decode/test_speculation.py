"""Speculative decoding on the CPU: drafts change the number of steps, and nothing else."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from tandem import LLM, SamplingParams
from tandem.engine.engine import Engine
from tandem.models.loader.mtp_weights import save_head
from tests.engine.simulation import Cluster, make_engine
from tests.engine.spec_decode.draft_spy import watch_drafts
from tests.engine.test_one_answer import LIMITS, plain_answers, random_history, text_paths
from tests.helpers.eagle3_heads import add_eagle3
from tests.helpers.mtp_heads import random_head, save_predictable_model
from tests.helpers.tiny_models import SMOLLM, VOCAB

MTP = {"speculative": "mtp", "adaptive_speculation": False}
SMALL = {"device": "cpu", "num_blocks": 400, "max_model_len": 64}


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noisy")
    return folder, save_predictable_model(folder, noise=0.15)


@pytest.fixture(scope="module")
def answers(noisy):
    return plain_answers(noisy[0])


@pytest.mark.parametrize("proposer", ["mtp", "ngram", "eagle3"])
def test_no_history_changes_a_bit_of_the_answers_or_of_the_heads_logits(
    noisy, answers, monkeypatch, proposer
):
    """A row runs before its hand-off is confirmed. If the lease had run out, its blocks may be
    another request's, and all that it computed is discarded, so those drafts do not count."""
    folder, totals, logits_of = noisy[0], Counter(), {}
    seen, running, launch = [], [], Engine.step

    def step(engine):
        running[:] = engine.scheduler.running
        return launch(engine)

    def on_draft(context, drafts, logits):
        owners = [s for s in running if context[: len(s.tokens)] == tuple(s.tokens)]
        seen.append((context, drafts, logits.copy(), owners))

    monkeypatch.setattr(Engine, "step", step)
    watch_drafts(monkeypatch, make_engine(folder, num_blocks=1).pool.device, on_draft)
    own = add_eagle3(folder) if proposer == "eagle3" else {"speculative": proposer}
    for seed in range(40):
        settings = {"num_speculative_tokens": 1 + seed % 4, "adaptive_speculation": seed % 3 == 0}
        scheduler = random_history(folder, answers, seed, **own | settings)
        for context, count, logits, owners in seen:
            if all(sequence.confirmed for sequence in owners):
                totals["drafted before"] += (context, count) in logits_of
                assert (logits_of.setdefault((context, count), logits) == logits).all()
        seen.clear()
        drafts = scheduler.drafts
        totals.update(text_paths(scheduler), accepted=drafts.accepted_tokens)
        totals["refused"] += drafts.draft_tokens - drafts.accepted_tokens
    assert len(totals) == 11 + (proposer != "ngram")
    assert min(totals.values()) >= 10, f"the histories missed a path: {totals}"


@pytest.mark.parametrize("proposer", ["mtp", "eagle3"])
def test_acceptance_is_the_same_split_colocated_and_from_the_cache(noisy, proposer):
    own = MTP if proposer == "mtp" else add_eagle3(noisy[0])
    prompt = random.Random(1).choices(range(VOCAB), k=50)
    params = SamplingParams(seed=0, max_tokens=40, ignore_eos=True)

    def accepted(remote, warm):
        cluster = Cluster(*(make_engine(noisy[0], num_blocks=20, **own) for _ in range(2)))
        for some in [params.model_copy(update={"max_tokens": 1})] * warm + [params]:
            cluster.submit(LIMITS.make_request(prompt, some), remote)
            cluster.settle()
        scheduler = cluster.decode.engine.scheduler
        assert bool(scheduler.counters.handoffs) == remote
        hits = scheduler.counters.prefix_cache_hits
        assert bool(hits + cluster.prefill.engine.scheduler.counters.prefix_cache_hits) == warm
        return scheduler.drafts

    [counts] = {accepted(remote, warm) for remote in (False, True) for warm in (False, True)}
    assert 0 < counts.accepted_tokens < counts.draft_tokens


@pytest.mark.parametrize(("noise", "share"), [(0, "all"), (0.15, "some"), (1, "none")])
def test_stops_and_limits_inside_drafts(tmp_path, noise, share):
    save_predictable_model(tmp_path, noise)
    if share == "none":  # this head knows only a token that the requests forbid
        save_head(tmp_path, random_head(tmp_path), np.int32([9]))
    plain, drafting = (
        LLM(tmp_path, **SMALL),
        LLM(tmp_path, num_speculative_tokens=4, **MTP, **SMALL),
    )
    base = {"seed": 3, "ignore_eos": True, "presence_penalty": 1.5, "logit_bias": {9: -100}}
    free = plain.generate([4, 5], SamplingParams(**base))[0].outputs[0].token_ids
    stops = [{}, *({"stop_token_ids": [token]} for token in free[:7])]
    stops += [{"stop_token_sequences": [free[i : i + 3]]} for i in range(6)]
    stops += [{"stop_token_ids": [free[2]], "min_tokens": 4}]
    cases = [
        ([4, 5], SamplingParams(max_tokens=limit, **base, **stop))
        for limit in range(1, 13)
        for stop in stops
        if stop.get("min_tokens", 0) <= limit
    ]
    cases += [([4] * length, SamplingParams(max_tokens=None, **base)) for length in range(55, 64)]

    prompts, params = zip(*cases, strict=True)
    assert drafting.generate(prompts, params) == plain.generate(prompts, params)

    before = drafting.draft_counts()
    drafting.generate([4, 5], SamplingParams(max_tokens=41, **base))
    after = drafting.draft_counts()
    rate = (after.accepted_tokens - before.accepted_tokens) / (
        after.draft_tokens - before.draft_tokens
    )
    assert {0: "none", 1: "all"}.get(rate, "some") == share


@pytest.mark.usefixtures("smollm_folder")
def test_a_stop_string_inside_accepted_drafts():
    prompt, settings = "one two three four five six. " * 3 + "one", {"device": "cpu"}
    params = [
        SamplingParams(temperature=0, max_tokens=limit, stop=stop)
        for limit in range(1, 13)
        for stop in ("ree", "four fi", ".", "never")
    ]
    drafting = LLM(SMOLLM, speculative="ngram", adaptive_speculation=False, **settings)
    results = drafting.generate([prompt] * len(params), params)
    assert results == LLM(SMOLLM, **settings).generate([prompt] * len(params), params)
    assert {result.outputs[0].finish_reason for result in results} == {"stop", "length"}
    assert drafting.draft_counts().accepted_by_position[3] > 0


def test_sampled_output_follows_the_targets_distribution(noisy):
    """The first three tokens jointly, of which the last two may be drafts, against transformers."""
    (folder, reference), prompt, draws, top_k = noisy, (4, 5), 6000, 3
    chances = {(): 1.0}
    for _ in range(3):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + path for path in chances])).logits[:, -1]
        values, ids = (logits / 1.5).topk(top_k)
        chances = {
            (*path, token): chance * share
            for (path, chance), tokens, shares in zip(
                chances.items(), ids.tolist(), values.softmax(-1).tolist(), strict=True
            )
            for token, share in zip(tokens, shares, strict=True)
        }
    llm = LLM(folder, **MTP, **SMALL)
    fields = {"temperature": 1.5, "top_k": top_k, "max_tokens": 4, "ignore_eos": True}
    results = llm.generate(
        [prompt] * draws, [SamplingParams(seed=i, **fields) for i in range(draws)]
    )

    counts = Counter(tuple(result.outputs[0].token_ids[:3]) for result in results)
    assert counts.keys() <= chances.keys()
    chi_square = sum((counts[path] - draws * p) ** 2 / (draws * p) for path, p in chances.items())
    assert chi_square < 54.1  # exceeded once in 1,000 times with 26 degrees of freedom
    drafts = llm.draft_counts()
    assert 0.2 < drafts.accepted_tokens / drafts.draft_tokens < 0.9


def test_an_engine_stops_drafting_when_no_draft_matches(tiny_llama, tmp_path):
    head = save_head(tmp_path, random_head(tiny_llama), np.int32([9]))
    llm = LLM(tiny_llama, device="cpu", speculative="mtp", mtp_weights=head)
    llm.generate([1, 3], SamplingParams(max_tokens=500, ignore_eos=True, logit_bias={9: -100}))
    counts = llm.draft_counts()
    assert counts.steps == 499 and 0 < counts.draft_tokens < 20
