"""The dense decoder: pre-norm layers of grouped attention and a SwiGLU network."""

from dataclasses import dataclass, replace

from tandem.models.architecture import EMBEDDING, OUTPUT, Architecture
from tandem.models.checkpoint import WeightSource
from tandem.models.layers import Loader
from tandem.models.rope import RopeConfig
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.kernels import Rotation
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class Activations:
    """Shared by all layers."""

    residual: Tensor  # [tokens, hidden] float32: rounding here would add up over the layers
    normed: Tensor  # [tokens, hidden]
    branch: Tensor  # [tokens, hidden], what the next norm adds to the residual
    qkv: Tensor  # [tokens, (heads + 2 * kv_heads) * head_dim]
    attended: Tensor  # [tokens, heads * head_dim]
    gate_up: Tensor  # [tokens, 2 * intermediate]
    gated: Tensor  # [tokens, intermediate]

    @classmethod
    def allocate(cls, device: Device, architecture: Architecture, tokens: int) -> "Activations":
        c = architecture.config

        def rows(width: int) -> Tensor:
            return device.zeros([tokens, width], device.activations)

        return cls(
            residual=device.zeros([tokens, c.hidden_size], "float32"),
            normed=rows(c.hidden_size),
            branch=rows(c.hidden_size),
            qkv=rows((c.num_attention_heads + 2 * c.kv_heads) * c.head_size),
            attended=rows(c.num_attention_heads * c.head_size),
            gate_up=rows(2 * c.intermediate_size),
            gated=rows(c.intermediate_size),
        )


class DecoderLayer:
    def __init__(self, load: Loader, index: int, rotation: Rotation, first_key: int = 0) -> None:
        self.kernels = load.device.kernels
        self.index = index  # in the KV pool
        self.first_key = first_key
        self.attention_norm = load.norm("input_layernorm", rotation.eps)
        self.qkv = load.linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self.rotation = replace(
            rotation,
            q_norm=load.optional("self_attn.q_norm.weight"),
            k_norm=load.optional("self_attn.k_norm.weight"),
        )
        self.output = load.linear("self_attn.o_proj")
        self.mlp_norm = load.norm("post_attention_layernorm", rotation.eps)
        self.gate_up = load.linear("mlp.gate_proj", "mlp.up_proj")
        self.down = load.linear("mlp.down_proj")

    def __call__(
        self,
        x: Activations,
        delta: Tensor | None,
        batch: BoundBatch,
        pool: Tensor,
        shape: StepShape,
    ) -> Tensor:
        """Takes and returns what is still to be added to the residual."""
        tokens = shape.tokens
        self.fill_cache(x, delta, batch, pool, tokens)
        self.kernels.attention(batch, x.qkv, pool, self.index, x.attended, shape, self.first_key)
        self.output(x.attended, x.branch, tokens)

        self.mlp_norm(x.residual, x.branch, x.normed, tokens)
        self.gate_up(x.normed, x.gate_up, tokens)
        self.kernels.swiglu(x.gate_up, x.gated, tokens)
        self.down(x.gated, x.branch, tokens)
        return x.branch

    def fill_cache(
        self, x: Activations, delta: Tensor | None, batch: BoundBatch, pool: Tensor, tokens: int
    ) -> None:
        """Writes the tokens' keys and values, and leaves their queries in `x.qkv`."""
        self.attention_norm(x.residual, delta, x.normed, tokens)
        self.qkv(x.normed, x.qkv, tokens)
        self.kernels.rope_cache(batch, x.qkv, self.rotation, pool, self.index, tokens)


class Decoder:
    def __init__(
        self, device: Device, architecture: Architecture, source: WeightSource, max_tokens: int
    ) -> None:
        config, load = architecture.config, Loader(device, source)
        rope = RopeConfig.of(config)
        frequencies = device.zeros([config.head_size // 2], "float32")
        device.write(frequencies, rope.frequencies(config.head_size))
        self.rotation = Rotation(
            frequencies, rope.scale(), architecture.interleaved, eps=config.rms_norm_eps
        )

        self._kernels = device.kernels
        self.x = Activations.allocate(device, architecture, max_tokens)
        self.vocab_size = config.vocab_size
        self.layers_run = 0
        self.embedding = load.linear("model.embed_tokens")
        self.layers = [
            DecoderLayer(load.under(f"model.layers.{index}"), index, self.rotation)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = load.norm("model.norm", config.rms_norm_eps)
        self.lm_head = (
            load.linear("lm_head") if _has_own_head(load, architecture) else self.embedding
        )

    def __call__(self, batch: BoundBatch, pool: Tensor, shape: StepShape) -> Tensor:
        """Runs the packed tokens. Returns their final hidden states, [tokens, hidden]."""
        x = self.x
        self._kernels.embed(
            batch.buffers.token_ids, self.embedding.weight, x.residual, shape.tokens
        )
        delta = None
        for layer in self.layers:
            delta = layer(x, delta, batch, pool, shape)
            self.layers_run += 1
        self.norm(x.residual, delta, x.normed, shape.tokens)
        return x.normed


def _has_own_head(load: Loader, architecture: Architecture) -> bool:
    """A tied model may ship an output matrix. As in transformers, it counts if it differs."""
    if not architecture.config.tie_word_embeddings:
        return True
    source, library = load.source, load.device.library
    return source.has(OUTPUT) and not library.equal(
        source.read(library, OUTPUT), source.read(library, EMBEDDING)
    )
