"""The decoder: pre-norm layers of a mixer, such as attention, and a feed-forward network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tandem.models.architecture import LM_HEAD, Architecture
from tandem.models.layers.feed_forward import FeedForwardBuffers
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.lm_head import LMHead, load_lm_head
from tandem.models.layers.mixers import MixerBuffers, allocate_mixer_buffers
from tandem.models.layers.norm import Branch, RMSNorm
from tandem.models.layers.per_layer_embedding import PerLayerBranch, PerLayerEmbedding
from tandem.models.specs.mixer import MixerSpec
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.layer_cache import LayerCache
from tandem.ops.matmul import SQUARES_COLUMNS
from tandem.ops.quant_gemm import DeferredMatmul, DeferredNorm
from tandem.ops.tensor import Tensor, round_to_bfloat16


@dataclass(frozen=True)
class DecoderBuffers:
    """The activation buffers, which all layers share."""

    residual: Tensor  # [tokens, hidden] float32: rounding here would add up over the layers
    normed: Tensor  # [tokens, hidden]
    branch: Tensor  # [tokens, hidden], what the next norm adds to the residual
    squares: Tensor  # [tokens, groups of columns] float32, of a folded norm
    mixers: dict[MixerSpec, MixerBuffers]
    feed_forward: FeedForwardBuffers

    @classmethod
    def allocate(
        cls, loader: LayerLoader, architecture: Architecture, tokens: int, decode_tokens: int
    ) -> "DecoderBuffers":
        device, shape = loader.device, [tokens, architecture.config.hidden_size]
        specs = dict.fromkeys(architecture.mixers)
        return cls(
            residual=device.zeros(shape, "float32"),
            normed=device.zeros(shape, device.activations),
            branch=device.zeros(shape, device.activations),
            squares=device.zeros([tokens, -(-shape[1] // SQUARES_COLUMNS)], "float32"),
            mixers={spec: allocate_mixer_buffers(device, spec, tokens) for spec in specs},
            feed_forward=FeedForwardBuffers(
                device, architecture, tokens, loader.placement, decode_tokens
            ),
        )


class DecoderLayer:
    def __init__(
        self,
        loader: LayerLoader,
        architecture: Architecture,
        buffers: DecoderBuffers,
        index: int,
        first_key: int = 0,
        embedding: PerLayerEmbedding | None = None,
    ) -> None:
        eps, offset = architecture.config.rms_norm_eps, architecture.norm_offset
        names, mixer = architecture.norm_names, architecture.mixer_in(index)
        norms = [loader.norm(name, eps, offset) for name in names]
        middle = len(norms) // 2  # with four norms, each branch has one on its output too
        self._buffers = buffers
        self._kernels = loader.device.kernels
        self._attention_norm, self._mlp_norm = norms[0], norms[middle]
        self._attention_output_norm = norms[1] if middle > 1 else None
        self._mlp_output_norm = norms[3] if middle > 1 else None
        self._defers_output_norms = architecture.feedforward_norms
        self._scalar = loader.weight("layer_scalar") if architecture.layer_scalar else None
        self._attention = buffers.mixers[mixer].build_layer(
            loader.after_norm(names[0], offset).scoped(mixer.module), first_key
        )
        self._mlp = buffers.feed_forward.build_layer(
            loader.after_norm(names[middle], offset), index, not architecture.experts_in(index)
        )
        self._per_layer_branch = embedding and PerLayerBranch(loader, embedding, index)

    def __call__(
        self, delta: Branch | None, batch: BoundBatch, cache: LayerCache, shape: StepShape
    ) -> Branch:
        """Takes and returns what is still to be added to the residual."""
        attended = self.attend(delta, batch, cache, shape)
        return self.feed_forward(self._buffers.residual, attended, batch, shape)

    def attend(
        self, delta: Branch | None, batch: BoundBatch, cache: LayerCache, shape: StepShape
    ) -> Branch:
        branch, tokens = self._buffers.branch, shape.tokens
        self.fill_cache(delta, batch, cache, tokens)
        matmul = self._attention.attend(batch, cache, shape, branch)
        self._kernels.all_reduce(branch, tokens)
        return self._end_branch(matmul, self._attention_output_norm, tokens)

    def feed_forward(
        self, residual: Tensor, attended: Branch, batch: BoundBatch, shape: StepShape
    ) -> Branch:
        norm = self._defer(self._mlp_norm, residual, attended)
        matmul = self._mlp(norm, batch, self._buffers.branch, shape)
        delta = self._end_branch(matmul, self._mlp_output_norm, shape.tokens)
        if self._per_layer_branch:
            delta = self._per_layer_branch(delta, batch, shape)
        return delta._replace(scalar=self._scalar)

    def fill_cache(
        self, delta: Branch | None, batch: BoundBatch, cache: LayerCache, tokens: int
    ) -> None:
        norm = self._defer(self._attention_norm, self._buffers.residual, delta)
        self._attention.fill_cache(norm, batch, cache, tokens)

    def _defer(self, norm: RMSNorm, residual: Tensor, delta: Branch | None) -> DeferredNorm:
        return norm.defer(residual, delta, self._buffers.normed, self._buffers.squares)

    def _end_branch(
        self, matmul: DeferredMatmul | None, norm: RMSNorm | None, tokens: int
    ) -> Branch:
        values = self._buffers.branch
        if not norm and not self._per_layer_branch:
            return Branch(values, matmul=matmul)
        self._kernels.finish_matmul(matmul, values, tokens)
        if norm and self._defers_output_norms:
            return Branch(values, norm.weight)
        if norm:
            self._kernels.norm_in_place(values, norm.weight, norm.eps, tokens, norm.offset)
        return Branch(values)


class Decoder:
    def __init__(
        self, loader: LayerLoader, architecture: Architecture, max_tokens: int, max_logits: int = 1
    ) -> None:
        config = architecture.config
        self._kernels = loader.device.kernels
        self.architecture = architecture
        self.lora = loader.lora
        self.buffers = DecoderBuffers.allocate(loader, architecture, max_tokens, max_logits)
        # The tokens that this group has sent to each expert, by layer and set: [experts] int32,
        # which may wrap around. They are the rows of one tensor, in order.
        self.expert_tokens = self.buffers.feed_forward.expert_tokens
        self.all_expert_tokens = self.buffers.feed_forward.all_expert_tokens
        self.vocab_size = config.vocab_size
        self.layers_run = 0  # counts up, so that the watchdog sees progress within a step
        # By layer: called with the step's tokens while the residual is that layer's input. One past
        # the last gets that layer's output, but not from `run_for_slots`.
        self.input_hooks: dict[int, Callable[[int], None]] = {}
        self.embedding = loader.unquantized_linear("model.embed_tokens")
        self._embedding_scale = round_to_bfloat16(architecture.embedding_scale)
        self._deepstack_layers = architecture.tower.deepstack_layers if architecture.tower else 0
        buffers, embedding = self.buffers, None
        if architecture.per_layer_embedding:
            embedding = PerLayerEmbedding(loader, architecture, buffers.residual, buffers.normed)
        self._per_layer_embedding = embedding
        self.layers = [
            DecoderLayer(loader.scoped(f"model.layers.{i}"), architecture, buffers, i, 0, embedding)
            for i in range(config.num_hidden_layers)
        ]
        self.norm = loader.norm("model.norm", config.rms_norm_eps, architecture.norm_offset)
        softcap = architecture.logit_softcap
        head_name = "lm_head" if _has_own_lm_head(loader, architecture) else "model.embed_tokens"
        # The MTP head calls this for an LM head over its draft vocabulary.
        self.load_lm_head = partial(load_lm_head, loader, head_name, max_logits, softcap)
        is_shared = head_name != "lm_head" and not self._kernels.group
        shared = LMHead(self._kernels, self.embedding.weight, None, softcap=softcap)
        self.lm_head = shared if is_shared else self.load_lm_head()

    def __call__(self, batch: BoundBatch, caches: Sequence[LayerCache], shape: StepShape) -> Tensor:
        """Runs the packed tokens. Returns their final hidden states, [tokens, hidden]."""
        self._embed_step(batch, shape)
        return self.run_from_residual(batch, caches, shape)

    def run_from_residual(
        self, batch: BoundBatch, caches: Sequence[LayerCache], shape: StepShape
    ) -> Tensor:
        """Likewise, for a caller that has started the residual stream."""
        delta = self._run_layers(self.layers, batch, caches, shape)
        self.norm(self.buffers.residual, delta, self.buffers.normed, shape.tokens)
        self._run_hook(len(self.layers), shape.tokens)
        return self.buffers.normed

    def can_run_for_slots(self, batch: BoundBatch, shape: StepShape) -> bool:
        """Pictures, adapters and per-layer embeddings are found by a token's place in the step. And
        attention groups all run each layer's experts, whatever they sample."""
        if self._kernels.data_group or shape.has_adapters:
            return False
        has_placed_inputs = shape.multimodal_merge or self._per_layer_embedding
        return shape.sampled * batch.width < shape.tokens and not has_placed_inputs

    def run_for_slots(
        self,
        batch: BoundBatch,
        caches: Sequence[LayerCache],
        shape: StepShape,
        residual: Tensor,  # [slots, hidden] float32, scratch
        out: Tensor,  # [slots, hidden]
    ) -> None:
        """Runs the packed tokens, but writes only the final states of those that are sampled from.
        No cache needs the last feed-forward network's output, so the other tokens skip it."""
        *layers, last = self.layers
        self._embed_step(batch, shape)
        delta = self._run_layers(layers, batch, caches, shape)
        attended = last.attend(delta, batch, caches[len(layers)], shape)
        self._run_hook(len(layers), shape.tokens)
        self.layers_run += 1
        if slots := shape.sampled * batch.width:
            indices = batch.buffers.slot_tokens
            self._kernels.finish_matmul(attended.matmul, attended.values, shape.tokens)
            self._kernels.gather(indices, self.buffers.residual, residual, slots)
            self._kernels.gather(indices, attended.values, out, slots)
            # Experts read only the sign of a token's row, to skip the tokens that are not there.
            batch = replace(batch, buffers=replace(batch.buffers, token_rows=indices))
            shape = replace(shape, tokens=slots)
            attended = attended._replace(values=out, matmul=None)
            delta = last.feed_forward(residual, attended, batch, shape)
            self.norm(residual, delta, out, slots)

    def embed(self, ids: Tensor, tokens: int) -> None:
        """Starts the residual stream."""
        table, residual = self.embedding.weight, self.buffers.residual
        self._kernels.embed(ids, table, residual, tokens, self._embedding_scale)

    def _embed_step(self, batch: BoundBatch, shape: StepShape) -> None:
        self.embed(batch.buffers.token_ids, shape.tokens)
        if merge := shape.multimodal_merge:
            spec, sizes = self.architecture.per_layer_embedding, (shape.entries, shape.tokens)
            pad_id = spec.pad_id if spec else -1
            self._kernels.multimodal_merge(batch, merge, self.buffers.residual, *sizes, pad_id)
        if self._per_layer_embedding:
            self._per_layer_embedding.project(shape.tokens)

    def _run_layers(
        self,
        layers: Sequence[DecoderLayer],
        batch: BoundBatch,
        caches: Sequence[LayerCache],
        shape: StepShape,
    ) -> Branch | None:
        buffers, merge, sizes = self.buffers, shape.multimodal_merge, (shape.entries, shape.tokens)
        delta = None
        for index, layer in enumerate(layers):
            attended = layer.attend(delta, batch, caches[index], shape)
            self._run_hook(index, shape.tokens)  # the layer's first norm has added `delta`
            delta = layer.feed_forward(buffers.residual, attended, batch, shape)
            if merge and index < self._deepstack_layers:
                self._kernels.add_deepstack(batch, merge, index, buffers.residual, *sizes)
            self.layers_run += 1
        return delta

    def _run_hook(self, layer: int, tokens: int) -> None:
        if hook := self.input_hooks.get(layer):
            hook(tokens)


def _has_own_lm_head(loader: LayerLoader, architecture: Architecture) -> bool:
    """A tied model may still ship an LM head. As in transformers, it is used if it differs."""
    return not architecture.config.tie_word_embeddings or loader.source.has(LM_HEAD)
