"""An assistant's layers. It takes a token's embedding and the hidden state before that token, and
gives the next token's logits and a hidden state for the next draft."""

from collections.abc import Sequence
from dataclasses import replace

from tandem.models import assistant_spec as names
from tandem.models.decoder import Decoder
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.loader.assistant_weights import AssistantWeights
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.layer_cache import LayerCache
from tandem.ops.tensor import Tensor


class Assistant:
    def __init__(
        self, loader: LayerLoader, target: Decoder, weights: AssistantWeights, rows: int
    ) -> None:
        spec, device = weights.spec, loader.device
        # No answer depends on a draft, so --deterministic need not check these matrices.
        loader = replace(loader.unrounded(), source=weights.source, max_tokens=rows, linears=[])
        self._kernels, self._target = device.kernels, target
        self._decoder = Decoder(loader, spec.decoder, rows, rows)
        self._kv_layers = [*map(spec.decoder.kv_layer, range(len(self._decoder.layers)))]
        self._input = loader.unquantized_linear(names.INPUT)
        self._output = loader.unquantized_linear(names.OUTPUT)
        self._concatenated = device.zeros([rows, 2 * spec.target_hidden], device.activations)
        self._kept_clusters = spec.kept_clusters
        if weights.cluster_of is not None:
            self._centroids = loader.unquantized_linear(names.CENTROIDS)
            self._cluster_of = device.put(weights.cluster_of)
            self._cluster_scores = device.zeros([rows, spec.clusters], "float32")
        self.vocab_size = self._decoder.vocab_size
        self.hidden_size = spec.decoder.config.hidden_size
        self.target_hidden = spec.target_hidden

    def __call__(
        self,
        ids: Tensor,
        state: Tensor,
        batch: BoundBatch,
        caches: Sequence[LayerCache],
        shape: StepShape,
    ) -> Tensor:
        """`batch` has the target's last computed tokens, and `caches` are the target's. Replaces
        `state` with the next, and returns the states that `write_logits` takes."""
        target, decoder, tokens = self._target, self._decoder, shape.tokens
        target.embed(ids, tokens)
        halves = (target.buffers.residual, state)
        self._kernels.concat_rms_norm(halves, None, 0, self._concatenated, tokens)
        self._input(self._concatenated, decoder.buffers.residual, tokens)
        own = decoder.run_from_residual(batch, [caches[i] for i in self._kv_layers], shape)
        self._output(own, state, tokens)
        return own

    def write_logits(self, states: Tensor, logits: Tensor, rows: int) -> None:
        self._decoder.lm_head(states, logits, rows)
        if kept := self._kept_clusters:
            self._centroids(states, self._cluster_scores, rows)
            self._kernels.keep_clusters(self._cluster_scores, kept, self._cluster_of, logits, rows)
