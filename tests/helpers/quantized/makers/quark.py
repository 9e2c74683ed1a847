"""FP8 and MXFP4, by AMD's Quark."""

from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from tests.helpers.quantized.makers.recipes import CALIBRATION, MODELS


def _read_if_needed(path, *args, read=Path.read_text, **kwargs):
    is_other_model = path.name.startswith("modeling_") and path.parent.name not in MODELS
    return "" if is_other_model else read(path, *args, **kwargs)


# Quark parses every model of transformers to find their experts, which takes twenty seconds.
with patch.object(Path, "read_text", _read_if_needed):
    from quark.torch import (
        LLMTemplate,
        ModelQuantizer,
        export_safetensors,
        import_model_from_safetensors,
    )
    from quark.torch.export.nn.modules.qparamslinear import QParamsLinear
    from quark.torch.utils.llm import preprocess_for_quantization


def write(source, folder, **settings):
    model = _load(source)
    quantizer = ModelQuantizer(LLMTemplate.get(model.config.model_type).get_config(**settings))
    samples = torch.utils.data.DataLoader(torch.tensor(CALIBRATION[:1]))
    export_safetensors(quantizer.freeze(quantizer.quantize_model(model, samples)), folder)

    saved = import_model_from_safetensors(_load(source), str(folder), device="cpu")
    return {
        name: _dequantize(module)
        for name, module in saved.named_modules()
        if isinstance(module, QParamsLinear)
    }


def _load(source):
    model = AutoModelForCausalLM.from_pretrained(source)
    preprocess_for_quantization(model)
    return model


def _dequantize(linear):
    """In float32. Left to itself, the library rounds the result to bfloat16."""
    quantizer = linear.weight_quantizer
    quantizer.float_dtype = torch.float32
    if quantizer.scale.is_floating_point():
        quantizer.scale.data = quantizer.scale.data.float()
    return quantizer(linear.weight.data)
