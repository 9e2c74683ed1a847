"""FP8, NVFP4 and MXFP4, by NVIDIA's Model Optimizer."""

import copy

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.helpers.quantized.makers.recipes import CALIBRATION


def write(source, folder, preset, has_kv_scales=False, in_fp8=None):
    config = copy.deepcopy(getattr(mtq, preset))
    if in_fp8:
        config["quant_cfg"] += [
            {"quantizer_name": f"{in_fp8}{part}_quantizer", "cfg": {"num_bits": (4, 3)}}
            for part in ("weight", "input")
        ]
    if has_kv_scales:
        config = mtq.update_quant_cfg_with_kv_cache_quant(config, mtq.FP8_KV_CFG["quant_cfg"])
    model = AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, config, lambda model: model(torch.tensor(CALIBRATION[:1])))
    export_hf_checkpoint(model, export_dir=folder)

    stored = load_file(folder / "model.safetensors")
    modules = [key.removesuffix(".weight_scale") for key in stored if key.endswith(".weight_scale")]
    return {
        name: _dequantize(*(stored.get(f"{name}.weight{x}") for x in ("", "_scale", "_scale_2")))
        for name in modules
    }


def _dequantize(codes, scales, overall):
    """The library loads no exported checkpoint, so its tensor classes are given the tensors."""
    rows, columns = codes.shape
    if codes.dtype == torch.uint8:
        kind, group = (MXFP4QTensor, 32) if overall is None else (NVFP4QTensor, 16)
        tensor = kind(torch.Size((rows, 2 * columns)), torch.float32, codes)
        return tensor.dequantize(scale=scales, double_scale=overall, block_sizes={-1: group})
    tensor = FP8QTensor(codes.shape, torch.float32, codes)
    if scales.ndim == 4:
        return tensor.dequantize(scale=scales.squeeze((1, 3)), block_sizes={-1: 128, -2: 128})
    return tensor.dequantize(scale=scales.reshape(-1, 1))


def pack(packer, _module, weight):
    if packer.algorithm == "FP8":
        tensor, scale = FP8QTensor.quantize(weight)
        return {"weight": tensor._quantized_data, "weight_scale": scale}
    tensor, scales, overall = NVFP4QTensor.quantize(weight, 16)
    return {"weight": tensor._quantized_data, "weight_scale": scales, "weight_scale_2": overall}
