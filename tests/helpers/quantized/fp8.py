"""Writes `quant_method: fp8`, with transformers' own quantizer and dequantizer."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.nn.functional import pad
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.helpers.quantized.checkpoint import Quantized, is_projection


def round_to_fp8(weight, block):
    """The codes, the scale of each block, and what they stand for."""
    rows, columns = weight.shape
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    # transformers takes only whole blocks, and DeepSeek-V3 has short ones. Zeros change no scale.
    padded = pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
    codes, scales = Fp8Quantize(quantizer).convert({"matrix.weight": [padded]}).values()
    stored = {"weight": [codes], "weight_scale_inv": [scales]}
    [unpacked] = Fp8Dequantize(quantizer).convert(stored).values()
    if isinstance(unpacked, list):  # as in transformers 5.17
        [unpacked] = unpacked
    assert unpacked.dtype == torch.float32
    return codes[:rows, :columns], scales, unpacked[:rows, :columns]


@dataclass(frozen=True)
class Fp8Blocks:
    """As DeepSeek-V3 and Qwen3 are published."""

    skipped: tuple[str, ...] = ()  # modules

    def quantize(self, matrices):
        config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        result = Quantized(config | {"weight_block_size": [128, 128]})
        for module, weight in matrices.items():
            if is_projection(module) and module not in self.skipped:
                codes, scales, unpacked = round_to_fp8(weight, (128, 128))
                result.add(module, unpacked, weight=codes, weight_scale_inv=scales)
        if self.skipped:
            result.config["modules_to_not_convert"] = ["lm_head", *self.skipped]
        return result


@dataclass(frozen=True)
class Fp8:
    """One scale for a matrix, as AutoFP8 saves it, or one for each output."""

    activation_scheme: str = "dynamic"
    per_channel: bool = False

    def quantize(self, matrices):
        config = {"quant_method": "fp8", "activation_scheme": self.activation_scheme}
        result = Quantized(config | {"ignored_layers": ["lm_head"]})
        for module, weight in matrices.items():
            if is_projection(module):
                block = (1 if self.per_channel else len(weight), weight.shape[1])
                codes, scales, unpacked = round_to_fp8(weight, block)
                scales = scales if self.per_channel else scales.reshape(())
                result.add(module, unpacked, weight=codes, weight_scale=scales)
                if self.activation_scheme == "static":
                    result.stored[f"{module}.input_scale"] = torch.tensor(0.02)
        return result
