"""Quantized models against transformers, on weights that rounding leaves as they are."""

import random

import numpy as np
import pytest
import torch

from tandem import LLM, SamplingParams
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.tiny_models import SMOLLM, VOCAB, save_random_model
from tests.ops.test_quant_gemm import exact_weights

SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "ernie4_5_moe": {"moe_k": 8},  # all of them, so that no near tie sends a GPU another way
}


def save_model(folder, family, dense_bits, expert_bits):
    model, rng = save_random_model(folder, family, **SETTINGS[family]), np.random.default_rng(0)
    for name, weight in model.named_parameters():
        if name.endswith(("_proj.weight", "_proj")):
            count, bits = (len(weight), expert_bits) if weight.ndim == 3 else (1, dense_bits)
            values = exact_weights(rng, count, *weight.shape[-2:], bits) / 16
            weight.data = torch.tensor(values).float().reshape(weight.shape)
    model.save_pretrained(folder)
    return model


def answers(folder, quantization):
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=length) for length in (1, 17, 150)]
    llm = LLM(folder, quantization=quantization, num_blocks=32, max_num_seqs=4)
    return llm.generate(prompts, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))


@pytest.mark.parametrize(
    ("family", "quantization", "bits"),
    [
        ("llama", "wint8", (8, 8)),
        ("llama", "wint4", (4, 4)),
        ("ernie4_5_moe", "wint8", (8, 8)),
        ("ernie4_5_moe", "wint4", (8, 4)),
    ],
)
def test_weights_that_fit_their_bits_lose_nothing(tmp_path, backend, family, quantization, bits):
    reference = save_model(tmp_path, family, *bits)
    assert_agrees(reference, answers(tmp_path, quantization), TOLERANCE[backend.device])


@pytest.mark.parametrize("family", SETTINGS)
def test_weights_that_need_more_bits_are_rounded(tmp_path, family):
    save_model(tmp_path, family, 8, 8)
    assert answers(tmp_path, "wint4") != answers(tmp_path, "wint8")


def test_smollm_still_knows_a_capital_at_four_bits():
    llm = LLM(SMOLLM, quantization="wint4", num_blocks=8, max_num_seqs=1)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    assert (
        "Paris" in llm.chat(chat, SamplingParams(temperature=0, max_tokens=12))[0].outputs[0].text
    )
