"""Promises 1, 3 and 4 beside adapters, also when there are more of them than slots."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tandem import LLM, SamplingParams
from tandem.models.lora.adapter import read_adapter
from tandem.models.registry import read_architecture
from tests.engine import test_one_answer
from tests.engine.simulation import make_engine, run_alone
from tests.engine.test_one_answer import ALONE, LIMITS, STYLES, random_history, text_paths
from tests.helpers.adapters import request_for, save_adapter
from tests.helpers.eagle3_heads import add_eagle3
from tests.helpers.mtp_heads import save_predictable_model
from tests.helpers.tiny_models import VOCAB

RANKS = [8, 16, 3, 8, 12]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    base = save_predictable_model(folder, noise=0.15, intermediate_size=256)
    for seed, rank in enumerate(RANKS):
        save_adapter(folder / f"adapter{seed}", base, seed, strength=0.1, r=rank)
    return folder


@pytest.fixture(scope="module")
def adapters(folder):
    model = read_architecture(folder)
    return [read_adapter(folder / f"adapter{seed}", model, 16) for seed in range(len(RANKS))]


@pytest.fixture
def exact(backend):
    return {"device": backend.device, "deterministic": True}


def engine_with(adapters, folder, **settings):
    engine = make_engine(folder, enable_lora=True, **settings)
    for adapter in adapters:
        engine.adapters.add(engine.adapters.prepare(adapter))
    return engine


def plain_answers(folder, adapters, **settings):
    """All adapters meet the same few prefixes. A request without one has an engine without any."""
    rng, pairs = random.Random(0), []
    stems = [rng.choices(range(VOCAB), k=50) for _ in range(2)]
    settings |= ALONE | {"enable_prefix_caching": False}
    plain, adapted = make_engine(folder, **settings), engine_with(adapters, folder, **settings)
    for seed in range(30):
        params = SamplingParams(seed=seed, max_tokens=rng.choice([2, 30, 44]), **STYLES[seed % 6])
        request = LIMITS.make_request(rng.choice(stems)[: rng.randint(1, 50)], params)
        request = replace(request, adapter=rng.choice(["", *(each.digest for each in adapters)]))
        pairs.append((request, run_alone(adapted if request.adapter else plain, [request])[0]))
    return pairs


@pytest.mark.parametrize("quantization", [None, "fp8", "wint4"])
def test_no_history_changes_a_bit_or_keeps_a_slot(
    folder, adapters, exact, quantization, monkeypatch
):
    settings, totals = exact | {"quantization": quantization}, Counter()
    answers = plain_answers(folder, adapters, **settings)
    monkeypatch.setattr(
        test_one_answer, "make_engine", lambda f, **s: engine_with(adapters, f, **s)
    )
    for seed in range(9 if quantization else 20):
        drafts = {
            "speculative": [None, "mtp", "ngram"][seed // 3 % 3],
            "adaptive_speculation": False,
        }
        drafts |= add_eagle3(folder) if seed >= 18 else {}
        slots = [1, 2, 3, 8][seed % 4]
        scheduler = random_history(folder, answers, seed, max_loras=slots, **drafts, **settings)
        assert not scheduler.waiting.slots.running and not scheduler.waiting.tokens
        loads = {"adapter_loads": scheduler.counters.adapter_loads}
        totals.update(text_paths(scheduler) | loads, accepted=scheduler.drafts.accepted_tokens)
    assert min(totals.values()) > 0, f"the histories missed a path: {totals}"


def test_rows_of_all_adapters_and_none_share_a_graph(folder, exact, monkeypatch):
    llm = LLM(folder, enable_lora=True, num_blocks=64, **exact)
    runner, replays = llm._engine.runner, []
    for key, graph in runner._graphs.items():
        runner._graphs[key] = lambda key=key, graph=graph: replays.append(key) or graph()
    monkeypatch.setattr(llm._engine.pool.device, "record", pytest.fail)
    requests = [None, *(request_for(folder / f"adapter{seed}") for seed in range(3))]
    params = SamplingParams(seed=0, max_tokens=5, ignore_eos=True)
    together = llm.generate([[7, 8]] * 4, params, lora_request=requests)
    assert replays == [(4, 1, True)] * 4
    assert together == [llm.generate([7, 8], params, lora_request=each)[0] for each in requests]
    assert len({tuple(result.outputs[0].token_logprobs) for result in together}) == 4
    assert (1, 1, False) in replays


def test_an_adapter_that_is_saved_again_meets_no_old_kv(folder, exact, tmp_path):
    llm = LLM(folder, enable_lora=True, max_loras=1, num_blocks=64, **exact)
    params, prompt, results = SamplingParams(seed=0), [*range(40)], []
    for seed in (0, 1, 0):
        for path in (folder / f"adapter{seed}").iterdir():
            (tmp_path / path.name).write_bytes(path.read_bytes())
        results += llm.generate(prompt, params, lora_request=request_for(tmp_path))
    assert [result.num_cached_tokens for result in results] == [0, 0, 32]
    assert results[0] == results[2] != results[1]
    assert llm.generate(prompt, params)[0].num_cached_tokens == 0


def test_an_adapter_leaves_only_after_its_requests(folder, adapters, exact):
    engine = engine_with(adapters[:2], folder, max_loras=1, num_blocks=64, **exact)
    plain = LIMITS.make_request([4, 5], SamplingParams(seed=0))
    requests = [replace(plain, id=each.digest, adapter=each.digest) for each in adapters[:2]]
    expected, scheduler = run_alone(engine, requests), engine.scheduler
    sequences = [scheduler.add(request) for request in requests]
    engine.adapters.keep_only([])
    assert not engine.adapters.digests
    while scheduler.waiting or scheduler.admitted:
        for sequence in scheduler.admit():
            scheduler.start(sequence)
        engine.step()
        engine.adapters.remove_unused()
    assert [sequence.logprobs for sequence in sequences] == [answer[1] for answer in expected]
    assert not engine.runner.adapters._adapters and not scheduler.waiting.slots.resident
