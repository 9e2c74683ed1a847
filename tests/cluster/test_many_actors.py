"""Two actors of each role with small pools, until none is left. The tests run in order."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
import pytest

from tandem import LLM, SamplingParams
from tests.cluster.server import Server, eventually
from tests.tiny import save_random_model

POOL_TOKENS = 4096


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_random_model(folder, "qwen3", max_position_embeddings=8192, num_hidden_layers=4)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = "--device cpu --prefill 2 --decode 2 --min-remote-prefill 20 --num-blocks 256"
    with Server(folder, flags + " --num-threads 1") as server:
        yield server


@pytest.fixture(scope="module")
def alone(folder):
    llm = LLM(folder, device="cpu")

    def answer(prompt, **fields):
        [output] = llm.generate(prompt, SamplingParams(ignore_eos=True, **fields))[0].outputs
        return list(zip(output.token_ids, output.token_logprobs, strict=True))

    return answer


def test_a_short_prompt_stays_on_its_decode_actor(server, alone):
    assert list(server.stream([1] * 19, seed=0)) == alone([1] * 19, seed=0)
    assert server.metric("prefill_tokens_total", role="prefill") == 0


def test_32_long_generations_finish_in_small_pools_on_all_actors(server, alone):
    prompts, fields = [[i] * 100 for i in range(32)], {"seed": 1, "max_tokens": 500}
    with ThreadPoolExecutor(32) as pool:
        got = list(pool.map(lambda prompt: list(server.stream(prompt, **fields)), prompts))
    assert got == [alone(prompt, **fields) for prompt in prompts]
    server.wait_until_idle()
    assert server.metric("num_preemptions_total") > 0
    assert all(actor["blocks"]["cached"] for actor in server.actors())


def test_a_prompt_larger_than_a_whole_pool_is_a_400(server):
    with pytest.raises(openai.BadRequestError, match="the KV pool holds 4,096"):
        list(server.stream([1] * POOL_TOKENS))


def test_a_stream_goes_on_elsewhere_when_its_decode_actor_is_killed(server, alone):
    prompt, fields = [7] * 50, {"seed": 2, "max_tokens": 2500}
    stream = server.stream(prompt, **fields)
    start = list(islice(stream, 5))
    [busy] = eventually(lambda: [actor for actor in server.actors("decode") if actor["running"]])
    os.kill(busy["pid"], signal.SIGKILL)
    assert start + list(stream) == alone(prompt, **fields)
    assert server.metric("replays_total") == 1
    server.wait_until_idle()


def test_prompts_are_prefilled_locally_once_every_prefill_actor_is_gone(server, alone):
    prompt, prefills = [9] * 3500, server.actors("prefill")
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(lambda: list(server.stream(prompt, seed=3)))
        eventually(lambda: server.actors("decode")[0]["running"])
        for actor in prefills:
            os.kill(actor["pid"], signal.SIGKILL)
    assert answer.result() == alone(prompt, seed=3)
    assert server.metric("handoff_failures_total") == 1
    assert list(server.stream([8] * 99, seed=3)) == alone([8] * 99, seed=3)
    assert [actor["role"] for actor in server.actors()] == ["decode"]
    server.wait_until_idle()


def test_with_no_decode_actor_a_stream_ends_in_an_error_and_requests_get_503(server):
    stream = server.stream([5], max_tokens=4000)
    next(stream)
    os.kill(server.actors("decode")[0]["pid"], signal.SIGKILL)
    with pytest.raises(openai.APIError, match="no decode actor"):
        list(stream)
    assert server.request("/health")[0] == 503
    status, text = server.request("/v1/completions", {"prompt": [1]})
    assert (status, json.loads(text)["error"]["type"]) == (503, "server_error")
