"""Layers as plain objects: each holds its weights and launches its kernel."""

from dataclasses import dataclass, field, replace

from tandem.models.checkpoint import WeightSource
from tandem.ops.device import Device
from tandem.ops.kernels import Kernels
from tandem.ops.libraries import Array
from tandem.ops.tensor import DType, Tensor


@dataclass(frozen=True)
class Linear:
    kernels: Kernels
    weight: Tensor  # [outputs, inputs], as Device.matrix lays it out
    bias: Tensor | None  # [outputs]

    def __call__(self, x: Tensor, out: Tensor, tokens: int) -> None:
        self.kernels.matmul(x, self.weight, self.bias, out, tokens)


@dataclass(frozen=True)
class RMSNorm:
    kernels: Kernels
    weight: Tensor  # [hidden]
    eps: float

    def __call__(self, residual: Tensor, delta: Tensor | None, out: Tensor, tokens: int) -> None:
        self.kernels.rms_norm(residual, delta, self.weight, self.eps, out, tokens)


@dataclass(frozen=True)
class Loader:
    """Makes layers from the weights whose names start with `prefix`."""

    device: Device
    source: WeightSource
    prefix: str = ""
    made: list[tuple[Linear, DType]] = field(default_factory=list)  # with its outputs' type

    def under(self, prefix: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def linear(self, *names: str) -> Linear:
        """Several projections of the same input become one."""
        linear = self.exact(*names)
        self.made.append((linear, self.device.activations))
        return linear

    def exact(self, *names: str) -> Linear:
        """Like `linear`, but never quantized."""
        weight = self.device.matrix(self._join([f"{name}.weight" for name in names]))
        return Linear(self.device.kernels, weight, self.optional(*(f"{n}.bias" for n in names)))

    def norm(self, name: str, eps: float) -> RMSNorm:
        return RMSNorm(self.device.kernels, self.device.wrap(self._join([f"{name}.weight"])), eps)

    def optional(self, *names: str) -> Tensor | None:
        present = self.source.has(self.prefix + names[0])
        return self.device.wrap(self._join(list(names))) if present else None

    def _join(self, names: list[str]) -> Array:
        library = self.device.library
        return library.join([self.source.read(library, self.prefix + name) for name in names])
