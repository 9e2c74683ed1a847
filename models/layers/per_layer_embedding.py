"""Per-layer embeddings. Every rank runs all of them, so they need no collective."""

from tandem.models.architecture import Architecture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.norm import Branch
from tandem.models.specs import per_layer_embedding as names
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.per_layer_input import LayerInputs
from tandem.ops.tensor import Tensor, round_to_bfloat16


class PerLayerEmbedding:
    """What all layers' inputs come from."""

    def __init__(
        self, loader: LayerLoader, architecture: Architecture, residual: Tensor, scratch: Tensor
    ) -> None:
        """`scratch` has the shape of the residual, and the type of activations."""
        spec, config, device = architecture.per_layer_embedding, architecture.config, loader.device
        assert spec
        self.kernels, self.activation = device.kernels, architecture.activation
        self.residual, self.scratch, self.eps = residual, scratch, config.rms_norm_eps
        tokens, width = residual.shape[0], config.num_hidden_layers * spec.size
        self.gates = device.zeros([tokens, spec.size], device.activations)
        self._projection = loader.unrounded().linear(names.PROJECTION)
        self.inputs = LayerInputs(
            loader.weight(names.TABLE),
            round_to_bfloat16(spec.table_scale),
            device.zeros([tokens, width], device.activations),
            loader.weight(names.PROJECTION_NORM),
            self.eps * config.hidden_size,  # as if the projection were divided by the root of that
        )

    def project(self, tokens: int) -> None:
        """While the residual holds the embeddings, with those of any pictures."""
        self.kernels.add_normed(self.residual, None, None, self.eps, self.scratch, tokens)
        self._projection(self.scratch, self.inputs.projected, tokens)


class PerLayerBranch:
    """A layer's third branch: the residual gates the layer's input, which is projected back."""

    def __init__(self, loader: LayerLoader, embedding: PerLayerEmbedding, layer: int) -> None:
        self._embedding, self._layer = embedding, layer
        self._gate = loader.unrounded().linear(names.GATE)
        self._output = loader.unrounded().linear(names.OUTPUT)
        self._norm_weight = loader.weight(names.OUTPUT_NORM)

    def __call__(self, delta: Branch, batch: BoundBatch, shape: StepShape) -> Branch:
        """Takes and returns what is still to be added to the residual."""
        shared, tokens, ids = self._embedding, shape.tokens, batch.buffers.token_ids
        shared.kernels.add_normed(
            shared.residual, delta.values, delta.norm_weight, shared.eps, shared.scratch, tokens
        )
        self._gate(shared.scratch, shared.gates, tokens)
        shared.kernels.gate_layer_input(
            shared.gates, shared.activation, self._layer, ids, shared.inputs, tokens
        )
        self._output(shared.gates, delta.values, tokens)
        return delta._replace(norm_weight=self._norm_weight)
