"""The whole cluster on one card."""

import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest
import torch

from tandem import LLM, CompletionOutput, RequestOutput, SamplingParams
from tandem.ops.backend import Backend
from tests.cluster.server import Server, eventually
from tests.models.test_agreement import TOLERANCE, assert_agrees
from tests.pangu import Pangu
from tests.tiny import VOCAB, save_random_model

pytestmark = pytest.mark.skipif(Backend.choose(None, None).device != "cuda", reason="needs a GPU")


def as_result(prompt, stream):
    ids, logprobs = map(list, zip(*stream, strict=True))
    return RequestOutput(prompt, [CompletionOutput("", ids, logprobs, "length")])


def test_requests_go_through_a_prefill_actor_and_cuda_ipc(tmp_path):
    reference = save_random_model(tmp_path, "qwen3", head_dim=128)
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=n) for n in (1, 15, 16, 17, 63, 64, 65, 300) * 4]
    flags = "--min-remote-prefill 0 --max-num-batched-tokens 64 --num-blocks 1000"
    with Server(tmp_path, flags) as server:

        def generate(prompt):
            return as_result(prompt, server.stream(prompt, temperature=0, max_tokens=40))

        with ThreadPoolExecutor(8) as pool:
            assert_agrees(reference, list(pool.map(generate, prompts)), TOLERANCE["cuda"])
        server.wait_until_idle()
        assert server.metric("handoffs_total") == len(prompts)
        assert server.metric("prefill_tokens_total", role="decode") == 0
        assert server.metric("kv_transfer_bytes_total", transport="cuda_ipc") > 0
        assert server.metric("kv_transfer_bytes_total", transport="object_store") == 0

        # The decode actor has the prefill actor's pool open when that dies.
        stream = server.stream(prompts[-1], temperature=0, max_tokens=200)
        start = list(islice(stream, 3))
        [prefill] = server.actors("prefill")
        os.kill(prefill["pid"], signal.SIGKILL)
        results = [as_result(prompts[-1], start + list(stream))]
        eventually(
            lambda: [a["id"] != prefill["id"] for a in server.actors("prefill")] == [True], 90
        )
        results.append(generate(prompts[0] * 50))
        assert_agrees(reference, results, TOLERANCE["cuda"])
        server.wait_until_idle()


def test_experts_and_a_latent_int8_cache_give_the_same_bits_through_cuda_ipc(tmp_path):
    Pangu(tmp_path)
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=n) for n in (1, 16, 17, 65, 300)]
    rounding = {"quantization": "wint4", "kv_cache_dtype": "int8"}
    llm = LLM(tmp_path, deterministic=True, num_blocks=64, max_num_seqs=1, **rounding)
    alone = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=20, ignore_eos=True))
    flags = "--min-remote-prefill 0 --num-blocks 200 --deterministic --speculative mtp"
    with Server(tmp_path, f"{flags} --quantization wint4 --kv-cache-dtype int8") as server:
        for prompt, [output] in zip(prompts, (result.outputs for result in alone), strict=True):
            expected = list(zip(output.token_ids, output.token_logprobs, strict=True))
            assert list(server.stream(prompt, temperature=0, max_tokens=20)) == expected
        server.wait_until_idle()
        assert server.metric("handoffs_total") == len(prompts)
        assert server.metric("kv_transfer_bytes_total", transport="cuda_ipc") > 0


def test_two_actors_on_dummy_weights_divide_the_card(tmp_path):
    shutil.copy(
        Path(__file__).parents[2] / "benchmarks/shapes/qwen3-0.6b.json", tmp_path / "config.json"
    )
    free_before, total = torch.cuda.mem_get_info()
    with Server(tmp_path, "--load-format dummy --gpu-memory-utilization 0.5") as server:
        assert 0.45 < (free_before - torch.cuda.mem_get_info()[0]) / total <= 0.5
        first, second = (actor["blocks"]["total"] for actor in server.actors())
        assert first == pytest.approx(second, rel=0.1)
        assert len(list(server.stream(list(range(4096)), max_tokens=64))) == 64
        assert server.metric("handoffs_total") == 1
        server.wait_until_idle()
