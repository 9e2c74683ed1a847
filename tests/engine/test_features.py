"""Reasoning, grammars and logprobs on a small random model, on a GPU if there is one."""

import json
import random
import re
import threading
import time
from collections import Counter

import jsonschema
import pytest
import torch

from tandem import LLM, SamplingParams
from tandem.core.output_tokens import unpack_top
from tandem.engine.grammar_manager import GrammarManager
from tandem.text.input_processor import InputProcessor
from tandem.text.renderer import Renderer
from tandem.text.structured_output.grammar_state import GrammarState
from tests.cluster.simulation.simulated_cluster import SimulatedCluster
from tests.cluster.simulation.test_random_faults import play
from tests.engine.simulation import make_engine
from tests.helpers.agreement import TOLERANCE
from tests.helpers.chat_tokenizer import END_THINK, THINK, WEATHER, add_tokenizer
from tests.helpers.mtp_heads import save_predictable_model
from tests.helpers.tiny_models import EOS, VOCAB

HELLO = [{"role": "user", "content": "Is <think> a tag?"}]
PATTERN = r"(ab|yes|é){9,12}\d"
FEATURES = [
    {"structured_outputs": {"json": WEATHER}},
    {"structured_outputs": {"regex": PATTERN}, "logprobs": 2},
    {"structured_outputs": {"regex": PATTERN}, "reasoning_max_tokens": 7},
    {"structured_outputs": {"json_object": True}, "prompt_logprobs": 0, "temperature": 0},
    {"reasoning_max_tokens": 11, "logprobs": 20},
    {"enable_thinking": True, "logit_bias": {EOS: 5}},
    {"prompt_logprobs": 3, "logprobs": 1, "cache_salt": "a"},
    {"prompt_logprobs": 1, "max_tokens": 1},
    {"allowed_token_ids": [*range(9, VOCAB, 2)], "logprobs": 1},
    {"structured_outputs": {"grammar": 'root ::= "(" root ")" | [a-z]{30}'}},
]
SMALL = {"deterministic": True, "num_blocks": 200, "max_num_seqs": 8}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatty")
    reference = save_predictable_model(folder, noise=0.15)
    return add_tokenizer(folder), reference


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model[0], **SMALL)


@pytest.fixture(scope="module")
def cases(llm):
    """Prompts and parameters, and the result of each when it runs alone."""
    rng = random.Random(0)
    stem, cases = rng.choices(range(9, 270), k=50), []
    for seed in range(40):
        prompt = stem[: rng.choice([1, 2, 16, 17, 33, 50])] + [THINK] * (seed % 3 > 0)
        params = SamplingParams(**{"seed": seed, "max_tokens": 44} | FEATURES[seed % 10])
        cases.append((prompt, params, *llm.generate(prompt, params)))
    return cases


def chat(llm, think, **fields):
    params = SamplingParams(**{"seed": 0, "max_tokens": 150} | fields)
    return llm.chat(HELLO, params, {"think": think})[0].outputs[0]


@pytest.mark.parametrize("speculative", [None, "ngram", "mtp"])
def test_a_batch_with_drafts_and_a_small_pool_changes_no_bit(model, cases, speculative):
    settings = SMALL | {"num_blocks": 12, "max_num_batched_tokens": 20, "kv_cache_ratio": 1}
    llm = LLM(model[0], speculative=speculative, adaptive_speculation=False, **settings)
    prompts, params, expected = zip(*cases, strict=True)
    assert llm.generate(prompts, params) == list(expected)
    assert llm._engine.scheduler.counters.preemptions
    if speculative:
        before = llm.draft_counts().accepted_tokens
        pattern = "(ab){99}" if speculative == "ngram" else "[ -~]{99}"
        forced = SamplingParams(structured_outputs={"regex": pattern}, max_tokens=40)
        llm.generate(prompts, forced)
        assert llm.draft_counts().accepted_tokens > before, "no draft stood under a grammar"
        before = llm.draft_counts().accepted_tokens
        allowed = [9, 10] if speculative == "ngram" else range(9, VOCAB)
        llm.generate(prompts[:8], SamplingParams(allowed_token_ids=allowed, seed=0))
        assert llm.draft_counts().accepted_tokens > before, "no draft stood under a fixed mask"


@pytest.mark.parametrize("speculative", [None, "mtp"])
def test_hand_offs_migrations_and_replays_change_no_bit(model, cases, backend, speculative):
    renderer = Renderer(model[0], VOCAB, 100)
    input_processor, limits, seen = InputProcessor(renderer), renderer.limits(100), Counter()
    settings = SMALL | {"block_size": 4, "num_blocks": 60, "max_num_batched_tokens": 16}
    for seed in range(8):
        rng, pairs, rest, generations = random.Random(seed), [], [], []
        for prompt, params, result in rng.sample(cases, 12):
            [output] = result.outputs
            answer = (output.token_ids, output.token_logprobs, output.finish_reason)
            pairs.append((input_processor.completion(prompt, params, limits), answer))
            rest.append((output.top_logprobs, tuple(result.prompt_logprobs)))

        def engine(rng=rng):
            more = {"device": backend.device, "speculative": speculative}
            return make_engine(model[0], rng.random() < 0.5, **settings | more)

        cluster = SimulatedCluster(rng, engine, block_size=4, decode=2)
        submit = cluster.submit
        cluster.submit = lambda r, g=generations, submit=submit: g.append(submit(r)) or g[-1]
        seen.update(play(cluster, rng, pairs))
        for generation, (tops, scores) in zip(generations, rest, strict=True):
            assert [*map(unpack_top, generation._tops)] == tops[: len(generation._ids)]
            assert not generation._ids or generation._prompt.scores == scores
    assert min(seen["migrations"], seen["replays"], seen["handoffs"]) >= 1, seen


def test_prompt_and_top_logprobs_are_the_models_also_when_the_prompt_is_cached(model, llm, backend):
    prompt = random.Random(5).choices(range(VOCAB), k=70)
    params = SamplingParams(seed=0, max_tokens=5, ignore_eos=True, logprobs=4, prompt_logprobs=4)
    [cold], [plain], [warm] = (llm.generate(prompt, p) for p in (params, None, params))
    assert (warm, warm.num_cached_tokens, plain.num_cached_tokens) == (cold, 0, 64)
    [output] = cold.outputs
    tokens = prompt + output.token_ids
    with torch.no_grad():
        exact = model[1](torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    scores = [*cold.prompt_logprobs, *zip(output.token_logprobs, output.top_logprobs, strict=True)]
    for token, (logprob, top), row in zip(tokens[1:], scores, exact, strict=True):
        got = [logprob, *(value for _, value in top), *(row[t].item() for t, _ in top)]
        expected = [row[token].item(), *row.topk(4).values.tolist() * 2]
        assert got == pytest.approx(expected, abs=2 * TOLERANCE[backend.device])
    # What was generated scores the same as a prompt.
    assert llm.generate(tokens, params)[0].prompt_logprobs == scores


def test_only_prompts_with_the_same_salt_share_blocks(llm):
    prompt = random.Random(6).choices(range(VOCAB), k=40)
    results = [
        llm.generate(prompt, SamplingParams(seed=0, cache_salt=salt))[0]
        for salt in ("a", "b", None, "a", None)
    ]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 32, 32]
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("budget", [0, 1, 9])
@pytest.mark.parametrize("think", ["open", "left to the model"])
def test_reasoning_ends_at_its_budget(llm, think, budget):
    opens_itself = think != "open"
    bias = {THINK: 100 * opens_itself, END_THINK: -100, EOS: -100}
    output = chat(llm, think, reasoning_max_tokens=budget, max_tokens=14, logit_bias=bias)
    assert output.token_ids.index(END_THINK) == budget + opens_itself
    assert output.token_ids.count(END_THINK) == 1
    assert bool(output.reasoning_content) == bool(budget)


def test_an_end_token_closes_the_reasoning_and_the_next_ends_the_answer(llm):
    assert chat(llm, "open", logit_bias={EOS: 100}).token_ids == [END_THINK, EOS]
    assert chat(llm, "closed", logit_bias={EOS: 100}).token_ids == [EOS]
    assert chat(llm, "neither", logit_bias={EOS: 100}).token_ids == [EOS]


def test_thinking_is_switched_off_even_if_the_template_insists(llm):
    assert chat(llm, "always", enable_thinking=False).token_ids[0] == END_THINK
    assert chat(llm, "open", enable_thinking=False) == chat(llm, "closed")


@pytest.mark.parametrize("think", ["open", "closed", "left to the model"])
def test_a_grammar_holds_for_the_answer_and_leaves_the_reasoning_free(llm, think):
    for seed in range(6):
        bias = {THINK: 30, END_THINK: -100, EOS: -20}
        fields = {"seed": seed, "reasoning_max_tokens": 5, "logit_bias": bias}
        schema, regex, choice = (
            chat(llm, think, structured_outputs=shape, **fields)
            for shape in ({"json": WEATHER}, {"regex": PATTERN}, {"choice": ["yes", '"\n🦜']})
        )
        jsonschema.validate(json.loads(schema.text), WEATHER)
        assert re.fullmatch(PATTERN, regex.text) and choice.text in ("yes", '"\n🦜')
        assert {output.finish_reason for output in (schema, regex, choice)} == {"stop"}
        assert bool(schema.reasoning_content) == (think != "closed")


def test_a_bad_word_is_banned_with_a_space_before_it_and_without(llm):
    def text(**fields):
        params = {"max_tokens": 400, "seed": 0, "structured_outputs": {"regex": "[ab ]{300}"}}
        return llm.generate("x", SamplingParams(**params | fields))[0].outputs[0].text

    assert "ab" in text() and "ab" not in text(bad_words=["ab"])


def test_a_mask_that_does_not_come_holds_up_only_its_own_request(model, cases, monkeypatch):
    """It is stuck halfway through the request, until the other two have ended."""
    llm, others_done = LLM(model[0], speculative="mtp", **SMALL), threading.Event()
    accept, waits = GrammarState.accept_tokens, []

    def stuck(guide, tokens):
        if guide._request.seed == 1 and guide._index >= 2 and not waits:
            waits.append(others_done.wait(60))
        return accept(guide, tokens)

    def watch(self, running, find_unready=GrammarManager.find_unready):
        if llm._engine.scheduler.counters.finished == 2:
            others_done.set()
        return find_unready(self, running)

    monkeypatch.setattr(GrammarState, "accept_tokens", stuck)
    monkeypatch.setattr(GrammarManager, "find_unready", watch)
    prompt, params, expected = cases[1]
    plain = SamplingParams(max_tokens=400, ignore_eos=True)
    guided = SamplingParams(max_tokens=400, seed=0, structured_outputs={"regex": "[ab]{400}"})
    assert llm.generate([prompt] * 3, [params, plain, guided])[0] == expected
    assert waits == [True]


@pytest.mark.parametrize("overlap", [False, True])
def test_masks_that_are_always_late_change_no_bit(model, cases, monkeypatch, overlap):
    accept = GrammarState.accept_tokens
    monkeypatch.setattr(
        GrammarState, "accept_tokens", lambda *arguments: time.sleep(0.005) or accept(*arguments)
    )
    prompts, params, expected = zip(*cases[:12], strict=True)
    llm = LLM(model[0], speculative="mtp", **SMALL)
    llm._engine.overlap = overlap
    assert llm.generate(prompts, params) == list(expected)


def test_a_grammar_that_proves_too_complex_ends_only_that_request_and_not_in_stop(llm):
    shape, ids = {"regex": "y[bc]a{100000000}|z[bc]{80}"}, llm._renderer.token_ids("yz").values()
    params = [
        SamplingParams(structured_outputs=shape, max_tokens=99, logit_bias={token: 100})
        for token in ids
    ]
    failed, other = (result.outputs[0] for result in llm.generate(["a", "a"], params))
    assert (failed.finish_reason, other.finish_reason, len(other.text)) == ("error", "stop", 81)
