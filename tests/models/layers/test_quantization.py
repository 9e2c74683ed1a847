"""--quantization against transformers, which is given the weights as they were rounded."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from tandem import LLM, SamplingParams
from tandem.models.layers import weight_packing
from tandem.models.quantization.host_matrix import HostMatrix
from tandem.models.quantization.rounding import ROUNDED_FORMATS, round_matrix
from tests.helpers.agreement import assert_agrees
from tests.helpers.quantized.models import tolerance
from tests.helpers.tiny_models import SMOLLM, VOCAB, save_random_model

SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "ernie4_5_moe": {"moe_k": 8},  # all of them, so that no near tie sends a GPU another way
}


@pytest.fixture
def rounded_rows(monkeypatch):
    """What each row becomes as a model loads, and in which format, by its bytes in bfloat16."""
    found = {}

    def round_and_record(device, matrix, format, *others):
        codes, *floats = plain = round_matrix(device, matrix, format, *others)
        scales, zeros, row_scales = (
            None if x is None else device.fetch(x).view(np.float32).reshape(x.shape) for x in floats
        )
        rows, columns = matrix.shape
        groups = np.arange(columns) // (format.group_size or columns)
        codes = device.fetch(codes).reshape(rows, columns)
        after = HostMatrix(format.element, codes, groups, scales, zeros, row_scales).dequantize()
        for before, row in zip(device.fetch(matrix).reshape(rows, -1), after, strict=True):
            found[before.tobytes()] = row, format
        return plain

    monkeypatch.setattr(weight_packing, "round_matrix", round_and_record)
    return found


@pytest.mark.parametrize(
    ("family", "quantization", "dense"),
    [
        ("llama", "wint8", "wint8"),
        ("llama", "wint4", "wint4"),
        ("llama", "fp8", "fp8"),
        ("ernie4_5_moe", "wint4", "wint8"),
        ("ernie4_5_moe", "fp8", "fp8"),
    ],
)
def test_layers_multiply_the_rounded_weights(
    tmp_path, backend, rounded_rows, family, quantization, dense
):
    reference, device = save_random_model(tmp_path, family, **SETTINGS[family]), backend.open(1)
    prompts = [random.Random(n).choices(range(VOCAB), k=n) for n in (1, 17, 150)]
    llm = LLM(tmp_path, quantization=quantization, num_blocks=32, max_num_seqs=4)
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    for name, weight in reference.named_parameters():
        if name.endswith(("_proj.weight", "_proj")):
            saved = weight.data.flatten(0, -2).bfloat16().view(torch.uint8).numpy()
            rows, formats = zip(*(rounded_rows[row.tobytes()] for row in saved), strict=True)
            format = ROUNDED_FORMATS[quantization if weight.ndim == 3 else dense]
            if dense == "wint4" and not name.endswith(("o_proj.weight", "down_proj.weight")):
                format = replace(format, group_size=128)
            assert set(formats) == {format}
            rounded = torch.tensor(np.stack(rows)).reshape(weight.shape)
            assert 0 < (rounded - weight).norm() < 0.12 * weight.norm()
            weight.data = rounded
    assert_agrees(reference, results, tolerance(quantization, device))


def test_smollm_still_knows_a_capital_at_four_bits():
    llm = LLM(SMOLLM, quantization="wint4", num_blocks=8, max_num_seqs=1)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    assert (
        "Paris" in llm.chat(chat, SamplingParams(temperature=0, max_tokens=12))[0].outputs[0].text
    )
