"""Prompts, settings and checks that the tests of tensor parallelism share."""

import os
import random

import numpy as np
import psutil
import pytest

from tandem import SamplingParams
from tests.helpers.chat_tokenizer import WEATHER

SMALL = {"device": "cpu", "num_blocks": 64, "max_num_batched_tokens": 40, "max_num_seqs": 8}
IN_64S = {"intermediate_size": 256, "moe_intermediate_size": 128}  # for quantized weights
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
PROMPTS = [random.Random(n).choices(range(9, 270), k=n) for n in (1, 16, 17, 30, 90)]
FEATURES = [
    {"temperature": 0},
    {"structured_outputs": {"json": WEATHER}, "logprobs": 2},
    {"temperature": 0.8, "top_k": 20, "repetition_penalty": 1.3},
    {"prompt_logprobs": 3, "logprobs": 20},
    {"structured_outputs": {"regex": r"(ab|yes|é){9,12}\d"}},
]
MIXED = [SamplingParams(seed=i, max_tokens=30, **f) for i, f in enumerate(FEATURES)]


def followers():
    return [
        process
        for process in psutil.process_iter(["ppid", "cmdline"], ad_value=())
        if process.info["ppid"] == os.getpid()
        and "tandem.engine.follower_main" in process.info["cmdline"]
    ]


def assert_alike(results, expected, tolerance):
    for got, wanted in zip(results, expected, strict=True):
        [ours], [theirs] = got.outputs, wanted.outputs
        assert ours.token_ids == theirs.token_ids
        assert ours.token_logprobs == pytest.approx(theirs.token_logprobs, abs=tolerance)
        assert np.allclose(ours.top_logprobs, theirs.top_logprobs, atol=tolerance, rtol=0)
        scores = [[score for score, _ in r.prompt_logprobs] for r in (got, wanted)]
        assert scores[0] == pytest.approx(scores[1], abs=tolerance)
