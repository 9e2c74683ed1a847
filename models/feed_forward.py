"""What follows attention in a layer: a SwiGLU network."""

from dataclasses import dataclass

from tandem.models.architecture import Architecture
from tandem.models.layers import Loader
from tandem.ops.batch import BoundBatch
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
    def __init__(self, load: Loader, x: SwigluBuffers) -> None:
        self._kernels = load.device.kernels
        self._x = x
        self._gate_up = load.linear("gate_proj", "up_proj")
        self._down = load.linear("down_proj")

    def __call__(self, normed: Tensor, batch: BoundBatch, out: Tensor, tokens: int) -> None:
        self._gate_up(normed, self._x.gate_up, tokens)
        self._kernels.swiglu(self._x.gate_up, self._x.gated, tokens)
        self._down(self._x.gated, out, tokens)


class FeedForwards:
    """Makes each layer's network, on buffers that all of them share."""

    def __init__(self, device: Device, architecture: Architecture, tokens: int) -> None:
        self._dense = SwigluBuffers.allocate(device, tokens, architecture.config.intermediate_size)

    def of_layer(self, load: Loader, index: int) -> Swiglu:
        return Swiglu(load, self._dense)
