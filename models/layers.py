"""Layers as plain objects: each holds its weights and launches its kernel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tandem.core.config import Quantization
from tandem.models.checkpoint import WeightSource
from tandem.ops.device import Device
from tandem.ops.experts import Matrices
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
class Packed:
    """A quantized Linear, or several side by side with a row of input and output for each."""

    kernels: Kernels
    weights: Matrices
    bias: Tensor | None  # [outputs]

    def __call__(self, x: Tensor, out: Tensor, tokens: int) -> None:
        self.kernels.multiply_packed(x, self.weights, self.bias, out, tokens)


@dataclass(frozen=True)
class Precision:
    """Bits for each weight of the layers' matrices."""

    dense: int = 16
    experts: int = 16

    @classmethod
    def of(cls, quantization: Quantization | None, has_experts: bool) -> "Precision":
        """Beside experts the other matrices are small, and every token passes them."""
        bits = {None: 16, "wint8": 8, "wint4": 4}[quantization]
        return cls(max(bits, 8) if has_experts else bits, bits)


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
    precision: Precision = field(default_factory=Precision)
    prefix: str = ""
    made: list[tuple[Linear, DType]] = field(default_factory=list)  # with its outputs' type
    in_tower: list[tuple[Linear, DType, int]] = field(default_factory=list)  # and its most rows

    def under(self, prefix: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def linear(self, *names: str) -> Linear | Packed:
        """Several projections of the same input become one."""
        if self.precision.dense == 16:
            return self._noted(self.exact(*names), self.device.activations)
        weights = self._pack([self._weight(names)], 1, self.precision.dense)
        return Packed(self.device.kernels, weights, self._bias(names))

    def exact(self, *names: str) -> Linear:
        """Like `linear`, but never quantized."""
        weight = self.device.matrix(self._weight(names))
        return Linear(self.device.kernels, weight, self._bias(names))

    def in_two_parts(self, name: str) -> Linear:
        """For float32 outputs from a float32 weight: the outputs of its bfloat16 part, and then
        those of the rest."""
        library = self.device.library
        whole = library.join([self._read(name)], "float32")
        rest = whole - library.join([library.join([whole])], "float32")
        weight = self.device.matrix(library.join([whole, rest]))
        return self._noted(Linear(self.device.kernels, weight, None), "float32")

    def stack(self, arrays: Sequence[Array], bits: int = 16) -> Packed:
        joined = (self.device.library.join([array]) for array in arrays)
        return Packed(self.device.kernels, self._pack(joined, len(arrays), bits), None)

    def experts(self, numbers: range, *names: str) -> Matrices:
        weights = (self.under(f"experts.{e}")._weight(names) for e in numbers)
        return self._pack(weights, len(numbers), self.precision.experts)

    def floats(self, name: str, row: int, size: int) -> Tensor:
        """A vector that bfloat16 would be too coarse for."""
        array = self._read(name).reshape([-1, size])[row]
        return self.device.wrap(self.device.library.join([array], "float32"))

    def norm(self, name: str, eps: float) -> RMSNorm:
        return RMSNorm(self.device.kernels, self.device.wrap(self._join([f"{name}.weight"])), eps)

    def optional(self, *names: str) -> Tensor | None:
        present = self.source.has(self.prefix + names[0])
        return self.device.wrap(self._join(list(names))) if present else None

    def _noted(self, linear: Linear, dtype: DType) -> Linear:
        self.made.append((linear, dtype))
        return linear

    def _pack(self, arrays: Iterable[Array], count: int, bits: int) -> Matrices:
        """Holds one of the arrays at a time."""
        device, matrices = self.device, None
        for index, array in enumerate(arrays):
            size = device.kernels.packed_bytes(array.shape[0], array.shape[1], bits)
            matrices = matrices or Matrices(device.room_for_weights(count, size), bits)
            device.kernels.pack_matrix(device.wrap(array), matrices, index)
            device.synchronize()  # before the library takes the array's memory back
        assert matrices
        return matrices

    def _weight(self, names: Sequence[str]) -> Array:
        return self._join([f"{name}.weight" for name in names])

    def _bias(self, names: Sequence[str]) -> Tensor | None:
        return self.optional(*(f"{name}.bias" for name in names))

    def _join(self, names: list[str]) -> Array:
        return self.device.library.join([self._read(name) for name in names])

    def _read(self, name: str) -> Array:
        return self.source.read(self.device.library, self.prefix + name)
