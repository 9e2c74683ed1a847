"""The MTP head: one more decoder layer, which predicts the token after the target's next one.

Its cache slot i is made from token i and the target's hidden state i - 1. So a full block depends
only on the tokens up to its end, and slot 0, which has no such state, is never attended to.
"""

from dataclasses import replace

from tandem.models.decoder import Decoder, DecoderLayer
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.lm_head import load_draft_vocabulary
from tandem.models.loader.mtp_weights import HeadNames, MtpWeights
from tandem.ops.batch import BoundBatch, SharedShape, StepShape
from tandem.ops.layer_cache import LayerCache
from tandem.ops.tensor import Tensor


class MtpHead:
    """It shares the target's embedding, LM head and activation buffers."""

    needs_final_states = True

    def __init__(self, loader: LayerLoader, target: Decoder, weights: MtpWeights) -> None:
        device, loader, eps = loader.device, replace(loader, source=weights.source), target.norm.eps
        tokens, self.hidden_size = target.buffers.normed.shape
        self._kernels = device.kernels
        self._target = target
        self._concatenated = device.zeros([tokens, 2 * self.hidden_size], device.activations)
        architecture = weights.applied_to(target.architecture)
        names, offset = HeadNames.of(architecture), architecture.norm_offset
        self._norms = (
            loader.weight(f"{names.embedding_norm}.weight"),
            loader.weight(f"{names.hidden_norm}.weight"),
        )
        self._projection = loader.unquantized_linear(names.projection)
        self._final_norm = (
            loader.norm(names.final_norm, eps, offset) if names.final_norm else target.norm
        )
        self._layer = DecoderLayer(
            loader.scoped(names.block),
            architecture,
            target.buffers,
            len(target.layers),
            first_key=1,
        )
        self.lm_head, self.vocab_size = target.lm_head, target.vocab_size
        self.vocabulary = load_draft_vocabulary(device, weights.vocabulary, target.vocab_size)
        if (ids := weights.vocabulary) is not None:
            self.lm_head, self.vocab_size = target.load_lm_head(ids), len(ids)

    def __call__(
        self, batch: BoundBatch, previous_hidden: Tensor, cache: LayerCache, shape: StepShape
    ) -> tuple[Tensor, Tensor]:
        buffers = self._target.buffers
        self._project_inputs(batch, previous_hidden, shape.tokens)
        delta = self._layer(None, batch, cache, shape)
        self._final_norm(buffers.residual, delta, buffers.normed, shape.tokens)
        return buffers.normed, buffers.normed

    def run_experts(self, shared: SharedShape) -> None:
        buffers = self._target.buffers
        if experts := buffers.feed_forward.expert_sets.get((len(self._target.layers), 0)):
            experts.run_for_others(buffers.normed, shared.tokens, buffers.branch)

    def target_states(self, final_states: Tensor, tokens: int) -> Tensor:
        return final_states

    def fill_cache(
        self, batch: BoundBatch, previous_hidden: Tensor, cache: LayerCache, tokens: int
    ) -> None:
        self._project_inputs(batch, previous_hidden, tokens)
        self._layer.fill_cache(None, batch, cache, tokens)

    def _project_inputs(self, batch: BoundBatch, previous_hidden: Tensor, tokens: int) -> None:
        target, residual = self._target, self._target.buffers.residual
        halves, norm = (residual, previous_hidden), target.norm
        target.embed(batch.buffers.token_ids, tokens)
        self._kernels.concat_rms_norm(
            halves, self._norms, norm.eps, self._concatenated, tokens, offset=norm.offset
        )
        self._projection(self._concatenated, residual, tokens)
