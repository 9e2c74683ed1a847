"""The dense SwiGLU MLP."""

from dataclasses import dataclass

from tandem.models.layers.layer_loader import LayerLoader
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class SwigluBuffers:
    gate_up: Tensor  # [rows, 2 * size]
    gated: Tensor  # [rows, size]

    @classmethod
    def allocate(cls, device: Device, rows: int, size: int) -> "SwigluBuffers":
        return cls(*(device.zeros([rows, width], device.activations) for width in (2 * size, size)))


class SwigluMLP:
    def __init__(self, loader: LayerLoader, buffers: SwigluBuffers) -> None:
        self._kernels = loader.device.kernels
        self._buffers = buffers
        self._gate_up = loader.linear("gate_proj", "up_proj")
        self._down = loader.linear("down_proj")

    def __call__(self, normed: Tensor, batch: BoundBatch, out: Tensor, shape: StepShape) -> None:
        self._gate_up(normed, self._buffers.gate_up, shape.tokens)
        self._kernels.swiglu(self._buffers.gate_up, self._buffers.gated, shape.tokens)
        self._down(self._buffers.gated, out, shape.tokens)
