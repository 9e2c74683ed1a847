"""A model with windows and one with a recurrent state, through real actors and transports."""

import os
import signal
from itertools import islice

import pytest

from tandem import LLM, SamplingParams
from tests.cluster.server import Server, eventually
from tests.helpers.eagle3_heads import add_eagle3
from tests.helpers.mtp_heads import save_random_assistant
from tests.helpers.tiny_models import save_random_model

PROMPT = list(range(10, 210))


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text"])
def test_a_stream_is_handed_off_found_again_and_outlives_its_actor(tmp_path, family):
    save_random_model(tmp_path, family, max_position_embeddings=4096)
    llm = LLM(tmp_path, device="cpu")

    def alone(prompt, **fields):
        [output] = llm.generate(prompt, SamplingParams(ignore_eos=True, **fields))[0].outputs
        return list(zip(output.token_ids, output.token_logprobs, strict=True))

    flags = "--device cpu --num-threads 1 --min-remote-prefill 20 --min-prefill 1"
    if family == "gemma4_text":
        save_random_assistant(tmp_path / "assistant", family, {"max_position_embeddings": 4096})
        flags += f" --speculative mtp --mtp-weights {tmp_path / 'assistant'}"
    else:
        flags += f" --speculative eagle3 --mtp-weights {add_eagle3(tmp_path)['mtp_weights']}"
    with Server(tmp_path, flags) as server:
        assert list(server.stream(PROMPT, seed=0)) == alone(PROMPT, seed=0)
        eventually(lambda: server.metric("handoffs_total") == 1)

        next_turn, fields = [*PROMPT[:-2], 5, 6, 7], {"seed": 1, "max_tokens": 3000}
        stream = server.stream(next_turn, **fields)
        start = list(islice(stream, 50))
        [decode] = eventually(lambda: [a for a in server.actors("decode") if a["running"]])
        os.kill(decode["pid"], signal.SIGKILL)
        assert decode["prefix_cache"]["hits"]["device"] == 192
        assert [*start, *stream] == alone(next_turn, **fields)
        eventually(lambda: server.metric("replays_total") == 1)
        server.wait_until_idle()
        assert server.metric("spec_decode_num_draft_tokens_total")
