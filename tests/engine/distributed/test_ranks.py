"""Engines of several ranks on the CPU, each rank a process."""

import gc
import signal
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file

from tandem import LLM, TandemError
from tandem.core.config import EngineConfig, ServeConfig
from tandem.engine.distributed import leader
from tandem.engine.setup import load_engine
from tandem.engine.spec_resolution import prepare_spec, resolve_spec
from tandem.models.loader.mtp_weights import save_head
from tests.cluster.server import eventually
from tests.engine.distributed.rank_cases import (
    GREEDY,
    MIXED,
    PROMPTS,
    SMALL,
    assert_alike,
    followers,
)
from tests.helpers.agreement import TOLERANCE
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.mtp_heads import save_predictable_model
from tests.helpers.tiny_models import VOCAB, save_random_model


@pytest.fixture
def _no_rank_outlives_its_engine():
    yield
    gc.collect()
    eventually(lambda: not followers())


@pytest.mark.usefixtures("_no_rank_outlives_its_engine")
def test_a_head_grammars_and_logprobs_give_what_one_rank_does_until_a_rank_dies(tmp_path):
    save_predictable_model(tmp_path, noise=0.15)
    add_tokenizer(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    head = {name: values for name, values in stored.items() if "mtp_" in name}
    save_head(tmp_path, head, np.arange(0, VOCAB, 2, dtype=np.int32)[5:])
    settings = {"speculative": "mtp", "adaptive_speculation": False, **SMALL}
    whole, split = (LLM(tmp_path, tensor_parallel_size=size, **settings) for size in (1, 2))

    plain = [llm.generate(PROMPTS, GREEDY) for llm in (split, whole)]
    assert_alike(*plain, TOLERANCE["cpu"])
    assert split.draft_counts() == whole.draft_counts() and split.draft_counts().accepted_tokens
    results = split.generate(PROMPTS, MIXED)
    assert_alike(results, whole.generate(PROMPTS, MIXED), TOLERANCE["cpu"])
    assert [split.generate(*case)[0] for case in zip(PROMPTS, MIXED, strict=True)] == results

    [follower] = followers()
    shared = [part.path for part in follower.memory_maps() if "tandem-ranks" in part.path]
    assert shared == ["/memfd:tandem-ranks"]  # and so no file that a kill could leave behind
    follower.suspend()  # so that the leader is waiting in a collective
    threading.Timer(0.3, follower.kill).start()
    with pytest.raises(TandemError, match="rank 1 has died"):
        split.generate(PROMPTS, GREEDY)


@pytest.mark.usefixtures("_no_rank_outlives_its_engine")
def test_a_frozen_rank_ends_the_call_and_is_killed(tiny_llama, monkeypatch):
    monkeypatch.setattr(leader, "_MAX_MISSED_HEARTBEATS", 3)
    llm = LLM(tiny_llama, tensor_parallel_size=2, tensor_library="torch", **SMALL)
    followers()[0].send_signal(signal.SIGSTOP)
    with pytest.raises(TandemError, match="rank 1 has been silent"):
        llm.generate(PROMPTS, GREEDY)


@pytest.mark.usefixtures("_no_rank_outlives_its_engine")
def test_a_rank_that_cannot_load_says_why(tmp_path):
    save_random_model(tmp_path, "llama")
    spec = prepare_spec(EngineConfig(model=str(tmp_path), tensor_parallel_size=2, **SMALL))
    (tmp_path / "config.json").unlink()  # which only the follower has yet to read
    with pytest.raises(TandemError, match=r"rank 1 failed: .*config\.json"):
        load_engine(spec)


@pytest.mark.parametrize(
    ("device", "settings", "message"),
    [
        ("cpu", {"tensor_parallel_size": 3}, "3 does not divide the model's 4 attention heads"),
        ("cpu", {"prefill_tensor_parallel_size": 8}, "^--prefill-tensor.* allows 1, 2, 4$"),
        ("cuda", {"tensor_parallel_size": 2}, "no multiple of 8.* allows 1$"),
        (
            "cpu",
            {"tensor_parallel_size": 2, "quantization": "wint8"},
            "100 of the 200 intermediate units, but --quantization needs .* 64; .* allows 1$",
        ),
    ],
)
def test_a_size_that_does_not_fit_is_refused_with_those_that_do(
    tiny_llama, device, settings, message
):
    with pytest.raises(TandemError, match=message):
        resolve_spec(ServeConfig(model=str(tiny_llama), **settings), device)
