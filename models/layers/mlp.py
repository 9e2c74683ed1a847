"""NEEDS A DOCSTRING."""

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


class Swiglu:
    def __init__(self, load: LayerLoader, x: SwigluBuffers) -> None:
        self._kernels = load.device.kernels
        self._x = x
        self._gate_up = load.linear("gate_proj", "up_proj")
        self._down = load.linear("down_proj")

    def __call__(self, normed: Tensor, batch: BoundBatch, out: Tensor, shape: StepShape) -> None:
        self._gate_up(normed, self._x.gate_up, shape.tokens)
        self._kernels.swiglu(self._x.gate_up, self._x.gated, shape.tokens)
        self._down(self._x.gated, out, shape.tokens)
