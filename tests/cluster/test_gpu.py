"""The whole cluster on one card."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from tandem import CompletionOutput, RequestOutput
from tandem.ops.backend import Backend
from tests.cluster.server import Server, eventually
from tests.models.test_agreement import TOLERANCE, assert_agrees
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
        os.kill(server.actors("prefill")[0]["pid"], signal.SIGKILL)
        results = [as_result(prompts[-1], start + list(stream))]
        eventually(lambda: not server.actors("prefill"))
        results.append(generate(prompts[0] * 50))
        assert_agrees(reference, results, TOLERANCE["cuda"])
        server.wait_until_idle()
