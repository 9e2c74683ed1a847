"""The pipe to vLLM's process. vLLM needs a GPU, so a module of a few lines stands in for it."""

import sys

import pytest

from benchmarks.common.workloads import Workload
from benchmarks.gpu.vllm_peer import start_vllm

STAND_IN = """
import time
from types import SimpleNamespace as SamplingParams

class LLM:
    model_config = SamplingParams(get_vocab_size=lambda: 10)

    def __init__(self, folder, max_model_len, **settings):
        print("a line of its log")
        self.longest = max_model_len

    def apply_model(self, function):
        pass

    def generate(self, prompts, params, use_tqdm):
        time.sleep(params[0].temperature)
        ids = [[0] * min(each.max_tokens, self.longest) for each in params]
        return [SamplingParams(outputs=[SamplingParams(token_ids=each)]) for each in ids]
"""


def test_it_times_workloads_and_shows_the_log_if_tokens_are_missing(tmp_path):
    (tmp_path / "vllm.py").write_text(STAND_IN)
    python = ["env", f"PYTHONPATH={tmp_path}", sys.executable]
    with start_vllm(python, {"model_type": "llama"}) as seconds:
        assert seconds(Workload(0.2, [(4, 2), (3, 5)])) >= 0.2
        with pytest.raises(RuntimeError, match=r"(?s)vLLM ended.*did not get their tokens"):
            seconds(Workload(0, [(4, 9000)]))
