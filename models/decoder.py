"""The decoder: pre-norm layers of attention and a feed-forward network."""

from dataclasses import dataclass
from functools import partial

from tandem.models.architecture import LM_HEAD, Architecture
from tandem.models.layers.attention import AttentionCommons
from tandem.models.layers.feed_forward import FeedForwards
from tandem.models.layers.latent_attention import LatentCommons
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.lm_head import load_output
from tandem.models.layers.norm import RMSNorm
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class Activations:
    """Shared by all layers."""

    residual: Tensor  # [tokens, hidden] float32: rounding here would add up over the layers
    normed: Tensor  # [tokens, hidden]
    branch: Tensor  # [tokens, hidden], what the next norm adds to the residual
    attention: AttentionCommons | LatentCommons
    feed_forwards: FeedForwards

    @classmethod
    def allocate(cls, device: Device, architecture: Architecture, tokens: int) -> "Activations":
        shape = [tokens, architecture.config.hidden_size]
        commons = LatentCommons if architecture.latent else AttentionCommons
        return cls(
            residual=device.zeros(shape, "float32"),
            normed=device.zeros(shape, device.activations),
            branch=device.zeros(shape, device.activations),
            attention=commons.allocate(device, architecture, tokens),
            feed_forwards=FeedForwards(device, architecture, tokens),
        )


class DecoderLayer:
    def __init__(
        self,
        load: LayerLoader,
        architecture: Architecture,
        x: Activations,
        index: int,
        first_key: int = 0,
    ) -> None:
        eps = architecture.config.rms_norm_eps
        self._x = x
        self._kernels = load.device.kernels
        self._attention_norm = load.norm("input_layernorm", eps)
        self._attention = x.attention.of_layer(load.under("self_attn"), index, first_key)
        self._mlp_norm = load.norm("post_attention_layernorm", eps)
        self._after_attention = self._after_mlp = None
        if architecture.sandwich_norm:  # and that norm's name means what it says
            self._after_attention = self._mlp_norm
            self._mlp_norm = load.norm("pre_mlp_layernorm", eps)
            self._after_mlp = load.norm("post_mlp_layernorm", eps)
        self._mlp = x.feed_forwards.of_layer(load.under("mlp"), index)

    def __call__(
        self, delta: Tensor | None, batch: BoundBatch, pool: Tensor, shape: StepShape
    ) -> Tensor:
        """Takes and returns what is still to be added to the residual."""
        x, tokens = self._x, shape.tokens
        self.fill_cache(delta, batch, pool, tokens)
        self._attention.attend(batch, pool, shape, x.branch)
        self._end_branch(self._after_attention, tokens)
        self._mlp_norm(x.residual, x.branch, x.normed, tokens)
        self._mlp(x.normed, batch, x.branch, shape)
        self._end_branch(self._after_mlp, tokens)
        return x.branch

    def fill_cache(
        self, delta: Tensor | None, batch: BoundBatch, pool: Tensor, tokens: int
    ) -> None:
        self._attention_norm(self._x.residual, delta, self._x.normed, tokens)
        self._attention.fill_cache(self._x.normed, batch, pool, tokens)

    def _end_branch(self, norm: RMSNorm | None, tokens: int) -> None:
        self._kernels.all_reduce(self._x.branch, tokens)
        if norm:
            self._kernels.norm_in_place(self._x.branch, norm.weight, norm.eps, tokens)


class Decoder:
    def __init__(
        self, load: LayerLoader, architecture: Architecture, max_tokens: int, max_logits: int = 1
    ) -> None:
        config = architecture.config
        self._kernels = load.device.kernels
        self.architecture = architecture
        self.buffers = Activations.allocate(load.device, architecture, max_tokens)
        self.vocab_size = config.vocab_size
        self.layers_run = 0
        self.embedding = load.exact("model.embed_tokens")
        self.layers = [
            DecoderLayer(load.under(f"model.layers.{index}"), architecture, self.buffers, index)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = load.norm("model.norm", config.rms_norm_eps)
        output = "lm_head" if _has_own_head(load, architecture) else "model.embed_tokens"
        self.output_for = partial(load_output, load, output, max_logits)
        is_shared = output != "lm_head" and not self._kernels.group
        self.lm_head = self.embedding if is_shared else self.output_for()

    def __call__(self, batch: BoundBatch, pool: Tensor, shape: StepShape) -> Tensor:
        """Runs the packed tokens. Returns their final hidden states, [tokens, hidden]."""
        x = self.buffers
        self._kernels.embed(
            batch.buffers.token_ids, self.embedding.weight, x.residual, shape.tokens
        )
        if shape.multimodal_merge:
            self._kernels.multimodal_merge(
                batch, shape.multimodal_merge, x.residual, shape.entries, shape.tokens
            )
        delta = None
        for layer in self.layers:
            delta = layer(delta, batch, pool, shape)
            self.layers_run += 1
        self.norm(x.residual, delta, x.normed, shape.tokens)
        return x.normed


def _has_own_head(load: LayerLoader, architecture: Architecture) -> bool:
    """A tied model may ship an output matrix. As in transformers, it counts if it differs."""
    return not architecture.config.tie_word_embeddings or load.source.has(LM_HEAD)
