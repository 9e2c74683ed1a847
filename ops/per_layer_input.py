"""The ops of csrc/per_layer_input.h."""

from typing import NamedTuple

from tandem.ops.call_recorder import CallRecorder
from tandem.ops.quant_gemm import GatedActivation
from tandem.ops.tensor import Tensor


class LayerInputs(NamedTuple):
    """What the tokens' inputs for all layers are made of."""

    table: Tensor  # [vocab, layers * size] bfloat16
    table_scale: float
    projected: Tensor  # [tokens, layers * size], from the tokens' embeddings
    norm: Tensor  # [size], the weight of an RMSNorm on a layer's part of `projected`
    eps: float


class PerLayerInputKernels:
    """The ops of `Kernels` for per-layer embeddings."""

    _c: CallRecorder

    def add_normed(
        self,
        residual: Tensor,
        delta: Tensor | None,
        weight: Tensor | None,
        eps: float,
        out: Tensor,
        tokens: int,
    ) -> None:
        """residual += norm(delta) * weight, if there is a delta; out = residual."""
        self._c.add_normed(residual, delta, weight, eps, out, tokens)

    def gate_layer_input(
        self,
        gates: Tensor,
        activation: GatedActivation,
        layer: int,
        ids: Tensor,
        inputs: LayerInputs,
        tokens: int,
    ) -> None:
        """gates = activation(gates) * (norm(projected) + table[ids] * table_scale) / sqrt(2), from
        the layer's part of each."""
        self._c.gate_layer_input(gates, activation.as_bytes, layer, ids, *inputs, tokens)
