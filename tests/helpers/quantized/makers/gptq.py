"""GPTQ, by GPTQModel, which also writes AWQ."""

import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

from tests.helpers.quantized.makers.recipes import CALIBRATION


def write(source, folder, **settings):
    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    backend = BACKEND.AWQ_TORCH if settings.get("method") == "awq" else BACKEND.GPTQ_TORCH
    model = GPTQModel.load(str(source), config)
    samples = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in CALIBRATION]
    model.quantize(samples, batch_size=len(samples), backend=backend)
    model.save(str(folder))

    # In float16, or it would round the scales to bfloat16.
    saved = GPTQModel.load(str(folder), device="cpu", backend=backend, dtype=torch.half)
    return {
        name: _dequantize(module.float())
        for name, module in saved.model.named_modules()
        if isinstance(module, TorchLinear | AwqTorchLinear)
    }


def _dequantize(linear):
    if isinstance(linear, TorchLinear):
        return linear.dequantize_weight().T
    tensors = (linear.qweight, linear.qzeros, linear.scales)
    return dequantize_gemm(*tensors, linear.bits, linear.group_size).T


def pack(packer, module, weight):
    """The library's tensors for the codes that our packer chose."""
    rounded, (rows, columns) = packer.round(module, weight), weight.shape
    settings = {key: getattr(packer, key) for key in ("bits", "group_size", "sym", "desc_act")}
    linear = TorchLinear(in_features=columns, out_features=rows, bias=False, **settings)
    scales, zeros = rounded.scales.T.float(), rounded.zeros.T.float()
    linear.pack_original(rounded.as_linear(), scales, zeros, rounded.group_of.int())
    if packer.checkpoint_format == "gptq":
        convert_gptq_v2_to_v1_format_module(linear, QuantizeConfig(**settings))
    return linear.state_dict()
