"""A small random openPangu-Ultra-MoE with its MTP head, computed in the plainest way.

It shares nothing with Tandem's models, and makes every head's keys and values as the paper does.
"""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from tests.helpers.tiny_models import EOS, VOCAB

CONFIG = {
    "model_type": "pangu_ultra_moe",
    "vocab_size": VOCAB,
    "eos_token_id": EOS,
    "hidden_size": 128,
    "intermediate_size": 200,
    "max_position_embeddings": 512,
    "num_hidden_layers": 2,
    "num_mtp_layers": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "attention_q_lora_dim": 48,
    "attention_kv_lora_dim": 512,
    "attention_qk_dim": 32,
    "attention_qk_rope_dim": 64,
    "attention_v_dim": 48,
    "num_dense_layers": 1,
    "num_routed_experts": 6,
    "num_shared_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "rms_norm_eps": 0.02,
    "rope_theta": 5000,
    "sandwich_norm": True,
}


class Pangu:
    """Each weight is made up when it is first used, and bfloat16 holds it exactly."""

    def __init__(self, folder, **overrides):
        self._c, self._weights = SimpleNamespace(**CONFIG | overrides), {}
        self._rng = torch.Generator().manual_seed(0)
        self._head = f"model.layers.{self._c.num_hidden_layers}"
        self.draft_logits([3, 4], drafts=0)
        copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
        for copy, name in copies.items():
            self._weights[f"{self._head}.{copy}.weight"] = self._weights[f"{name}.weight"]
        folder.mkdir(exist_ok=True)
        save_file({k: v.bfloat16() for k, v in self._weights.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(vars(self._c)))

    def __call__(self, ids):
        """Takes and returns what a model of transformers does."""
        return SimpleNamespace(logits=self._linear("lm_head", self._states(ids[0]), VOCAB)[None])

    def draft_logits(self, tokens, drafts):
        """The head's logits after the tokens, the last `drafts` of which it drafted itself."""
        ids, head = torch.tensor(tokens), self._head
        previous = self._states(ids[: len(tokens) - drafts - 1])
        while len(previous) < len(tokens):
            embedded = self._norm(f"{head}.enorm", self._embed(ids[1 : len(previous) + 1]))
            x = torch.hstack([embedded, self._norm(f"{head}.hnorm", previous)])
            x = self._linear(f"{head}.eh_proj", x, self._c.hidden_size)
            x = self._layer(self._c.num_hidden_layers, x)
            previous = torch.vstack([previous, self._norm(f"{head}.shared_head.norm", x[-1:])])
        return self._linear("lm_head", previous[-1], VOCAB)

    def _states(self, ids):
        x = self._embed(ids)
        for index in range(self._c.num_hidden_layers):
            x = self._layer(index, x)
        return self._norm("model.norm", x)

    def _layer(self, index, x):
        prefix = f"model.layers.{index}"
        branch = self._attention(f"{prefix}.self_attn", self._norm(f"{prefix}.input_layernorm", x))
        x = x + self._norm(f"{prefix}.post_attention_layernorm", branch)
        branch = self._norm(f"{prefix}.pre_mlp_layernorm", x)
        if index < self._c.num_dense_layers:
            branch = self._swiglu(f"{prefix}.mlp", branch, self._c.intermediate_size)
        else:
            branch = self._moe(f"{prefix}.mlp", branch)
        return x + self._norm(f"{prefix}.post_mlp_layernorm", branch)

    def _attention(self, prefix, x):
        c, tokens = self._c, len(x)
        heads = c.num_attention_heads
        nope_dim, rope_dim = c.attention_qk_dim, c.attention_qk_rope_dim
        q = self._linear(f"{prefix}.q_a_proj", x, c.attention_q_lora_dim)
        q = self._norm(f"{prefix}.q_a_layernorm", q)
        q = self._linear(f"{prefix}.q_b_proj", q, heads * (nope_dim + rope_dim))
        q = q.view(tokens, heads, -1)
        latent = self._linear(f"{prefix}.kv_a_proj_with_mqa", x, c.attention_kv_lora_dim + rope_dim)
        kv = self._norm(f"{prefix}.kv_a_layernorm", latent[:, :-rope_dim])
        kv = self._linear(f"{prefix}.kv_b_proj", kv, heads * (nope_dim + c.attention_v_dim))
        keys, values = kv.view(tokens, heads, -1).tensor_split([nope_dim], -1)
        shared = self._rotate(latent[:, None, -rope_dim:]).expand(-1, heads, -1)
        queries = torch.cat([q[..., :nope_dim], self._rotate(q[..., nope_dim:])], -1)
        scores = torch.einsum("qhd,khd->hqk", queries, torch.cat([keys, shared], -1))
        causal_mask = torch.full([tokens, tokens], -torch.inf).triu(1)
        scores = scores / (nope_dim + rope_dim) ** 0.5 + causal_mask
        attended = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        return self._linear(f"{prefix}.o_proj", attended.flatten(1), c.hidden_size)

    def _rotate(self, x):
        """Neighbours are the two parts of a complex number."""
        frequencies = self._c.rope_theta ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1])
        rotations = torch.exp(1j * torch.arange(len(x))[:, None, None] * frequencies)
        return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * rotations).flatten(2)

    def _moe(self, prefix, x):
        c, size = self._c, self._c.moe_intermediate_size
        scores = self._linear(f"{prefix}.gate", x, c.num_routed_experts).sigmoid()
        scores = scores * (scores >= scores.topk(c.num_experts_per_tok).values[:, -1:])
        weights = c.routed_scaling_factor * scores / scores.sum(-1, keepdim=True)
        out = self._swiglu(f"{prefix}.shared_experts", x, size * c.num_shared_experts)
        for expert in range(c.num_routed_experts):
            out += weights[:, expert, None] * self._swiglu(f"{prefix}.experts.{expert}", x, size)
        return out

    def _swiglu(self, prefix, x, size):
        gate, up = (self._linear(f"{prefix}.{part}_proj", x, size) for part in ("gate", "up"))
        return self._linear(f"{prefix}.down_proj", gate * gate.sigmoid() * up, x.shape[-1])

    def _embed(self, ids):
        return self._weight("model.embed_tokens", [VOCAB, self._c.hidden_size], 0, 1)[ids]

    def _norm(self, name, x):
        weight = self._weight(name, [x.shape[-1]], 1, 0.3)
        return weight * x / (x.square().mean(-1, keepdim=True) + self._c.rms_norm_eps).sqrt()

    def _linear(self, name, x, outputs):
        return x @ self._weight(name, [outputs, x.shape[-1]], 0, 1.2 * x.shape[-1] ** -0.5).T

    def _weight(self, name, shape, mean, deviation):
        if (key := f"{name}.weight") not in self._weights:
            values = torch.normal(mean, deviation, shape, generator=self._rng)
            self._weights[key] = values.bfloat16().float()
        return self._weights[key]
