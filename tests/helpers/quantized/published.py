"""Quantizes a small saved model as a published config says, with that config's own lists.

The lists are read here as their makers read them, and not by Tandem's code.
"""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch

from tests.helpers.quantized.checkpoint import (
    Quantized,
    is_projection,
    quantize_checkpoint,
    vary_magnitudes,
)
from tests.helpers.quantized.compressed import CompressedTensors, QuantizationScheme
from tests.helpers.quantized.fp8 import Fp8Blocks
from tests.helpers.quantized.modelopt import pack_fp8, pack_nvfp4
from tests.helpers.quantized.stacks import (
    quantize_to_mxfp4_blocks,
    restack_experts,
    unstack_experts,
)

_LAYERS = re.compile(r"((model|language_model)\.)+(?=layers\.)")


def quantize_as_published(folder, model, config, modelopt_file=None):
    """Rewrites the `model` that is saved in `folder`, and gives `model` the unpacked weights.

    `config` is the `quantization_config` of config.json, and `modelopt_file` the content of
    hf_quant_config.json; one may be None. Matrices need a multiple of 32 inputs.
    """
    if config and config.get("quant_method") == "mxfp4":
        return load_weights(model, quantize_to_mxfp4_blocks(folder, config))
    return quantize_model(folder, model, _Published(config, modelopt_file))


def quantize_model(folder, model, writer):
    """Likewise, with any writer."""
    stacks = unstack_experts(folder)
    vary_magnitudes(folder)
    restack_experts(unpacked := quantize_checkpoint(folder, writer), stacks)
    return load_weights(model, unpacked)


def load_weights(model, folder):
    saved, report = type(model).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    model.load_state_dict(saved.state_dict())
    return folder


@dataclass(frozen=True)
class _Published:
    config: dict | None
    modelopt_file: dict | None

    def quantize(self, matrices):
        method = (self.config or {}).get("quant_method", "modelopt")
        write = {"fp8": _fp8, "compressed-tensors": _compressed, "modelopt": _modelopt}[method]
        result = write(self.config or self.modelopt_file["quantization"], matrices)
        assert result.unpacked, "the config quantizes none of this model's matrices"
        result.config = self.config
        if self.modelopt_file:
            result.files["hf_quant_config.json"] = self.modelopt_file
        return result


def _bare(module):
    """A model without its tower has the same layers under another prefix."""
    return _LAYERS.sub("model.", module)


def _fp8(config, matrices):
    assert config["weight_block_size"] == [128, 128]
    listed = [f".{_bare(each)}." for each in config.get("modules_to_not_convert") or ()]
    skipped = (m for m in matrices if any(each in f".{_bare(m)}." for each in listed))
    return Fp8Blocks(tuple(skipped)).quantize(matrices)


def _compressed(config, matrices):
    schemes = [QuantizationScheme(**group) for group in config["config_groups"].values()]
    own = {module: weight for module, weight in matrices.items() if is_projection(module)}
    return CompressedTensors(schemes, ignore=config["ignore"]).quantize(own)


def _modelopt(settings, matrices):
    excluded = [*map(_bare, settings.get("ignore", []) + settings.get("exclude_modules", []))]
    layers = {_bare(name): own for name, own in settings.get("quantized_layers", {}).items()}
    has_kv_scales = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    result = Quantized(None)
    for module, weight in matrices.items():
        if has_kv_scales and is_projection(module) and module.endswith((".k_proj", ".v_proj")):
            result.stored[f"{module}.{module[-6]}_scale"] = torch.tensor(0.03)
        name = _bare(module)
        own = layers.get(name) or layers.get(re.sub(r"(?<=\.experts)\..*", "", name))
        algorithm = (own or settings)["quant_algo"] if own or is_projection(module) else None
        if algorithm in (None, "MIXED_PRECISION") or any(fnmatchcase(name, x) for x in excluded):
            continue
        pack = {"FP8": pack_fp8, "NVFP4": pack_nvfp4, "W4A16_NVFP4": pack_nvfp4}[algorithm]
        unpacked, tensors = pack(weight)
        inputs = {} if algorithm.startswith("W4A16") else {"input_scale": torch.tensor(0.02)}
        result.add(module, unpacked, **tensors, **inputs)
    return result
