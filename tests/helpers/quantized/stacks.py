"""Quantizes the experts that transformers saves stacked, as their publishers do."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.helpers.quantized.checkpoint import UNPACKED, edit_tensors
from tests.helpers.quantized.modelopt import pack_fp4
from tests.helpers.tiny_models import edit_json

_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def stacks_in(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: tensor for name, tensor in tensors.items() if _STACK.fullmatch(name)}


def _members(name, expert):
    experts, projections = _STACK.fullmatch(name).groups()
    return [f"{experts}.{expert}.{each}_proj.weight" for each in projections.split("_")]


def _is_inputs_first(folder, name, stacks):
    settings = json.loads((folder / "config.json").read_text())
    hidden = settings.get("text_config", settings)["hidden_size"]
    experts = name.rpartition(".")[0]
    gate_up, down = stacks[f"{experts}.gate_up_proj"], stacks[f"{experts}.down_proj"]
    return (gate_up.shape[2], down.shape[1]) != (hidden, hidden)


def unstack_experts(folder):
    """Gives each expert matrices of its own, as quantizers do. Returns the stacks."""
    stacks, changes = stacks_in(folder), {}
    for name, stack in stacks.items():
        for expert, rows in enumerate(
            stack.mT if _is_inputs_first(folder, name, stacks) else stack
        ):
            members = _members(name, expert)
            changes |= dict(zip(members, rows.chunk(len(members)), strict=True))
    edit_tensors(folder, dict.fromkeys(stacks) | changes)
    return stacks


def restack_experts(folder, stacks):
    """Undoes `unstack_experts`, with the values that the matrices now have."""
    tensors, changes = load_file(folder / "model.safetensors"), {}
    for name, old in stacks.items():
        experts = [_members(name, expert) for expert in range(len(old))]
        stack = torch.stack([torch.cat([tensors[each] for each in own]) for own in experts])
        changes[name] = stack.mT if _is_inputs_first(folder, name, stacks) else stack
        changes |= {each: None for own in experts for each in own}
    edit_tensors(folder, changes)


def quantize_to_mxfp4_blocks(folder, config):
    """Rewrites a gpt-oss as it is published. Returns the copy that transformers has unpacked."""
    stored, unpacked = {}, {}
    generator = torch.Generator().manual_seed(0)
    for name, stack in stacks_in(folder).items():
        groups = stack.mT.flatten(0, 1).unflatten(1, (-1, 32))
        # Groups differ in size, so that a misplaced scale shows.
        groups = groups / 2 ** torch.randint(2, (*groups.shape[:2], 1), generator=generator)
        exponents = (groups.abs().amax(-1) / 6).log2().ceil()
        _, packed = pack_fp4(groups, 2 ** exponents[..., None])
        blocks = packed.reshape(len(stack), stack.shape[2], -1, 16)
        scales = (exponents + 127).to(torch.uint8).reshape(blocks.shape[:3])
        stored |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    copy = shutil.copytree(folder, folder / UNPACKED)
    edit_tensors(copy, unpacked)
    others = load_file(folder / "model.safetensors")
    edit_tensors(folder, {name: x.bfloat16() for name, x in others.items()} | stored)
    edit_json(folder / "config.json", dtype="bfloat16", quantization_config=config)
    return copy
