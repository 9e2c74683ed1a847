"""Layers as plain objects: each holds its weights and launches its kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tandem.models.layers.linear import Linear, PackedLinear, Precision
from tandem.models.layers.norm import RMSNorm
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.weight_source import HostWeight, LazyWeight, WeightSource
from tandem.ops.device import Device
from tandem.ops.quant_gemm import QuantWeights
from tandem.ops.tensor import DType, Tensor, size_in_bytes
from tandem.ops.tensor_library import Array


@dataclass(frozen=True)
class LayerLoader:
    """Makes layers from the weights whose names start with `prefix`. Their memory is there at
    once, and their values when the queue's jobs are done."""

    device: Device
    source: WeightSource
    queue: LoadQueue
    precision: Precision = field(default_factory=Precision)
    prefix: str = ""
    linears: list[tuple[Linear, DType]] = field(default_factory=list)  # with its outputs' type
    tower_linears: list[tuple[Linear, DType, int]] = field(
        default_factory=list
    )  # and its most rows

    def under(self, prefix: str) -> "LayerLoader":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def read(self, name: str) -> Array:
        """On the host and at once, for the few weights that are rearranged there."""
        return self.source.weight(self.prefix + name).read(self.device)

    def linear(self, *names: str) -> Linear | PackedLinear:
        """Several projections of the same input become one."""
        if self.precision.dense == 16:
            return self._noted(self.exact(*names), self.device.activations)
        weights = self._packed([self._matrices(names)], self.precision.dense)
        return PackedLinear(self.device.kernels, weights, self._bias(names))

    def exact(self, *names: str) -> Linear:
        """Like `linear`, but never quantized."""
        weight = self.device.matrix(self._joined(self._matrices(names)))
        return Linear(self.device.kernels, weight, self._bias(names))

    def in_two_parts(self, name: str) -> Linear:
        """For float32 outputs from a float32 weight: the outputs of its bfloat16 part, and then
        those of the rest."""
        device, library = self.device, self.device.library
        whole = library.cast(self.read(name), "float32")
        rest = whole - library.cast(library.cast(whole, "bfloat16"), "float32")
        weight = device.matrix(device.from_array(library.concat([whole, rest])))
        return self._noted(Linear(device.kernels, weight, None), "float32")

    def stack(self, arrays: Sequence[Array], bits: int = 16) -> PackedLinear:
        parts = [[HostWeight(whole=tuple(array.shape), array=array)] for array in arrays]
        return PackedLinear(self.device.kernels, self._packed(parts, bits), None)

    def experts(self, numbers: range, *names: str) -> QuantWeights:
        each = [self.under(f"experts.{number}")._matrices(names) for number in numbers]
        return self._packed(each, self.precision.experts)

    def floats(self, name: str, row: int, size: int) -> Tensor:
        """A vector that bfloat16 would be too coarse for."""
        return self.device.from_array(self.read(name).reshape([-1, size])[row], "float32")

    def norm(self, name: str, eps: float) -> RMSNorm:
        return RMSNorm(self.device.kernels, self._joined(self._weights([f"{name}.weight"])), eps)

    def optional(self, *names: str) -> Tensor | None:
        present = self.source.has(self.prefix + names[0])
        return self._joined(self._weights(names)) if present else None

    def _noted(self, linear: Linear, dtype: DType) -> Linear:
        self.linears.append((linear, dtype))
        return linear

    def _joined(self, parts: Sequence[LazyWeight]) -> Tensor:
        whole = self.device.empty(_joined_shape(parts), "bfloat16")
        self.queue.submit(size_in_bytes(whole), partial(_fill, self.device, parts, whole))
        return whole

    def _packed(self, each: Sequence[Sequence[LazyWeight]], bits: int) -> QuantWeights:
        """A matrix is there in bfloat16 only while its job runs."""
        device, shape = self.device, _joined_shape(each[0])
        size = device.kernels.quant_weight_bytes(shape[0], shape[1], bits)
        matrices = QuantWeights(device.allocate_weights(len(each), size), bits)

        def pack(index: int) -> None:
            _fill(device, each[index], plain := device.empty(shape, "bfloat16"))
            device.kernels.quantize_weight(plain, matrices, index)
            device.synchronize()  # before `plain` is freed

        for index in range(len(each)):
            self.queue.submit(2 * math.prod(shape), partial(pack, index))
        return matrices

    def _matrices(self, names: Sequence[str]) -> list[LazyWeight]:
        return self._weights([f"{name}.weight" for name in names])

    def _bias(self, names: Sequence[str]) -> Tensor | None:
        return self.optional(*(f"{name}.bias" for name in names))

    def _weights(self, names: Sequence[str]) -> list[LazyWeight]:
        return [self.source.weight(self.prefix + name) for name in names]


def _joined_shape(parts: Sequence[LazyWeight]) -> tuple[int, ...]:
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


def _fill(device: Device, parts: Sequence[LazyWeight], whole: Tensor) -> None:
    """End to end along the first axis."""
    address = whole.data_ptr()
    for part in parts:
        part.copy_to(device, place := device.kernels.tensor_at(address, part.shape, "bfloat16"))
        address += size_in_bytes(place)
