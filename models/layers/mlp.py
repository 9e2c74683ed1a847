"""The dense SwiGLU MLP."""

from functools import cached_property

from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import Linear
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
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
        self._ungated = buffers.gate_up if isinstance(self._gate_up, Linear) else None
        self._gated = buffers.gated
        self._down = loader.linear("down_proj")

    def __call__(self, normed: Tensor, batch: BoundBatch, out: Tensor, shape: StepShape) -> None:
        if self._ungated is None:
            self._gate_up(normed, self._gated, shape.tokens)
        else:
            self._gate_up(normed, self._ungated, shape.tokens)
            self._kernels.swiglu(self._ungated, self._gated, shape.tokens)
        self._down(self._gated, out, shape.tokens)
