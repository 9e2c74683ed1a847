"""The Architecture: what sets one model apart from another, and the weight shapes it implies."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol

from tandem.core.config import DeviceName
from tandem.core.errors import TandemError
from tandem.core.model_config import ModelConfig
from tandem.models.quantization.config import QuantConfig
from tandem.models.quantization.registry import read_quantization
from tandem.models.quantization.rounding import Precision
from tandem.models.rope import RopeConfig

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
LM_HEAD = "lm_head.weight"
ROUTERS = ("gate.weight", "gate.weight_1")  # for text, and for pictures

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class MoESpec:
    """A mixture of experts (MoE), which some layers have in place of a dense MLP."""

    layers: tuple[int, ...]  # an MTP head's layer counts as the one after the last
    count: int
    top_k: int  # experts chosen for each token
    size: int  # each expert's intermediate size
    shared_size: int = 0  # intermediate size of the shared experts, which every token passes
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    # The correction bias's name under `mlp`, and its shape. It affects only the choice of experts.
    bias: tuple[str, tuple[int, ...]] | None = None
    groups: int = 1  # of consecutive experts; a group is rated by its two best scores
    topk_groups: int = 1  # the best groups, from which a token chooses its experts
    # The chosen scores are divided by max(their sum, this). None leaves them unnormalized.
    min_score_sum: float | None = None
    scale: float = 1.0  # multiplies the routed experts' output
    vision_size: int = 0  # intermediate size of a second set of `count` experts, for image tokens

    @property
    def sizes(self) -> tuple[int, ...]:
        """The intermediate size of each set of experts: text, and then vision if there is one."""
        return (self.size, self.vision_size) if self.vision_size else (self.size,)

    def expert_ids(self, set_index: int) -> range:
        """The numbers that a set's experts have in the checkpoint."""
        return range(set_index * self.count, (set_index + 1) * self.count)

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        group_size, kept = self.count // self.groups, min(self.topk_groups, self.groups)
        return {
            f"cutting {self.count} experts into {self.groups} groups": self.groups > 1
            and (self.count % self.groups != 0 or group_size < 2),
            f"choosing {self.top_k} experts of {kept * group_size}": self.top_k > kept * group_size,
            "on a GPU, a moe_intermediate_size that is no multiple of 8": (
                device == "cuda" and (self.size | self.shared_size | self.vision_size) % 8 != 0
            ),
        }


@dataclass(frozen=True)
class MLASpec:
    """Multi-head latent attention (MLA): all heads derive keys and values from one latent vector.

    Each key ends in a rotated part that all heads share. The config's one KV head is that part.
    """

    rank: int  # the latent vector's size (kv_lora_rank)
    query_rank: int  # the size of the queries' latent vector (q_lora_rank); 0 if they have none
    key_size: int  # of a head, without the rotated part
    value_size: int
    eps: float  # of the RMSNorms on the two latent vectors

    def unsupported_features(self, device: DeviceName, rope_dim: int) -> dict[str, bool]:
        sizes = self.rank | self.query_rank | self.key_size | self.value_size
        return {
            "latent attention with a rank or a head size that is no multiple of 16": sizes % 16 > 0,
            f"on a GPU, a latent cache of {self.rank} + {rope_dim}, which is not 512 + 64,": (
                device == "cuda" and (self.rank, rope_dim) != (512, 64)
            ),
        }


class TowerSpec(Protocol):
    """A vision tower's description: a frozen dataclass with all that affects its arithmetic.

    `registry.load_tower` builds the tower from it.
    """

    @property
    def patch_size(self) -> int: ...

    @property
    def patches_per_token(self) -> int:
        """How many patches of one frame are merged into a token."""

    @property
    def max_picture_patches(self) -> int:
        """The most patches that one picture may have."""

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        """Each feature that the kernels cannot run on this device, and whether it is used."""

    def weight_shapes(self) -> Shapes:
        """Its weights, by the names that `weight_mapping.hf_name` gives them."""


@dataclass(frozen=True)
class Architecture:
    """A model as the shared layers see it. Each file in families/ builds one from config.json."""

    config: ModelConfig
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # an RMSNorm on each query head and key head
    interleaved: bool = False  # RoPE rotates neighbouring pairs, not a head's two halves
    experts: MoESpec | None = None
    latent: MLASpec | None = None
    sandwich_norm: bool = False  # each branch is normed again before it joins the residual
    mtp_is_extra_layer: bool = False  # the checkpoint stores the MTP head as one more layer
    tower: "TowerSpec | None" = None
    spatial_pairs: int = 0  # M-RoPE: pairs that alternate height and width; the rest follow time
    # Layers that config.json says not to run, and that a checkpoint may still hold.
    skipped_layers: tuple[int, ...] = field(default=(), compare=False)

    @cached_property
    def quantization(self) -> QuantConfig | None:
        """The format of the checkpoint's matrices, if they are quantized."""
        return read_quantization(self.config.quantization_config)

    def precision(self, flag: str | None) -> Precision:
        """What --quantization rounds to. For a quantized checkpoint it only names the format."""
        return Precision.of(None if self.quantization else flag, bool(self.experts))

    def check(self, device: DeviceName) -> None:
        """Refuses what the kernels would get wrong or cannot run."""
        c = self.config
        RopeConfig.of(c)
        _ = self.quantization
        unsupported = self.latent.unsupported_features(device, c.head_size) if self.latent else {}
        unsupported |= {
            f"hidden_act {c.hidden_act!r}": c.hidden_act not in ("silu", "swish"),
            "use_sliding_window": c.use_sliding_window,
            "num_attention_heads that is no multiple of num_key_value_heads": (
                c.num_attention_heads % c.kv_heads != 0
            ),
            f"head_dim {c.head_size}, which is no multiple of 16,": (
                c.head_size % 16 != 0 or c.head_size == 0
            ),
            f"on a GPU, head_dim {c.head_size}, which is not 64 or 128,": (
                device == "cuda" and c.head_size not in (64, 128)
            ),
            "on a GPU, a hidden_size or intermediate_size that is no multiple of 8": (
                device == "cuda" and (c.hidden_size | c.intermediate_size) % 8 != 0
            ),
        }
        unsupported |= self.experts.unsupported_features(device) if self.experts else {}
        unsupported |= self.tower.unsupported_features(device) if self.tower else {}
        for feature, is_used in unsupported.items():
            if is_used:
                raise TandemError(f"config.json: {feature} is not supported")

    def experts_in(self, layer: int) -> MoESpec | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def weight_shapes(self) -> Shapes:
        c = self.config
        shapes: Shapes = {EMBEDDING: (c.vocab_size, c.hidden_size), FINAL_NORM: (c.hidden_size,)}
        if not c.tie_word_embeddings:
            shapes[LM_HEAD] = shapes[EMBEDDING]
        for index in range(c.num_hidden_layers):
            shapes |= prefix_shapes(f"model.layers.{index}", self.layer_shapes(index))
        return shapes | self.tower.weight_shapes() if self.tower else shapes

    def layer_shapes(self, index: int) -> Shapes:
        hidden, experts = self.config.hidden_size, self.experts_in(index)
        norm_names = ["input", "post_attention", *["pre_mlp", "post_mlp"] * self.sandwich_norm]
        norms: Shapes = {f"{norm}_layernorm.weight": (hidden,) for norm in norm_names}
        attention = (
            self._latent_attention_shapes(self.latent) if self.latent else self._attention_shapes()
        )
        mlp = (
            self._moe_shapes(experts)
            if experts
            else self._mlp_shapes(self.config.intermediate_size, self.mlp_bias)
        )
        return norms | prefix_shapes("self_attn", attention) | prefix_shapes("mlp", mlp)

    def active_parameters(self, index: int) -> int:
        """How many of a layer's parameters one token uses, so without the experts not chosen."""
        total, e = sum(map(math.prod, self.layer_shapes(index).values())), self.experts_in(index)
        unused_units = e.count * sum(e.sizes) - e.top_k * e.size if e else 0
        return total - 3 * unused_units * self.config.hidden_size

    def _attention_shapes(self) -> Shapes:
        c = self.config
        queries, keys = c.num_attention_heads * c.head_size, c.kv_heads * c.head_size
        shapes = _linear_shapes("q_proj", queries, c.hidden_size, self.qkv_bias)
        shapes |= _linear_shapes("k_proj", keys, c.hidden_size, self.qkv_bias)
        shapes |= _linear_shapes("v_proj", keys, c.hidden_size, self.qkv_bias)
        shapes |= _linear_shapes("o_proj", c.hidden_size, queries, self.output_bias)
        if self.qk_norm:
            shapes["q_norm.weight"] = shapes["k_norm.weight"] = (c.head_size,)
        return shapes

    def _latent_attention_shapes(self, latent: MLASpec) -> Shapes:
        c = self.config
        hidden, heads, rope_dim = c.hidden_size, c.num_attention_heads, c.head_size
        queries, values = heads * (latent.key_size + rope_dim), heads * latent.value_size
        if latent.query_rank:
            shapes = _linear_shapes("q_a_proj", latent.query_rank, hidden, self.qkv_bias)
            shapes["q_a_layernorm.weight"] = (latent.query_rank,)
            shapes["q_b_proj.weight"] = (queries, latent.query_rank)
        else:
            shapes = _linear_shapes("q_proj", queries, hidden, bias=False)
        shapes |= _linear_shapes(
            "kv_a_proj_with_mqa", latent.rank + rope_dim, hidden, self.qkv_bias
        )
        shapes["kv_a_layernorm.weight"] = (latent.rank,)
        shapes["kv_b_proj.weight"] = (heads * latent.key_size + values, latent.rank)  # head by head
        return shapes | _linear_shapes("o_proj", hidden, values, self.output_bias)

    def _mlp_shapes(self, size: int, bias: bool) -> Shapes:
        hidden = self.config.hidden_size
        shapes = _linear_shapes("gate_proj", size, hidden, bias)
        shapes |= _linear_shapes("up_proj", size, hidden, bias)
        return shapes | _linear_shapes("down_proj", hidden, size, bias)

    def _moe_shapes(self, experts: MoESpec) -> Shapes:
        router = (experts.count, self.config.hidden_size)
        shapes: Shapes = dict.fromkeys(ROUTERS[: len(experts.sizes)], router)
        shapes.update([experts.bias] if experts.bias else [])
        if experts.shared_size:
            shapes |= prefix_shapes(
                "shared_experts", self._mlp_shapes(experts.shared_size, self.mlp_bias)
            )
        for index, size in enumerate(experts.sizes):
            for expert in experts.expert_ids(index):
                shapes |= prefix_shapes(f"experts.{expert}", self._mlp_shapes(size, bias=False))
        return shapes


def _linear_shapes(name: str, outputs: int, inputs: int, bias: bool) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    return shapes | {f"{name}.bias": (outputs,)} if bias else shapes


def prefix_shapes(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}
