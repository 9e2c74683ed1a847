"""Integers in GPTQ's and AWQ's packings, by Intel's AutoRound."""

import json
import shutil

import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def write(source, folder, format, **settings):
    """Without tuning, which changes the codes but not how they are stored."""
    model = AutoModelForCausalLM.from_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    rounder = AutoRound(
        model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **settings
    )
    _, saved = rounder.quantize_and_save("rounded", format=format)
    shutil.move(saved, folder)  # it names a folder of its own inside the one that it is given

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    packing = config.get("packing_format", config["quant_method"])
    stored = load_file(folder / "model.safetensors")
    modules = [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]
    layers = rounder.layer_config
    return {name: _dequantize(packing, layers[name], stored, name) for name in modules}


def _dequantize(packing, settings, stored, module):
    tensors = {name: stored[f"{module}.{name}"] for name in ("qweight", "qzeros", "scales")}
    tensors["scales"] = tensors["scales"].float()
    bits, group_size = settings["bits"], settings["group_size"]
    if packing.endswith("awq"):
        return dequantize_gemm(**tensors, bits=bits, group_size=group_size).T
    inputs, outputs = len(tensors["qweight"]) * 32 // bits, tensors["qweight"].shape[1]
    kernels = qlinear_torch if packing.endswith("gptqmodel") else qlinear_torch_zp
    linear = kernels.QuantLinear(bits, group_size, inputs, outputs, bias=False).float()
    linear.load_state_dict(tensors)
    return linear(torch.eye(inputs)).T
