"""The whole cluster on one GPU."""

import json
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tandem import LLM, CompletionOutput, RequestOutput, SamplingParams, TandemError
from tandem.ops.backend import Backend
from tests.cluster.server import Server, eventually
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.pangu_reference import Pangu
from tests.helpers.quantized.models import save_quantized_model
from tests.helpers.tiny_models import SMOLLM, VOCAB, save_random_model
from tests.test_cli import one_line, serve_error

pytestmark = pytest.mark.gpu
SHAPES = Path(__file__).parents[2] / "benchmarks/shapes"


def as_result(prompt, stream):
    ids, logprobs = map(list, zip(*stream, strict=True))
    return RequestOutput(prompt, [CompletionOutput("", ids, logprobs, "length")])


TOPICS = ["the water cycle", "binary search", "the Roman Empire", "bread", "jazz", "volcanoes"]
CHATS = [
    [{"role": "user", "content": f"I know little, so please be patient with me. {task} {topic}."}]
    for topic in TOPICS
    for task in ("Explain", "Write a poem about", "List five facts about", "Tell a story about")
]


@pytest.fixture(scope="class")
def smollm():
    if not find_spec("paddle"):
        pytest.skip("needs Paddle")
    flags = "--device cuda --tensor-library paddle --deterministic --min-remote-prefill 0"
    with Server(SMOLLM, f"{flags} --gpu-memory-utilization 0.2") as server:
        yield server


def chat(server, messages, **fields):
    """The prompt, and then the answer's tokens and their logprobs."""
    fields = {"temperature": 0, "max_tokens": 100} | fields
    [choice] = server.client.chat.completions.create(
        model=SMOLLM,
        messages=messages,
        logprobs=True,
        extra_body={"return_token_ids": True},
        **fields,
    ).choices
    prompt = json.loads(server.request("/tokenize", {"messages": messages})[1])["tokens"]
    return prompt, choice.token_ids, [entry.logprob for entry in choice.logprobs.content]


class TestPublishedWeightsUnderPaddle:
    def test_the_answer_is_right_and_comes_through_cuda_ipc_with_no_pytorch(self, smollm):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = smollm.client.chat.completions.create(
            model=SMOLLM, messages=question, temperature=0
        )
        assert "Paris" in reply.choices[0].message.content
        assert f"(cuda, {torch.cuda.get_device_name()}, paddle)" in smollm.log()
        smollm.wait_until_idle()
        eventually(lambda: smollm.metric("handoffs_total"))
        assert smollm.metric("prefill_tokens_total", role="decode") == 0
        assert smollm.metric("kv_transfer_bytes_total", transport="cuda_ipc") > 0
        maps = {p.pid: Path(f"/proc/{p.pid}/maps").read_text() for p in smollm.processes()}
        assert not any("libtorch" in text for text in maps.values())
        assert all("libpaddle" in maps[actor["pid"]] for actor in smollm.actors())

    def test_logprobs_are_no_further_from_float32_than_transformers_own_bfloat16(self, smollm):
        answers = [chat(smollm, messages) for messages in CHATS]

        @torch.no_grad()
        def logprobs_in(dtype):
            model, found = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype).cuda(), []
            for prompt, ids, _ in answers:
                logits = model(torch.tensor([prompt + ids]).cuda()).logits[0, len(prompt) - 1 : -1]
                found += logits.double().log_softmax(-1)[range(len(ids)), ids].tolist()
            return np.array(found)

        exact = logprobs_in(torch.float32)
        ours = np.abs(np.concatenate([logprobs for _, _, logprobs in answers]) - exact)
        theirs = np.abs(logprobs_in(torch.bfloat16) - exact)
        for name, errors in (("Tandem", ours), ("transformers", theirs)):
            print(f"{name}, {len(errors)} tokens: mean {errors.mean():.4f}, max {errors.max():.3f}")
        assert ours.mean() <= theirs.mean() and ours.max() <= theirs.max()

    def test_a_crowd_in_the_split_cluster_gets_the_bits_of_one_request_alone(self, smollm):
        llm = LLM(SMOLLM, deterministic=True, num_blocks=64, max_num_seqs=1)
        styles = [{"temperature": 0.8 * (i % 2), "seed": i} for i in range(len(CHATS))]
        alone = llm.chat(CHATS, [SamplingParams(max_tokens=100, **style) for style in styles])
        with ThreadPoolExecutor(len(CHATS)) as pool:
            together = pool.map(
                lambda messages, style: chat(smollm, messages, **style), CHATS, styles
            )
            for (_, ids, logprobs), result in zip(together, alone, strict=True):
                [output] = result.outputs
                assert (ids, logprobs) == (output.token_ids, output.token_logprobs)

    def test_sleep_frees_the_card_and_waking_brings_the_old_weights_or_new_ones(
        self, smollm, smollm_folder, tmp_path
    ):
        def call(path, body=b""):
            status, text = smollm.request(path, body)
            assert status == 200, text
            return torch.cuda.mem_get_info()[0]

        before, (free, total) = chat(smollm, CHATS[0]), torch.cuda.mem_get_info()
        pids = [actor["pid"] for actor in smollm.actors()]
        assert call("/sleep") - free > 0.18 * total
        assert smollm.request("/v1/completions", {"prompt": "a"})[0] == 503
        assert abs(call("/wake_up") - free) < 0.02 * total
        assert not set(pids) & {actor["pid"] for actor in smollm.actors()}
        assert chat(smollm, CHATS[0]) == before

        weights = load_file(smollm_folder / "model.safetensors")
        weights["model.norm.weight"] = weights["model.norm.weight"] * 0.5
        save_file(weights, tmp_path / "model.safetensors")
        shutil.copy(smollm_folder / "config.json", tmp_path)
        call("/sleep")
        call("/wake_up", {"model_path": str(tmp_path)})
        prompt, ids, logprobs = chat(smollm, CHATS[0])
        llm = LLM(tmp_path, deterministic=True, num_blocks=64)
        params = SamplingParams(temperature=0, max_tokens=len(ids))
        assert llm.generate(prompt, params)[0].outputs[0].token_logprobs == logprobs != before[2]


def test_a_card_that_is_full_or_too_small_gives_one_message(tmp_path):
    shape = json.loads((SHAPES / "llama-8b.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(shape | {"num_hidden_layers": 400}))
    assert "the model needs at least 165.5 GiB" in one_line(serve_error(tmp_path))

    (tmp_path / "config.json").write_text(json.dumps(shape))
    for left in (3 << 30, 100 << 20):  # the second leaves no room for a context
        held = torch.empty(torch.cuda.mem_get_info()[0] - left, dtype=torch.uint8, device="cuda")
        try:
            print(line := one_line(serve_error(tmp_path)))
            assert "stop the other programs" in line
        finally:
            del held
            torch.cuda.empty_cache()


def test_memory_that_runs_out_during_a_load_is_explained(tiny_llama):
    with pytest.raises(TandemError, match=r"GiB free, too little for the next [\d,]+ MiB"):
        Backend.choose(None, None).open(1).empty([1 << 40], "uint8")
    assert LLM(tiny_llama, num_blocks=8).generate([1, 2], SamplingParams(max_tokens=2))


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


@pytest.mark.parametrize(("format", "cache"), [("fp8-block", "fp8"), ("gptq-act-order", "auto")])
def test_a_quantized_stream_keeps_its_bits_when_its_actor_dies(tmp_path, format, cache):
    save_quantized_model(tmp_path, "ernie4_5_moe", format, max_position_embeddings=4096)
    prompt, fields = random.Random(0).choices(range(VOCAB), k=70), {"seed": 1, "max_tokens": 3000}
    llm = LLM(tmp_path, deterministic=True, num_blocks=256, max_num_seqs=1, kv_cache_dtype=cache)
    [output] = llm.generate(prompt, SamplingParams(ignore_eos=True, **fields))[0].outputs
    expected = list(zip(output.token_ids, output.token_logprobs, strict=True))
    flags = f"--min-remote-prefill 0 --num-blocks 256 --deterministic --kv-cache-dtype {cache}"
    with Server(tmp_path, flags) as server:
        assert list(server.stream(prompt, seed=1, max_tokens=20)) == expected[:20]
        eventually(lambda: server.metric("kv_transfer_bytes_total", transport="cuda_ipc"))
        [decode] = server.actors("decode")
        stream = server.stream(prompt, **fields)
        start = list(islice(stream, 3))
        os.kill(decode["pid"], signal.SIGKILL)
        assert start + list(stream) == expected
        eventually(lambda: server.metric("replays_total") == 1)
        server.wait_until_idle()


def test_two_actors_on_dummy_weights_divide_the_card(tmp_path):
    shutil.copy(SHAPES / "qwen3-0.6b.json", tmp_path / "config.json")
    free_before, total = torch.cuda.mem_get_info()
    with Server(tmp_path, "--load-format dummy --gpu-memory-utilization 0.5 --prefill 1") as server:
        assert 0.45 < (free_before - torch.cuda.mem_get_info()[0]) / total <= 0.5
        first, second = (actor["blocks"]["total"] for actor in server.actors())
        assert first == pytest.approx(second, rel=0.1)
        assert len(list(server.stream(list(range(4096)), max_tokens=64))) == 64
        assert server.metric("handoffs_total") == 1
        server.wait_until_idle()
