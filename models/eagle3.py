"""An EAGLE-3 head. It fuses the target's states at several depths into one, and runs one layer on
that and the next token's embedding. Later drafts go on from the layer's own output.

As in an MTP head, cache slot i is made from token i and state i - 1, and slot 0 is never attended
to. So its positions are one above its makers', which RoPE does not notice.
"""

from dataclasses import replace
from functools import partial

from tandem.models.decoder import Decoder
from tandem.models.eagle3_spec import FUSION, FUSION_NORM, LAYER, PART_NORMS, Eagle3Spec
from tandem.models.layers.attention import Attention, AttentionBuffers
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.lm_head import load_draft_vocabulary, load_lm_head
from tandem.models.layers.mlp import GatedMLP, MLPBuffers
from tandem.models.layers.norm import Branch
from tandem.models.loader.eagle3_weights import Eagle3Weights
from tandem.ops.batch import BoundBatch, SharedShape, StepShape
from tandem.ops.layer_cache import AttentionCache, LayerCache
from tandem.ops.tensor import Tensor


class _PrenormedAttention(Attention):
    """Its input is two normed vectors side by side, and not one norm of the residual."""

    def fill_cache_from(
        self, inputs: Tensor, batch: BoundBatch, cache: AttentionCache, tokens: int
    ) -> None:
        qkv = self._buffers.qkv
        rotation = (qkv, self._rope_params, cache, tokens, self._layout)
        self._kernels.rope_cache(
            batch, *rotation, matmul=self._qkv.run_or_defer(inputs, qkv, tokens)
        )


class StateFusion:
    """Collects the target's residual stream as its layers run, and projects that to one state."""

    def __init__(self, loader: LayerLoader, target: Decoder, spec: Eagle3Spec) -> None:
        device, residual = loader.device, target.buffers.residual
        self._kernels, self._eps = device.kernels, spec.decoder.config.rms_norm_eps
        self._captured = device.zeros([loader.max_tokens, spec.fused_size], device.activations)
        self._norm = loader.optional_weight(f"{FUSION_NORM}.weight")
        self._projection = loader.unquantized_linear(FUSION)
        for part, layer in enumerate(spec.aux_layers):
            norm = loader.optional_weight(f"{PART_NORMS}.{part}.weight")
            target.input_hooks[layer] = partial(
                self._kernels.capture_residual, residual, norm, self._eps, self._captured, part
            )

    def __call__(self, out: Tensor, tokens: int) -> None:
        if self._norm is not None:
            self._kernels.norm_in_place(self._captured, self._norm, self._eps, tokens)
        self._projection(self._captured, out, tokens)


class Eagle3Head:
    """If it is as wide as the target, it runs in the target's buffers."""

    def __init__(
        self, loader: LayerLoader, target: Decoder, weights: Eagle3Weights, rows: int
    ) -> None:
        spec, device, tokens = weights.spec, loader.device, loader.max_tokens
        # No answer depends on a draft, so --deterministic need not check these matrices.
        loader = replace(loader.unrounded(), source=weights.source, linears=[])
        config, layer, hidden = spec.decoder.config, loader.scoped(LAYER), spec.hidden_size
        self._kernels, self._spec, self._eps = device.kernels, spec, config.rms_norm_eps
        self.hidden_size, self.vocab_size = hidden, spec.draft_vocab_size
        self.needs_final_states = len(target.layers) in spec.aux_layers

        self._residual, self._branch = target.buffers.residual, target.buffers.branch
        if hidden != spec.target_hidden:
            self._residual = device.zeros([tokens, hidden], "float32")
            self._branch = device.zeros([tokens, hidden], device.activations)
        self._inputs = device.zeros([tokens, 2 * hidden], device.activations)
        self._normed = device.zeros([rows, hidden], device.activations)

        self._fusion = StateFusion(loader, target, spec)
        own_embedding = spec.has_embedding and loader.unquantized_linear("model.embed_tokens")
        self._embedding = (own_embedding or target.embedding).weight
        self._norms = (layer.weight("input_layernorm.weight"), layer.weight("hidden_norm.weight"))
        buffers = AttentionBuffers.allocate(device, spec.attention, tokens)
        self._attention = _PrenormedAttention(layer.scoped("self_attn"), buffers, first_key=1)
        self._mlp_norm = layer.norm("post_attention_layernorm", self._eps)
        mlp_buffers = MLPBuffers(device, rows, config.intermediate_size, spec.decoder.activation)
        self._mlp = GatedMLP(layer.scoped("mlp"), mlp_buffers)
        self._final_norm = loader.norm("model.norm", self._eps)
        self.lm_head = target.lm_head
        if spec.has_lm_head:
            self.lm_head = load_lm_head(loader, "lm_head", rows, softcap=0)
        self.vocabulary = load_draft_vocabulary(device, weights.vocabulary, target.vocab_size)

    def __call__(
        self, batch: BoundBatch, previous_hidden: Tensor, cache: LayerCache, shape: StepShape
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(cache, AttentionCache)
        residual, branch, normed, tokens = self._residual, self._branch, self._normed, shape.tokens
        self.fill_cache(batch, previous_hidden, cache, tokens)
        attended = Branch(branch, matmul=self._attention.attend(batch, cache, shape, branch))
        self._kernels.all_reduce(branch, tokens)
        matmul = self._mlp(self._mlp_norm.defer(residual, attended, normed), batch, branch, shape)
        self._final_norm(residual, Branch(branch, matmul=matmul), normed, tokens)
        if self._spec.norm_output:
            return normed, normed
        self._kernels.capture_residual(residual, None, 0, previous_hidden, 0, tokens)
        return normed, previous_hidden

    def run_experts(self, shared: SharedShape) -> None:
        """It has none."""

    def target_states(self, final_states: Tensor, tokens: int) -> Tensor:
        self._fusion(self._branch, tokens)
        return self._branch

    def fill_cache(
        self, batch: BoundBatch, previous_hidden: Tensor, cache: LayerCache, tokens: int
    ) -> None:
        assert isinstance(cache, AttentionCache)
        residual, is_normed = self._residual, self._spec.norm_before_residual
        self._kernels.embed(batch.buffers.token_ids, self._embedding, residual, tokens)
        self._kernels.eagle3_inputs(
            residual, previous_hidden, self._norms, self._eps, is_normed, self._inputs, tokens
        )
        self._attention.fill_cache_from(self._inputs, batch, cache, tokens)
