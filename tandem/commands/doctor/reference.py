"""Tiny models in NumPy, and the files from which an engine loads the same ones."""

import json
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tandem.core.errors import TandemError
from tandem.models.loader.mtp_weights import PROJECTION, head_shapes
from tandem.models.registry import read_architecture

Floats = NDArray[Any]

END, THINK, END_THINK, VOCAB = 0, 1, 2, 259
_HIDDEN, _HEADS, _KV_HEADS, _HEAD_SIZE, _LAYERS, _THETA = 128, 4, 2, 128, 2, 10_000
_EXPERTS = 3
_KV_LORA_RANK, _PART_SIZE = 512, 64  # the latter for a head's RoPE, NoPE and value parts


def random_bfloat16(rng: np.random.Generator, *shape: int, scale: float = 1) -> Floats:
    """Random values that bfloat16 holds exactly."""
    bits = rng.normal(0, scale, shape).astype(np.float32).view(np.uint32)
    return (bits & 0xFFFF0000).view(np.float32)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise TandemError(problem)


def rms_norm(x: Floats, weight: Floats) -> Floats:
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def silu(x: Floats) -> Floats:
    return x / (1 + np.exp(-x))


class TinyModel:
    _family: ClassVar[dict[str, Any]] = {"model_type": "qwen3"}

    def __init__(self, folder: Path, is_predictable: bool = False) -> None:
        """A predictable model sees only the last token, so its MTP head can draft exactly."""
        folder.mkdir()
        _save_config(folder, self._family)
        architecture, rng = read_architecture(folder), np.random.default_rng(0)
        shapes = architecture.weight_shapes() | (
            head_shapes(architecture) if is_predictable else {}
        )
        self.folder, self._weights = folder, {}
        for name, shape in shapes.items():
            weight = random_bfloat16(rng, *shape, scale=shape[-1] ** -0.5)
            if "norm" in name:
                weight = np.ones(shape) if is_predictable else rng.integers(48, 80, shape) / 64
            elif is_predictable and name.startswith(PROJECTION):
                weight = np.eye(shape[0], shape[1])
            elif is_predictable and ("o_proj" in name or "down_proj" in name):
                weight = np.zeros(shape)
            elif is_predictable and "embed" in name:
                weight = np.sign(weight)  # which no norm changes
            self._weights[name] = weight.astype(np.float32)
        save_file(self._weights, folder / "model.safetensors")

    def logprobs(self, tokens: list[int]) -> Floats:
        """[tokens, VOCAB]: the logprobs of the next token at each position."""
        x = self._weights["model.embed_tokens.weight"][tokens].astype(np.float64)
        for layer in (f"model.layers.{index}" for index in range(_LAYERS)):
            x = x + self._attend(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            normed = self._norm(x, f"{layer}.post_attention_layernorm")
            x = x + self._feed_forward(normed, f"{layer}.mlp")
        logits = self._linear(self._norm(x, "model.norm"), "lm_head")
        return logits - np.logaddexp.reduce(logits, -1, keepdims=True)

    def _attend(self, x: Floats, name: str) -> Floats:
        q, k, v = (
            self._linear(x, f"{name}.{n}_proj").reshape(len(x), -1, _HEAD_SIZE) for n in "qkv"
        )
        q, k = _rotate(self._norm(q, f"{name}.q_norm")), _rotate(self._norm(k, f"{name}.k_norm"))
        k, v = (np.repeat(a, _HEADS // _KV_HEADS, 1) for a in (k, v))
        return self._linear(_attention(q, k, v), f"{name}.o_proj")

    def _feed_forward(self, x: Floats, name: str) -> Floats:
        gate, up = (self._linear(x, f"{name}.{n}_proj") for n in ("gate", "up"))
        return self._linear(silu(gate) * up, f"{name}.down_proj")

    def _norm(self, x: Floats, name: str) -> Floats:
        return rms_norm(x, self._weights[f"{name}.weight"])

    def _linear(self, x: Floats, name: str) -> Floats:
        return x @ self._weights[f"{name}.weight"].T


class TinyLatentModel(TinyModel):
    """A DeepSeek-V3 that chooses all its experts, since bfloat16 could choose others."""

    _family: ClassVar[dict[str, Any]] = {
        "model_type": "deepseek_v3",
        "q_lora_rank": None,
        "kv_lora_rank": _KV_LORA_RANK,
        "qk_nope_head_dim": _PART_SIZE,
        "qk_rope_head_dim": _PART_SIZE,
        "v_head_dim": _PART_SIZE,
        "rope_interleave": False,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": _HIDDEN,
        "n_routed_experts": _EXPERTS,
        "num_experts_per_tok": _EXPERTS,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2,
    }

    def _feed_forward(self, x: Floats, name: str) -> Floats:
        scores, network = 1 / (1 + np.exp(-self._linear(x, f"{name}.gate"))), super()._feed_forward
        results = np.stack([network(x, f"{name}.experts.{e}") for e in range(_EXPERTS)], -1)
        mixed = np.einsum("tie,te->ti", results, scores / scores.sum(-1, keepdims=True))
        return 2 * mixed + network(x, f"{name}.shared_experts")

    def _attend(self, x: Floats, name: str) -> Floats:
        latent, shared = np.split(
            self._linear(x, f"{name}.kv_a_proj_with_mqa"), [_KV_LORA_RANK], -1
        )
        kv = self._linear(self._norm(latent, f"{name}.kv_a_layernorm"), f"{name}.kv_b_proj")
        (q, q_rope), (k, v) = (
            np.split(both.reshape(len(x), _HEADS, -1), 2, -1)
            for both in (self._linear(x, f"{name}.q_proj"), kv)
        )
        k = np.dstack([k, np.repeat(_rotate(shared[:, None]), _HEADS, 1)])
        return self._linear(_attention(np.dstack([q, _rotate(q_rope)]), k, v), f"{name}.o_proj")


def _attention(q: Floats, k: Floats, v: Floats) -> Floats:
    weights = np.tril(np.exp(np.einsum("ihd,jhd->hij", q, k) / np.sqrt(q.shape[-1])))
    attended = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v)
    return attended.reshape(len(q), -1)


def _rotate(heads: Floats) -> Floats:
    frequencies = _THETA ** (-np.arange(0, heads.shape[-1], 2) / heads.shape[-1])
    angles = np.arange(len(heads))[:, None, None] * frequencies
    (a, b), cos, sin = np.split(heads, 2, -1), np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _save_config(folder: Path, family: dict[str, Any]) -> None:
    config = family | {
        "vocab_size": VOCAB,
        "hidden_size": _HIDDEN,
        "intermediate_size": 2 * _HIDDEN,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD_SIZE,
        "rope_theta": _THETA,
        "max_position_embeddings": 256,
        "eos_token_id": END,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tags = ["<end>", "<think>", "</think>"]
    pieces = [*tags, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tags)
    tokenizer.save(str(folder / "tokenizer.json"))
