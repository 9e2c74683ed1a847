"""Turns a saved model into a quantized checkpoint, with an unpacked copy for transformers."""

import json
import re
import shutil
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file

from tests.helpers.tiny_models import edit_json

UNPACKED = "unpacked"  # the copy's folder, inside the checkpoint's
# Routers, towers and an MTP head's projection are published as they were trained.
_PROJECTION = re.compile(
    r"(?!.*(vision|visual|connector|resampler))"
    r".*\.(self_attn|linear_attn|mlp|experts)\.(.*_proj\w*|\d+\.w[123])"
)
# Tandem holds these in bfloat16, however they are stored.
_DEQUANTIZED = re.compile(r"(kv_b_proj|lm_head|in_proj_(a|b|ba))\.weight")


@dataclass
class Quantized:
    """What a writer makes of a model's matrices. It leaves out those that it does not quantize."""

    config: dict | None  # `quantization_config` of config.json
    stored: dict = field(default_factory=dict)  # by tensor name
    unpacked: dict = field(default_factory=dict)  # [outputs, inputs] float32, by module name
    files: dict = field(default_factory=dict)  # other JSON files, by name
    dtype: torch.dtype = torch.bfloat16  # of all other tensors

    def add(self, module, unpacked, **tensors):
        self.unpacked[module] = unpacked
        self.stored |= {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def is_projection(module):
    return bool(_PROJECTION.fullmatch(module))


def matrices_of(tensors):
    """The weights of the linear modules, by module name."""
    return {
        name.removesuffix(".weight"): tensor.float()
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.ndim == 2 and "embed" not in name
    }


def edit_tensors(folder, changes):
    """Replaces or adds tensors, and removes those that are given as None."""
    tensors = load_file(path := folder / "model.safetensors") | changes
    kept = {name: x.contiguous().clone() for name, x in tensors.items() if x is not None}
    save_file(kept, path, {"format": "pt"})


def vary_magnitudes(folder):
    """Makes matrices, blocks, rows and groups differ in size, so that a misplaced scale shows."""
    generator, changes = torch.Generator().manual_seed(0), {}
    for module, weight in matrices_of(load_file(folder / "model.safetensors")).items():
        if is_projection(module):
            varied = weight
            for tile, octaves in (((128, 128), 2), ((1, 128), 1), ((1, 16), 1)):
                varied = varied * 2 ** (octaves * _random_tiles(weight.shape, tile, generator))
            size = 2 ** -torch.rand((), generator=generator) * weight.norm() / varied.norm()
            changes[f"{module}.weight"] = (varied * size).bfloat16().float()
    edit_tensors(folder, changes)


def _random_tiles(shape, tile, generator):
    counts = [-(-size // side) for size, side in zip(shape, tile, strict=True)]
    values = torch.rand(counts, generator=generator)
    values = values.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)
    return values[: shape[0], : shape[1]]


def quantize_checkpoint(folder, writer):
    """Rewrites the model in `folder`, and returns the folder of its float32 copy."""
    tensors = load_file(folder / "model.safetensors")
    quantized = writer.quantize(matrices_of(tensors))
    unpacked = {f"{module}.weight": weight for module, weight in quantized.unpacked.items()}
    for name in unpacked:
        if _DEQUANTIZED.search(name):
            unpacked[name] = unpacked[name].bfloat16().float()
    # A router's correction bias is published in float32.
    others = {
        name: tensor if "correction_bias" in name else tensor.to(quantized.dtype)
        for name, tensor in tensors.items()
        if name not in unpacked
    }
    copy = shutil.copytree(folder, folder / UNPACKED)
    edit_tensors(copy, {name: tensor.float() for name, tensor in others.items()} | unpacked)
    edit_tensors(folder, dict.fromkeys(unpacked) | quantized.stored | others)

    changes = {"dtype": str(quantized.dtype).removeprefix("torch.")}
    if quantized.config:
        changes["quantization_config"] = quantized.config
    edit_json(folder / "config.json", **changes)
    for name, content in quantized.files.items():
        (folder / name).write_text(json.dumps(content))
    return copy


def input_order(module, columns):
    """An order of a matrix's inputs by importance. Matrices with the same inputs share it."""
    source = re.sub(r"\.((q|k|v|q_a|kv_a|gate|up|in)_proj\w*|w[13])$", "", module)
    seed = int.from_bytes(source.encode()) % (2**31 - 1)
    return torch.randperm(columns, generator=torch.Generator().manual_seed(seed))
