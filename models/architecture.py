"""What sets one decoder apart from another, and the weights that follow from it."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from tandem.core.config import DeviceName
from tandem.core.errors import TandemError
from tandem.core.model_config import ModelConfig
from tandem.models.rope import RopeConfig
from tandem.models.vision.tower import VisionTower

if TYPE_CHECKING:
    from tandem.models.layers.layer_loader import LayerLoader

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
LM_HEAD = "lm_head.weight"
ROUTERS = ("gate.weight", "gate.weight_1")  # for text, and for pictures

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Experts:
    """A mixture of SwiGLU networks, which some layers have in place of a single one."""

    layers: tuple[int, ...]  # an MTP head's layer counts as the one after the last
    count: int
    top_k: int  # for each token
    size: int  # each one's intermediate size
    shared_size: int = 0  # that of the network which every token passes, if any
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: tuple[str, tuple[int, ...]] | None = None  # name under mlp, and shape; only sways choice
    groups: int = 1  # of neighbours, each rated by its best two
    kept_groups: int = 1
    least_total: float | None = None  # the chosen scores are divided by their sum, or by this
    scale: float = 1.0
    vision_size: int = 0  # that of a second set of as many experts, for pictures' tokens

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of each set."""
        return (self.size, self.vision_size) if self.vision_size else (self.size,)

    def numbers(self, index: int) -> range:
        """Of a set's experts in the checkpoint."""
        return range(index * self.count, (index + 1) * self.count)

    def faults(self, device: DeviceName) -> dict[str, bool]:
        each, kept = self.count // self.groups, min(self.kept_groups, self.groups)
        return {
            f"cutting {self.count} experts into {self.groups} groups": self.groups > 1
            and (self.count % self.groups != 0 or each < 2),
            f"choosing {self.top_k} experts of {kept * each}": self.top_k > kept * each,
            "on a GPU, a moe_intermediate_size that is no multiple of 8": (
                device == "cuda" and (self.size | self.shared_size | self.vision_size) % 8 != 0
            ),
        }


@dataclass(frozen=True)
class Latent:
    """Attention whose heads make their keys and values from one short vector a token.

    Each key ends in a rotated part that all heads share. The config's one KV head is that part.
    """

    rank: int  # the vector's size
    query_rank: int  # that of the queries' own such vector; 0 if they have none
    key_size: int  # of a head, without the rotated part
    value_size: int
    eps: float  # of the two vectors' norms

    def faults(self, device: DeviceName, rotated: int) -> dict[str, bool]:
        sizes = self.rank | self.query_rank | self.key_size | self.value_size
        return {
            "latent attention with a rank or a head size that is no multiple of 16": sizes % 16 > 0,
            f"on a GPU, a latent cache of {self.rank} + {rotated}, which is not 512 + 64,": (
                device == "cuda" and (self.rank, rotated) != (512, 64)
            ),
        }


@dataclass(frozen=True)
class Architecture:
    config: ModelConfig
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False
    interleaved: bool = False
    experts: Experts | None = None
    latent: Latent | None = None
    sandwich_norm: bool = False  # each branch is normed again before it joins the residual
    head_is_layer: bool = False  # the checkpoint names the MTP head as the layer after the last
    tower: "TowerSpec | None" = None
    spatial_pairs: int = 0  # 3D RoPE: so many follow height and width in turn, and the rest time

    def check(self, device: DeviceName) -> None:
        """Refuses what the kernels would get wrong or cannot run."""
        c = self.config
        RopeConfig.of(c)
        faults = self.latent.faults(device, c.head_size) if self.latent else {}
        faults |= {
            f"hidden_act {c.hidden_act!r}": c.hidden_act not in ("silu", "swish"),
            "use_sliding_window": c.use_sliding_window,
            "quantization_config": bool(c.quantization_config),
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
        faults |= self.experts.faults(device) if self.experts else {}
        faults |= self.tower.faults(device) if self.tower else {}
        for what, found in faults.items():
            if found:
                raise TandemError(f"config.json: {what} is not supported")

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def weight_shapes(self) -> Shapes:
        c = self.config
        shapes: Shapes = {EMBEDDING: (c.vocab_size, c.hidden_size), FINAL_NORM: (c.hidden_size,)}
        if not c.tie_word_embeddings:
            shapes[LM_HEAD] = shapes[EMBEDDING]
        for index in range(c.num_hidden_layers):
            shapes |= under(f"model.layers.{index}", self.layer_shapes(index))
        return shapes | self.tower.weight_shapes() if self.tower else shapes

    def layer_shapes(self, index: int) -> Shapes:
        hidden, experts = self.config.hidden_size, self.experts_in(index)
        places = ["input", "post_attention", *["pre_mlp", "post_mlp"] * self.sandwich_norm]
        norms: Shapes = {f"{place}_layernorm.weight": (hidden,) for place in places}
        attention = self._latent(self.latent) if self.latent else self._attention()
        mlp = (
            self._mixture(experts)
            if experts
            else self._swiglu(self.config.intermediate_size, self.mlp_bias)
        )
        return norms | under("self_attn", attention) | under("mlp", mlp)

    def active_parameters(self, index: int) -> int:
        """How many of a layer's weights one token passes."""
        total, e = sum(map(math.prod, self.layer_shapes(index).values())), self.experts_in(index)
        idle = e.count * sum(e.sizes) - e.top_k * e.size if e else 0
        return total - 3 * idle * self.config.hidden_size

    def _attention(self) -> Shapes:
        c = self.config
        queries, keys = c.num_attention_heads * c.head_size, c.kv_heads * c.head_size
        shapes = _linear("q_proj", queries, c.hidden_size, self.qkv_bias)
        shapes |= _linear("k_proj", keys, c.hidden_size, self.qkv_bias)
        shapes |= _linear("v_proj", keys, c.hidden_size, self.qkv_bias)
        shapes |= _linear("o_proj", c.hidden_size, queries, self.output_bias)
        if self.head_norm:
            shapes["q_norm.weight"] = shapes["k_norm.weight"] = (c.head_size,)
        return shapes

    def _latent(self, latent: Latent) -> Shapes:
        c = self.config
        hidden, heads, rotated = c.hidden_size, c.num_attention_heads, c.head_size
        queries, values = heads * (latent.key_size + rotated), heads * latent.value_size
        if latent.query_rank:
            shapes = _linear("q_a_proj", latent.query_rank, hidden, self.qkv_bias)
            shapes["q_a_layernorm.weight"] = (latent.query_rank,)
            shapes["q_b_proj.weight"] = (queries, latent.query_rank)
        else:
            shapes = _linear("q_proj", queries, hidden, bias=False)
        shapes |= _linear("kv_a_proj_with_mqa", latent.rank + rotated, hidden, self.qkv_bias)
        shapes["kv_a_layernorm.weight"] = (latent.rank,)
        shapes["kv_b_proj.weight"] = (heads * latent.key_size + values, latent.rank)  # head by head
        return shapes | _linear("o_proj", hidden, values, self.output_bias)

    def _swiglu(self, size: int, bias: bool) -> Shapes:
        hidden = self.config.hidden_size
        shapes = _linear("gate_proj", size, hidden, bias) | _linear("up_proj", size, hidden, bias)
        return shapes | _linear("down_proj", hidden, size, bias)

    def _mixture(self, experts: Experts) -> Shapes:
        router = (experts.count, self.config.hidden_size)
        shapes: Shapes = dict.fromkeys(ROUTERS[: len(experts.sizes)], router)
        shapes.update([experts.bias] if experts.bias else [])
        if experts.shared_size:
            shapes |= under("shared_experts", self._swiglu(experts.shared_size, self.mlp_bias))
        for index, size in enumerate(experts.sizes):
            for expert in experts.numbers(index):
                shapes |= under(f"experts.{expert}", self._swiglu(size, bias=False))
        return shapes


def _linear(name: str, outputs: int, inputs: int, bias: bool) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    return shapes | {f"{name}.bias": (outputs,)} if bias else shapes


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


class TowerSpec(Protocol):
    """A frozen dataclass, with all that affects the tower's arithmetic."""

    @property
    def patch_size(self) -> int: ...

    @property
    def patches_per_token(self) -> int:
        """Of one frame."""

    @property
    def max_picture_patches(self) -> int:
        """The most patches that one picture may have."""

    def faults(self, device: DeviceName) -> dict[str, bool]: ...

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Its weights, by the names that `layout.published_name` gives them."""

    def load(self, load: "LayerLoader", max_patches: int) -> VisionTower:
        """For pictures of so many patches together."""
