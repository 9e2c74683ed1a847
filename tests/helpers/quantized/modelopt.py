"""Writes the FP8 and NVFP4 checkpoints of NVIDIA's Model Optimizer.

The packer is our own, so it takes any model and needs no library. test_makers_checkpoints.py
compares its bytes with those of nvidia-modelopt.
"""

from dataclasses import dataclass
from fnmatch import fnmatch

import torch

from tests.helpers.quantized.checkpoint import Quantized, is_projection

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_EVEN_FIRST = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # so that a tie goes to the even code
_E4M3 = torch.float8_e4m3fn


def pack_fp8(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(_E4M3)
    return codes.float() * scale, {"weight": codes, "weight_scale": scale}


def pack_nvfp4(weight):
    groups, overall = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1) / (6 * overall)).clamp(2**-9, 448).to(_E4M3)
    unpacked, packed = pack_fp4(groups, (scales.float() * overall)[..., None])
    return unpacked, {"weight": packed, "weight_scale": scales, "weight_scale_2": overall}


def pack_fp4(groups, steps):
    """Rounds [rows, groups, size] to E2M1 times `steps`. Returns that, and two codes a byte."""
    distances = ((groups / steps).abs()[..., None] - _E2M1[_EVEN_FIRST]).abs()
    magnitudes = _EVEN_FIRST[distances.argmin(-1)]
    codes = (magnitudes + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    unpacked = (_E2M1[magnitudes] * groups.sign() * steps).flatten(1)
    return unpacked, codes[:, 0::2] | codes[:, 1::2] << 4


@dataclass(frozen=True)
class ModelOpt:
    algorithm: str  # FP8 or NVFP4
    excluded: tuple[str, ...] = ()  # patterns with `*`
    is_in_config: bool = True  # older releases wrote only hf_quant_config.json

    def quantize(self, matrices):
        result, pack = Quantized(None), pack_fp8 if self.algorithm == "FP8" else pack_nvfp4
        for module, weight in matrices.items():
            if is_projection(module) and not any(fnmatch(module, p) for p in self.excluded):
                unpacked, tensors = pack(weight)
                result.add(module, unpacked, **tensors, input_scale=torch.tensor(0.02))
            if module.endswith((".k_proj", ".v_proj")):  # for an FP8 cache
                result.stored[f"{module}.{module[-6]}_scale"] = torch.tensor(0.03)

        excluded = [*(module for module in matrices if not is_projection(module)), *self.excluded]
        producer, fp8 = {"name": "modelopt", "version": "0.49.0"}, _arguments(8)
        groups = {"group_size": 16} if self.algorithm == "NVFP4" else {}
        settings = {"quant_algo": self.algorithm, "kv_cache_quant_algo": "FP8", **groups}
        settings["exclude_modules"] = excluded
        result.files["hf_quant_config.json"] = {"producer": producer, "quantization": settings}
        if self.is_in_config:
            arguments = _arguments(4) | groups if groups else fp8
            group = {"input_activations": arguments, "weights": arguments, "targets": ["Linear"]}
            result.config = {
                "config_groups": {"group_0": group},
                "ignore": excluded,
                "quant_algo": self.algorithm,
                "kv_cache_scheme": fp8,
                "producer": producer,
                "quant_method": "modelopt",
            }
        return result


def _arguments(bits):
    return {"dynamic": False, "num_bits": bits, "type": "float"}
