"""A real model, quantized by compressed-tensors."""

import shutil

from tandem import LLM, SamplingParams
from tests.helpers.quantized.checkpoint import quantize_checkpoint
from tests.helpers.quantized.compressed import CompressedTensors, scheme


def test_smollm_with_fp8_attention_and_four_bit_mlps_knows_a_capital(smollm_folder, tmp_path):
    for path in smollm_folder.iterdir():
        if path.suffix in (".json", ".safetensors"):
            shutil.copyfile(path, tmp_path / path.name)
    schemes = [scheme("FP8_DYNAMIC", "re:.*self_attn"), scheme("W4A16_ASYM", group_size=32)]
    shutil.rmtree(quantize_checkpoint(tmp_path, CompressedTensors(schemes, ignore=["lm_head"])))
    assert (tmp_path / "model.safetensors").stat().st_size < 135e6  # of 269 MB

    chat = [{"role": "user", "content": "What is the capital of France?"}]
    llm = LLM(tmp_path, num_blocks=8, max_num_seqs=1)
    [result] = llm.chat(chat, SamplingParams(temperature=0, max_tokens=12))
    assert result.outputs[0].text.startswith("The capital of France is Paris")
