"""Images and video through a prefill actor and a decode actor."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import openai
import pytest
import torch
from PIL import Image, ImageDraw

from tandem import LLM, SamplingParams
from tests.cluster.server import Server, eventually
from tests.helpers.agreement import TOLERANCE
from tests.helpers.tiny_vision_models import SMOLVLM, save_random_ernie_vl
from tests.media.media_server import MediaServer
from tests.media.model_folders import END_THINK, add_processor
from tests.media.sample_media import encode_image, image, photo, user, video

QUESTION, ONE_TILE = "What word is written in the image?", {"size": {"longest_edge": 512}}


@pytest.fixture(scope="module")
def smolvlm():
    flags = "--device cpu --num-blocks 200 --max-model-len 2048 --max-num-batched-tokens 48"
    with Server(SMOLVLM, f"{flags} --allowed-media-domains 127.0.0.1") as server:
        yield server


def sign(word):
    board = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(board).text((200, 100), word, "black", anchor="mm", font_size=90)
    return board


def ask(server, *parts):
    return server.client.chat.completions.create(
        model=server.model,
        messages=[user(*parts)],
        temperature=0,
        max_tokens=16,
        logprobs=True,
        extra_body={"mm_processor_kwargs": ONE_TILE, "return_token_ids": True},
    )


def test_smolvlm_reads_a_word_and_encodes_each_image_once(smolvlm):
    with MediaServer({"/sign.png": encode_image(sign("RIVER"))}) as host:
        linked = image(f"{host.url}/sign.png")
        replies = [ask(smolvlm, image(sign(word)), QUESTION) for word in ("RIVER", "CASTLE")]
        replies.append(ask(smolvlm, "Look at this.", linked, QUESTION))
    for word, reply in zip(("river", "castle", "river"), replies, strict=True):
        assert word in reply.choices[0].message.content.lower()
    assert replies[1].usage.prompt_tokens_details.cached_tokens == 0
    smolvlm.wait_until_idle()
    eventually(lambda: smolvlm.metric("handoffs_total") == 3)
    assert smolvlm.metric("mm_cache_queries_total", role="prefill") == 3
    assert smolvlm.metric("mm_cache_hits_total", role="prefill") == 1
    assert smolvlm.metric("mm_cache_queries_total", role="decode") == 0


def test_a_bad_image_is_the_callers_fault(smolvlm):
    whole = encode_image(photo(300, 200), "JPEG")
    for data, fault in ((whole[: len(whole) // 2], "damaged"), (b"text", "JPEG, PNG")):
        with pytest.raises(openai.BadRequestError, match=fault):
            ask(smolvlm, image(data), QUESTION)
    smolvlm.wait_until_idle()


def test_smolvlm_answers_as_in_transformers(smolvlm):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    reply = ask(smolvlm, image(sign("TANDEM")), QUESTION)
    [choice], processor = reply.choices, AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    chat = [user({"type": "image"}, QUESTION)]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[sign("TANDEM")], return_tensors="pt", **ONE_TILE)
    assert inputs["input_ids"].shape == (1, reply.usage.prompt_tokens)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    made = model.generate(
        **inputs,
        max_new_tokens=16,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert made.sequences[0, reply.usage.prompt_tokens :].tolist() == choice.token_ids
    expected = torch.cat(made.logits).log_softmax(1).amax(1).tolist()
    got = [entry.logprob for entry in choice.logprobs.content]
    print("logprob difference: largest", np.abs(np.subtract(got, expected)).max())
    assert got == pytest.approx(expected, abs=TOLERANCE["cpu"])


def stream(server, message, **fields):
    with server.client.chat.completions.create(
        model=server.model,
        messages=[message],
        stream=True,
        extra_body={"return_token_ids": True} | fields,
    ) as chunks:
        for chunk in chunks:
            yield from getattr(chunk.choices[0], "token_ids", None) or ()


def test_ernie_gives_the_librarys_tokens_though_its_decode_actor_dies(tmp_path, backend):
    save_random_ernie_vl(tmp_path, text={"max_position_embeddings": 4096})
    add_processor(tmp_path)
    messages = [user("Say", *(image(photo(60 * n, 200, n)) for n in range(1, k))) for k in (2, 4)]
    if backend.device == "cpu":  # machines with a GPU need not have PyAV
        frames = [photo(90, 60, seed) for seed in range(9)]
        messages.append(
            user(video(encode_image(frames[0], "GIF", save_all=True, append_images=frames)))
        )
    fields = {"seed": 1, "ignore_eos": True, "max_tokens": 2000, "reasoning_max_tokens": 7}
    llm = LLM(tmp_path, deterministic=True, num_blocks=600)
    results = llm.chat([[message] for message in messages], SamplingParams(**fields))
    expected = [result.outputs[0].token_ids for result in results]
    assert all(END_THINK in ids[:8] for ids in expected)
    flags = "--deterministic --num-blocks 600 --max-num-batched-tokens 24 --speculative ngram"
    with Server(tmp_path, flags) as server:
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(lambda m: [*stream(server, m, **fields)], messages)) == expected
        eventually(lambda: server.metric("handoffs_total") == len(messages))
        [decode], tokens = server.actors("decode"), stream(server, messages[-1], **fields)
        start = list(islice(tokens, 3))
        os.kill(decode["pid"], signal.SIGKILL)
        assert [*start, *tokens] == expected[-1]
        eventually(lambda: server.metric("replays_total") >= 1)
        server.wait_until_idle()
