"""Writes AWQ and GPTQ checkpoints.

These packers are our own, so they take any model and need no library. test_makers_checkpoints.py
compares their bytes with those of AutoAWQ and GPTQModel.
"""

from dataclasses import dataclass

import numpy as np
import torch

from tests.helpers.quantized.checkpoint import Quantized, input_order, is_projection


@dataclass(frozen=True)
class Rounded:
    codes: torch.Tensor  # [inputs, outputs], unsigned
    scales: torch.Tensor  # [groups, outputs] float16
    zeros: torch.Tensor  # [groups, outputs]
    group_of: torch.Tensor  # [inputs]

    def unpack(self):
        return ((self.codes - self.zeros[self.group_of]) * self.scales[self.group_of].float()).T

    def as_linear(self):
        linear = torch.nn.Linear(*self.codes.shape, bias=False)
        linear.weight.data = self.unpack()
        return linear


def round_to_integers(weight, bits, group_of, is_symmetric):
    """Rounds to the nearest of 2**bits steps, which span each group's values and zero."""
    top, values = 2**bits - 1, weight.T
    groups = [values[group_of == group] for group in range(group_of.max() + 1)]
    low = torch.stack([group.amin(0) for group in groups]).clamp(max=0)
    high = torch.stack([group.amax(0) for group in groups]).clamp(min=0)
    if is_symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).clamp(min=1e-5).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if is_symmetric else (-low / scales).round()
    if not is_symmetric:  # the extremes, which groups of one sign have, and random ones never
        zeros[0, 1], zeros[-1, 10] = 0, top
    codes = (values / scales[group_of] + zeros[group_of]).round().clamp(0, top)
    return Rounded(codes.long(), scales, zeros.long(), group_of)


def pack_words(codes, bits):
    """Neighbours along the last axis share an int32, with the first in its lowest bits."""
    fields = codes.reshape(len(codes), -1, 32 // bits) << torch.arange(0, 32, bits)
    return torch.from_numpy(fields.sum(-1).numpy().astype(np.int32))


@dataclass(frozen=True)
class Awq:
    group_size: int = 128
    skipped: tuple[str, ...] = ()  # parts of module names

    def quantize(self, matrices):
        config = {"quant_method": "awq", "bits": 4, "group_size": self.group_size}
        config |= {"version": "gemm", "zero_point": True}
        config["modules_to_not_convert"] = list(self.skipped) or None
        result = Quantized(config, dtype=torch.float16)
        for module, weight in matrices.items():
            if is_projection(module) and not any(part in module for part in self.skipped):
                rounded = self.round(weight)
                result.add(module, rounded.unpack(), **self.pack(rounded))
        return result

    def round(self, weight):
        group_of = torch.arange(weight.shape[1]) // self.group_size
        return round_to_integers(weight, 4, group_of, is_symmetric=False)

    def pack(self, rounded):
        def even_outputs_first(codes):  # within each word
            return pack_words(codes.reshape(len(codes), -1, 4, 2).transpose(2, 3), 4)

        qweight, qzeros = even_outputs_first(rounded.codes), even_outputs_first(rounded.zeros)
        return {"qweight": qweight, "qzeros": qzeros, "scales": rounded.scales}


@dataclass(frozen=True)
class Gptq:
    bits: int = 4
    group_size: int = 128  # -1 for whole rows
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = "gptq"  # or gptq_v2
    has_zero_biases: bool = False  # AutoGPTQ saves a bias for every matrix

    def quantize(self, matrices):
        keys = ("bits", "group_size", "sym", "desc_act", "checkpoint_format")
        config = {key: getattr(self, key) for key in keys} | {"quant_method": "gptq"}
        config |= {"damp_percent": 0.01, "static_groups": False, "true_sequential": True}
        result = Quantized(config, files={"quantize_config.json": config}, dtype=torch.float16)
        for module, weight in matrices.items():
            if is_projection(module):
                rounded = self.round(module, weight)
                result.add(module, rounded.unpack(), **self.pack(rounded))
                if self.has_zero_biases:
                    result.stored[f"{module}.bias"] = torch.zeros(len(weight)).half()
        return result

    def round(self, module, weight):
        columns = weight.shape[1]
        places = input_order(module, columns) if self.desc_act else torch.arange(columns)
        group_of = places // (columns if self.group_size == -1 else self.group_size)
        return round_to_integers(weight, self.bits, group_of, self.sym)

    def pack(self, rounded):
        qzeros = pack_words(rounded.zeros, self.bits)
        if self.checkpoint_format == "gptq":
            # Each is stored less one. GPTQModel subtracts whole words, so a zero point of 0
            # borrows from its neighbour.
            qzeros -= pack_words(torch.ones_like(rounded.zeros), self.bits)
        return {
            "qweight": pack_words(rounded.codes.T, self.bits).T,
            "qzeros": qzeros,
            "scales": rounded.scales,
            "g_idx": rounded.group_of.int(),
        }
