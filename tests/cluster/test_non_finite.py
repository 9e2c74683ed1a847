"""Logits and weights that are not finite, as a client and an operator see them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from safetensors.numpy import load_file, save_file

from tandem import LLM, SamplingParams
from tests.cluster.server import Server, eventually
from tests.helpers.overflow import POISON, with_overflow
from tests.helpers.tiny_models import save_random_model

PROMPT = list(range(10, 60))
SPOILT = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    save_random_model(folder := tmp_path_factory.mktemp("healthy"), "llama")
    return folder


@pytest.fixture(scope="module")
def server(healthy, tmp_path_factory):
    weight = "model.layers.0.self_attn.v_proj.weight"
    folder = with_overflow(healthy, tmp_path_factory.mktemp("overflowing") / "model", weight)
    flags = "--device cpu --num-threads 1 --num-blocks 64 --min-remote-prefill 20"
    with Server(folder, flags) as server:
        yield server


def healthy_answer(healthy, prompt, **fields):
    params = SamplingParams(ignore_eos=True, **fields)
    [output] = LLM(healthy, device="cpu", num_blocks=32).generate(prompt, params)[0].outputs
    return list(zip(output.token_ids, output.token_logprobs, strict=True))


def test_an_overflow_is_its_own_requests_error_and_is_counted(server, healthy):
    fields = {"seed": 1, "max_tokens": 300, "logit_bias": {POISON: -100}}
    bodies = [
        {"prompt": [5, POISON]},  # the decode actor runs it
        {"prompt": [*PROMPT, POISON, 5]},  # the prefill actor does
        {"prompt": [*PROMPT, POISON], "echo": True, "logprobs": 2},
    ]
    with ThreadPoolExecutor() as pool:
        bystander = pool.submit(list, server.stream(PROMPT, **fields))
        for status, text in pool.map(lambda body: server.request("/v1/completions", body), bodies):
            error = json.loads(text)["error"]
            assert (status, error["code"]) == (500, "non_finite_logits")
            assert "not finite at output token 1;" in error["message"]
        assert bystander.result() == healthy_answer(healthy, PROMPT, **fields)
    assert list(server.stream(PROMPT, **fields)) == bystander.result()
    eventually(lambda: server.metric("non_finite_logits_total") == len(bodies))
    assert server.request("/health")[0] == 200 and server.metric("actors_lost_total") == 0
    server.wait_until_idle()


def test_a_stream_gets_its_tokens_and_then_an_error_event(server, healthy):
    fields, got = {"seed": 2, "max_tokens": 300, "logit_bias": {POISON: 3}}, []
    with pytest.raises(openai.APIError, match="logits were not finite"):
        for pair in server.stream(PROMPT, **fields):
            got.append(pair)
    assert len(got) > 1 and got[-1][0] == POISON
    assert got == healthy_answer(healthy, PROMPT, **fields)[: len(got)]
    server.wait_until_idle()


def test_a_diverged_checkpoint_is_refused_and_the_server_stays_asleep(server, healthy, tmp_path):
    path = shutil.copytree(healthy, tmp_path / "diverged") / "model.safetensors"
    weights = load_file(path)
    weights[SPOILT][3, 4] = np.nan
    save_file(weights, path)
    assert server.request("/sleep", b"")[0] == 200
    status, text = server.request("/wake_up", {"model_path": str(path.parent)})
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, "model_path")
    assert f"{SPOILT} has 1 of 25,600 values that are NaN" in error["message"]
    assert json.loads(server.request("/is_sleeping")[1])["is_sleeping"]

    server.stop()  # so that only one cluster runs at a time
    refused = Server(path.parent, "--device cpu --prefill 0 --tensor-parallel-size 2")
    try:
        assert refused.process.wait(240) == 1
    finally:
        refused.stop()
    assert f"{SPOILT} has 1 of" in refused.log() and "Traceback" not in refused.log()
