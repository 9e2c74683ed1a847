"""Random LoRA adapters, made and saved by PEFT."""

import copy
import re

import torch

from tandem import LoRARequest

_DENSE = re.compile(r".*layers\.\d+\.(self_attn|linear_attn|mlp(\.shared_experts?)?)\.\w*proj\w*")


def dense_modules(model):
    """The decoder's attention and dense feed-forward layers, by their whole names."""
    modules = (n for n, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return [n for n in modules if _DENSE.fullmatch(n) and not re.search("vis(ion|ual)", n)]


def save_adapter(folder, base, seed=0, strength=0.5, exact=True, **config):
    """Returns PEFT's model, around a copy of `base`. Each matrix changes its outputs by about
    `strength` of their size. With `exact`, bfloat16 holds the values."""
    from peft import LoraConfig, get_peft_model

    config = {"r": 8, "lora_alpha": 16, "target_modules": dense_modules(base)} | config
    torch.manual_seed(seed)
    model = get_peft_model(copy.deepcopy(base), LoraConfig(**config))
    for module in model.modules():
        if "default" in getattr(module, "lora_A", ()):
            a, b = module.lora_A["default"].weight, module.lora_B["default"].weight
            a.data.normal_(0, a[0].numel() ** -0.5)
            b.data.normal_(0, strength / module.scaling["default"] / len(a) ** 0.5)
            if exact:
                a.data, b.data = a.data.bfloat16().float(), b.data.bfloat16().float()
    model.save_pretrained(folder)
    return model.eval()


def request_for(folder):
    return LoRARequest(folder.name, 1, folder)
