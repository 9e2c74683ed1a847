"""Writes and unpacks checkpoints with the compressed-tensors library."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    dequantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import (
    calculate_qparams,
    generate_gparam,
    maybe_pad_tensor_for_block_quant,
)

from tests.helpers.quantized.checkpoint import Quantized, input_order, is_projection


def scheme(preset, *targets, **weights):
    """One of the library's presets, with changes to the arguments of its weights."""
    settings = preset_name_to_scheme(preset, list(targets or ["Linear"])).model_dump()
    return QuantizationScheme(**settings | {"weights": settings["weights"] | weights})


@dataclass
class CompressedTensors:
    schemes: list[QuantizationScheme]
    ignore: list[str] = field(default_factory=list)  # without it, all but the projections
    has_kv_scales: bool = False
    # `actorder: group`, which many published checkpoints have. The library no longer writes it, so
    # it gets the columns in that order, and they are put back afterwards.
    has_group_order: bool = False

    def quantize(self, matrices):
        orders = {}
        if self.has_group_order:
            orders = {name: input_order(name, w.shape[1]) for name, w in matrices.items()}
            matrices = {name: w[:, orders[name].argsort()] for name, w in matrices.items()}
        model = _linear_modules(matrices)
        result = Quantized(self._compress(model, matrices))
        for name, module in model.named_modules():
            if hasattr(module, "quantization_scheme"):
                tensors = dict(module.state_dict())
                unpacked = _unpack(tensors, module.quantization_scheme)
                if self.has_group_order:
                    tensors |= _restore_order(tensors, module.quantization_scheme, orders[name])
                    unpacked = unpacked[:, orders[name]]
                result.add(name, unpacked, **tensors)
            if self.has_kv_scales and name.endswith("self_attn"):
                result.stored |= {
                    f"{name}.{x}_scale": torch.tensor([0.03]).bfloat16() for x in "kv"
                }
        return result

    def _compress(self, model, matrices):
        """Compresses the model in place, and returns its `quantization_config`."""
        groups = {f"group_{i}": each for i, each in enumerate(self.schemes)}
        ignore = self.ignore or [name for name in matrices if not is_projection(name)]
        recipe = QuantizationConfig(config_groups=groups, ignore=ignore)
        apply_quantization_config(model, recipe, show_progress=False)
        for module in model.modules():
            if hasattr(module, "quantization_scheme"):
                _calibrate(module)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        if self.ignore:  # which the library has spelt out, and many checkpoints do not
            compressor.quantization_config.ignore = self.ignore
        if self.has_kv_scales:
            compressor.quantization_config.kv_cache_scheme = QuantizationArgs(type="float")
        with tempfile.TemporaryDirectory() as folder:
            compressor.update_config(folder)
            config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
        if self.has_group_order:
            for group in config["config_groups"].values():
                group["weights"]["actorder"] = "group"
        return config


def _linear_modules(matrices):
    """A tree with the checkpoint's own names, in which each expert and an MTP head have a place."""
    root = torch.nn.Module()
    for name, weight in matrices.items():
        parent, (*path, last) = root, name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
        linear.weight = torch.nn.Parameter(weight.bfloat16(), requires_grad=False)
        parent.add_module(last, linear)
    return root


def _calibrate(module):
    """Sets the scales from the least and greatest weights, as llm-compressor's observer does."""
    arguments, weight = module.quantization_scheme.weights, module.weight.data
    rows, columns = weight.shape
    if arguments.strategy == "block":
        tile = tuple(arguments.block_structure)
    else:
        tile = (rows if arguments.strategy == "tensor" else 1, arguments.group_size or columns)
    tiles = maybe_pad_tensor_for_block_quant(weight, tile)
    tiles = tiles.unflatten(1, (-1, tile[1])).unflatten(0, (-1, tile[0]))
    overall = None
    if arguments.strategy == "tensor_group":
        overall = generate_gparam(weight.min(), weight.max())
        module.weight_global_scale.data.copy_(overall)
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, overall)
    for stored, values in ((module.weight_scale, scales), (module.weight_zero_point, zeros)):
        stored.data.copy_(values.reshape(stored.shape))
    for name, value in (("input_scale", 0.02), ("input_global_scale", 300)):
        if hasattr(module, name):
            getattr(module, name).data.fill_(value)


def _unpack(tensors, scheme):
    """In float32. Left to itself, the library rounds the result to bfloat16."""
    compressor = BaseCompressor.get_value_from_registry(scheme.format.value)
    if "fp4" not in scheme.format.value:
        wide = tensors | {"weight_scale": tensors["weight_scale"].float()}
        return compressor.decompress(wide, scheme)["weight"]
    packed, overall = tensors["weight_packed"], tensors.get("weight_global_scale")
    values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    scales = compressor.decompress(tensors, scheme)["weight_scale"].float()
    return dequantize(values, scales, args=scheme.weights, global_scale=overall)


def _restore_order(tensors, scheme, places):
    bits, group_size = scheme.weights.num_bits, scheme.weights.group_size
    codes = unpack_from_int32(tensors["weight_packed"], bits, tensors["weight_shape"])
    return {
        "weight_packed": pack_to_int32(codes[:, places], bits),
        "weight_g_idx": (places // group_size).int(),
    }
