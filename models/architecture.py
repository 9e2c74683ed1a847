"""What sets one dense decoder apart from another, and the weights that follow from it."""

from dataclasses import dataclass

from tandem.core.config import DeviceName
from tandem.core.errors import TandemError
from tandem.core.model_config import ModelConfig
from tandem.models.rope import RopeConfig

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
OUTPUT = "lm_head.weight"

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Architecture:
    config: ModelConfig
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False
    interleaved: bool = False

    def check(self, device: DeviceName) -> None:
        """Refuses what the kernels would get wrong or cannot run."""
        c = self.config
        RopeConfig.of(c)
        faults = {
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
        for what, found in faults.items():
            if found:
                raise TandemError(f"config.json: {what} is not supported")

    def weight_shapes(self) -> Shapes:
        c = self.config
        shapes: Shapes = {EMBEDDING: (c.vocab_size, c.hidden_size), FINAL_NORM: (c.hidden_size,)}
        if not c.tie_word_embeddings:
            shapes[OUTPUT] = shapes[EMBEDDING]
        for index in range(c.num_hidden_layers):
            shapes |= self.layer_shapes(f"model.layers.{index}")
        return shapes

    def layer_shapes(self, prefix: str) -> Shapes:
        c = self.config
        hidden, inner = c.hidden_size, c.intermediate_size
        queries, keys = c.num_attention_heads * c.head_size, c.kv_heads * c.head_size
        layer: Shapes = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
        }
        for name, outputs, inputs, bias in (
            ("self_attn.q_proj", queries, hidden, self.qkv_bias),
            ("self_attn.k_proj", keys, hidden, self.qkv_bias),
            ("self_attn.v_proj", keys, hidden, self.qkv_bias),
            ("self_attn.o_proj", hidden, queries, self.output_bias),
            ("mlp.gate_proj", inner, hidden, self.mlp_bias),
            ("mlp.up_proj", inner, hidden, self.mlp_bias),
            ("mlp.down_proj", hidden, inner, self.mlp_bias),
        ):
            layer[f"{name}.weight"] = (outputs, inputs)
            if bias:
                layer[f"{name}.bias"] = (outputs,)
        if self.head_norm:
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (c.head_size,)
        return {f"{prefix}.{name}": shape for name, shape in layer.items()}
