"""Quantized weights stay small once they are loaded."""

import gc
from types import FunctionType, ModuleType

import numpy as np
import pytest
from safetensors.torch import load_file

from tandem import LLM
from tandem.ops.tensor import Tensor, size_in_bytes
from tests.helpers.quantized.checkpoint import UNPACKED, is_projection, matrices_of
from tests.helpers.quantized.models import save_quantized_model


def bytes_held(folder):
    """Of all tensors and arrays that an engine refers to."""
    llm = LLM(folder, num_blocks=1, max_num_seqs=1, max_num_batched_tokens=1, max_model_len=16)
    sizes, seen, pending = {}, set(), [llm]
    while pending:
        each = pending.pop()
        if id(each) in seen or isinstance(each, type | ModuleType | FunctionType):
            continue
        seen.add(id(each))
        if isinstance(each, Tensor):
            sizes[each.data_ptr()] = max(size_in_bytes(each), sizes.get(each.data_ptr(), 0))
        elif isinstance(each, np.ndarray):
            sizes[each.ctypes.data] = max(each.nbytes, sizes.get(each.ctypes.data, 0))
        pending += gc.get_referents(each)
    return sum(sizes.values())


@pytest.mark.parametrize(
    ("family", "format", "bits"),
    [
        ("llama", "ct-fp8-channel", 8),
        ("llama", "ct-w8a8", 8),
        ("llama", "awq", 4),
        ("llama", "ct-mxfp4", 4),
        ("llama", "modelopt-fp8", 8),
        ("llama", "ct-nvfp4", 4),
        ("qwen3_moe", "fp8-block", 8),
        ("qwen3_moe", "gptq-act-order", 4),
    ],
)
def test_a_weight_takes_little_more_than_its_bits(tmp_path, family, format, bits):
    save_quantized_model(tmp_path, family, format)
    matrices = matrices_of(load_file(tmp_path / UNPACKED / "model.safetensors"))
    count = sum(weight.numel() for name, weight in matrices.items() if is_projection(name))
    saved = bytes_held(tmp_path / UNPACKED) - bytes_held(tmp_path)
    held = 16 - 8 * saved / count
    print(f"{held:.2f} bits a weight")
    assert bits - 0.1 <= held <= bits + 1.25
