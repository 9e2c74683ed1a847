"""The dense SwiGLU MLP."""

from functools import cached_property

from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import Linear
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.quant_gemm import DeferredNorm
from tandem.ops.tensor import Tensor


class SwigluBuffers:
    def __init__(self, device: Device, rows: int, size: int) -> None:
        self._device = device
        self.gated = device.zeros([rows, size], device.activations)

    @cached_property
    def gate_up(self) -> Tensor:
        """[rows, 2 * size], allocated for the first layer whose GEMM does not write SwiGLU."""
        rows, size = self.gated.shape
        return self._device.zeros([rows, 2 * size], self._device.activations)


class SwigluMLP:
    def __init__(self, loader: LayerLoader, buffers: SwigluBuffers) -> None:
        self._kernels = loader.device.kernels
        self._gate_up = loader.linear("gate_proj", "up_proj", is_gated=True)
        self._projected = buffers.gate_up if isinstance(self._gate_up, Linear) else buffers.gated
        self._gated = buffers.gated
        self._down = loader.linear("down_proj")

    def __call__(
        self, norm: DeferredNorm, batch: BoundBatch, out: Tensor, shape: StepShape
    ) -> None:
        self._gate_up.after_norm(norm, self._projected, shape.tokens)
        self._finish(out, shape.tokens)

    def run_normed(self, normed: Tensor, out: Tensor, tokens: int) -> None:
        self._gate_up(normed, self._projected, tokens)
        self._finish(out, tokens)

    def _finish(self, out: Tensor, tokens: int) -> None:
        if self._projected is not self._gated:
            self._kernels.swiglu(self._projected, self._gated, tokens)
        self._down(self._gated, out, tokens)
