"""The dense gated MLP: SwiGLU, or one of its variants."""

from functools import cached_property

from tandem.models.layers.layer_loader import LayerLoader
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.quant_gemm import DeferredMatmul, DeferredNorm, GatedActivation
from tandem.ops.tensor import Tensor


class MLPBuffers:
    def __init__(self, device: Device, rows: int, size: int, activation: GatedActivation) -> None:
        self.activation = activation
        self._device = device
        self.gated = device.zeros([rows, size], device.activations)

    @cached_property
    def gate_up(self) -> Tensor:
        """[rows, 2 * size], allocated for the first layer that needs it."""
        rows, size = self.gated.shape
        return self._device.zeros([rows, 2 * size], self._device.activations)


class GatedMLP:
    def __init__(self, loader: LayerLoader, buffers: MLPBuffers) -> None:
        self._kernels = loader.device.kernels
        self._gate_up = loader.gated_linear(
            "gate_proj", "up_proj", buffers.activation, lambda: buffers.gate_up
        )
        self._gated = buffers.gated
        self._down = loader.linear("down_proj")

    def __call__(
        self, norm: DeferredNorm, batch: BoundBatch, out: Tensor, shape: StepShape
    ) -> DeferredMatmul | None:
        self._gate_up.after_norm(norm, self._gated, shape.tokens)
        if not self._kernels.group:
            return self._down.run_or_defer(self._gated, out, shape.tokens)
        self._down(self._gated, out, shape.tokens)
        self._kernels.all_reduce(out, shape.tokens)
        return None

    def run_normed(self, normed: Tensor, out: Tensor, tokens: int) -> None:
        """Writes only this rank's share of the output."""
        self._gate_up(normed, self._gated, tokens)
        self._down(self._gated, out, tokens)
