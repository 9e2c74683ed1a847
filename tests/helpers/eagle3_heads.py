"""Random EAGLE-3 heads as their makers save them, and a plain PyTorch reference for one."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

from tests.helpers.tiny_models import VOCAB

AUX_KEY = "eagle_aux_hidden_state_layer_ids"
DRAFT_IDS = torch.tensor([token for token in range(VOCAB) if token % 3])
LAYER = {  # its KV heads are the small models', but not its queries, MLP, norms or RoPE
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 136,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rms_norm_eps": 0.01,
    "rope_theta": 700.0,
}
EAGLE3 = {"speculative": "eagle3", "adaptive_speculation": False}


def random_tensors(layer, target_hidden=128, parts=3, optional=("lm_head", "d2t")):
    """By SafeAILab's names. bfloat16 holds them exactly."""
    hidden, size, mlp = layer["hidden_size"], layer["head_dim"], layer["intermediate_size"]
    queries, keys = (layer[f"num_{kind}_heads"] * size for kind in ("attention", "key_value"))
    shapes = {"fc": (hidden, parts * target_hidden), "norm": (hidden,)}
    for norm in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
        shapes[f"midlayer.{norm}"] = (hidden,)
    for name, outputs in (("q", queries), ("k", keys), ("v", keys)):
        shapes[f"midlayer.self_attn.{name}_proj"] = (outputs, 2 * hidden)
    shapes["midlayer.self_attn.o_proj"] = (hidden, queries)
    shapes |= {f"midlayer.mlp.{name}_proj": (mlp, hidden) for name in ("gate", "up")}
    shapes["midlayer.mlp.down_proj"] = (hidden, mlp)
    extras = {
        "lm_head": {"lm_head": (len(DRAFT_IDS) if "d2t" in optional else VOCAB, hidden)},
        "embed_tokens": {"embed_tokens": (VOCAB, hidden)},
        "input_norm": {"input_norm": (parts * target_hidden,)},
        "fc_norm": {f"fc_norm.{part}": (target_hidden,) for part in range(parts)},
        "qk_norm": {f"midlayer.self_attn.{name}_norm": (size,) for name in "qk"},
    }
    for name in optional:
        shapes |= extras.get(name, {})
    torch.manual_seed(2)
    tensors = {}
    for name, shape in shapes.items():
        values = torch.randn(shape)
        tensors[f"{name}.weight"] = values * shape[1] ** -0.5 if shape[1:] else 1 + 0.3 * values
        if "bias" in optional and "_proj" in name:
            tensors[f"{name}.bias"] = 0.5 * torch.randn(shape[0])
    tensors = {name: values.bfloat16() for name, values in tensors.items()}
    if "d2t" in optional:
        tensors["d2t"] = DRAFT_IDS - torch.arange(len(DRAFT_IDS))
        tensors["t2d"] = torch.isin(torch.arange(VOCAB), DRAFT_IDS)
    return tensors


def save_eagle3(folder, config, tensors, layer_name="midlayer", file="model.safetensors"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    renamed = {name.replace("midlayer", layer_name): x for name, x in tensors.items()}
    (torch.save if file.endswith(".bin") else save_file)(renamed, folder / file)
    return folder


def add_eagle3(model_folder, aux_layers=(0, 1), **layer):
    """Saves a head for a small model in its folder. Returns the settings that draft with it."""
    layer = LAYER | layer
    config = layer | {"draft_vocab_size": len(DRAFT_IDS), AUX_KEY: aux_layers}
    tensors = random_tensors(layer, parts=len(aux_layers))
    return EAGLE3 | {"mtp_weights": save_eagle3(model_folder / "eagle3", config, tensors)}


@dataclass
class ReferenceHead:
    """Entry i pairs the target's state at token i with token i + 1, and has position i."""

    model: torch.nn.Module  # the target, from transformers
    layer: dict
    tensors: dict
    aux_layers: tuple  # whose inputs it reads
    norm_before_residual: bool = False
    norm_output: bool = False
    window: int = 0

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """After the tokens, the last `drafts` of which it drafted."""
        states = self._fused_states(tokens[: len(tokens) - drafts - 1])
        for _ in range(drafts + 1):
            last = self._run_layer(torch.tensor(tokens[1 : len(states) + 1]), states)
            normed = self._norm(last, "norm")
            states = torch.cat([states, normed if self.norm_output else last])
        return (normed @ self._weight("lm_head", self.model.lm_head).T)[0].numpy()

    def _fused_states(self, tokens):
        decoder, seen = self.model.model, []
        modules = [*decoder.layers, decoder.norm]
        hooks = [
            modules[index].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
            for index in self.aux_layers
        ]
        decoder(torch.tensor([tokens]))
        for hook in hooks:
            hook.remove()
        parts = [self._norm(state, f"fc_norm.{part}") for part, state in enumerate(seen)]
        return self._linear(self._norm(torch.cat(parts, -1), "input_norm"), "fc")

    def _run_layer(self, ids, states):
        """Returns the last entry's output alone."""
        embedded = self._weight("embed_tokens", self.model.model.embed_tokens)[ids]
        normed = self._norm(states, "midlayer.hidden_norm")
        both = torch.cat([self._norm(embedded, "midlayer.input_layernorm"), normed], -1)
        x = (normed if self.norm_before_residual else states)[-1:] + self._attend(both)
        y = self._norm(x, "midlayer.post_attention_layernorm")
        gate, up = (self._linear(y, f"midlayer.mlp.{name}_proj") for name in ("gate", "up"))
        return x + self._linear(gate * gate.sigmoid() * up, "midlayer.mlp.down_proj")

    def _attend(self, x):
        size, prefix = self.layer["head_dim"], "midlayer.self_attn"
        q, k, v = (self._linear(x, f"{prefix}.{n}_proj").view(len(x), -1, size) for n in "qkv")
        query = self._rotate(self._norm(q, f"{prefix}.q_norm"))[-1]
        keys, values = (
            each[-self.window :].repeat_interleave(len(query) // k.shape[1], dim=1)
            for each in (self._rotate(self._norm(k, f"{prefix}.k_norm")), v)
        )
        shares = (torch.einsum("hd,thd->ht", query, keys) / size**0.5).softmax(-1)
        mixed = torch.einsum("ht,thd->hd", shares, values)
        return self._linear(mixed.reshape(1, -1), f"{prefix}.o_proj")

    def _rotate(self, x):
        pairs = x.shape[-1] // 2
        rates = self.layer["rope_theta"] ** (-torch.arange(pairs) / pairs)
        angles = (torch.arange(len(x))[:, None] * rates)[:, None]
        turned = torch.complex(*x.split(pairs, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    def _norm(self, x, name):
        """One that the head lacks changes nothing."""
        if f"{name}.weight" not in self.tensors:
            return x
        mean_square = x.square().mean(-1, keepdim=True)
        return x / (mean_square + self.layer["rms_norm_eps"]).sqrt() * self._weight(name)

    def _linear(self, x, name):
        return x @ self._weight(name).T + self.tensors.get(f"{name}.bias", 0)

    def _weight(self, name, targets=None):
        own = self.tensors.get(f"{name}.weight")
        return targets.weight if own is None else own.float()
