"""Graphs are recorded at start, and never while requests wait."""

import re

import pytest

from tandem import LLM, SamplingParams
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.tiny_models import save_random_model


@pytest.mark.parametrize("speculative", [None, "ngram"])
def test_no_step_records_a_graph(tmp_path, monkeypatch, speculative):
    save_random_model(tmp_path, "llama")
    llm = LLM(add_tokenizer(tmp_path), num_blocks=64, max_num_seqs=12, speculative=speculative)
    monkeypatch.setattr(llm._engine.pool.device, "record", pytest.fail)
    patterns = [f"[0-9]{{{2 * length}}}" for length in range(1, 13)]  # so the batch has every size
    params = [SamplingParams(max_tokens=40, structured_outputs={"regex": p}) for p in patterns]
    results = llm.generate(["?"] * 13, [*params, SamplingParams(max_tokens=50, logprobs=2)])
    assert all(map(re.fullmatch, patterns, (result.outputs[0].text for result in results)))
