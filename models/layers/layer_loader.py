"""Builds layers from a weight source: allocates their weights and queues jobs to fill them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tandem.models.layers.linear import Linear, PackedLinear, Precision
from tandem.models.layers.norm import RMSNorm
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.weight_source import HostWeight, LazyWeight, WeightSource
from tandem.ops.device import Device
from tandem.ops.quant_gemm import MatrixShape, PlainWeight, QuantFormat, QuantWeights
from tandem.ops.tensor import DType, Tensor, size_in_bytes
from tandem.ops.tensor_library import Array


@dataclass(frozen=True)
class LayerLoader:
    """Builds layers from the weights whose names start with `prefix`. Their memory is allocated
    at once, and holds their values when the queue's jobs are done."""

    device: Device
    source: WeightSource
    queue: LoadQueue
    precision: Precision = field(default_factory=Precision)
    prefix: str = ""
    # For --deterministic's check: each Linear with its output type, and in a tower its max rows.
    linears: list[tuple[Linear, DType]] = field(default_factory=list)
    tower_linears: list[tuple[Linear, DType, int]] = field(default_factory=list)

    def scoped(self, prefix: str) -> "LayerLoader":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def read(self, name: str) -> Array:
        """Reads a weight to the host at once, for the few that are rearranged there."""
        return self.source.weight(self.prefix + name).read(self.device)

    def linear(self, *names: str) -> Linear | PackedLinear:
        """Fuses several projections of the same input into one layer."""
        if self.precision.dense == 16:
            return self._record(self.unquantized_linear(*names), self.device.activations)
        weights = self._load_packed([self._matrices(names)], self.precision.dense)
        return PackedLinear(self.device.kernels, weights, self._bias(names))

    def unquantized_linear(self, *names: str) -> Linear:
        """Like `linear`, but never quantized."""
        weight = self.device.matrix(self._load_concatenated(self._matrices(names)))
        return Linear(self.device.kernels, weight, self._bias(names))

    def float32_linear(self, name: str) -> Linear:
        """Keeps a float32 weight's precision in a bfloat16 matmul. It has twice the outputs: those
        of the rounded weight, then those of the remainder. The caller adds the two halves."""
        device, library = self.device, self.device.library
        whole = library.cast(self.read(name), "float32")
        remainder = whole - library.cast(library.cast(whole, "bfloat16"), "float32")
        weight = device.matrix(device.from_array(library.concat([whole, remainder])))
        return self._record(Linear(device.kernels, weight, None), "float32")

    def stacked_linear(self, arrays: Sequence[Array], bits: int = 16) -> PackedLinear:
        parts = [[HostWeight(whole=tuple(array.shape), array=array)] for array in arrays]
        return PackedLinear(self.device.kernels, self._load_packed(parts, bits), None)

    def experts(self, expert_ids: range, *names: str) -> QuantWeights:
        matrix_parts = [self.scoped(f"experts.{number}")._matrices(names) for number in expert_ids]
        return self._load_packed(matrix_parts, self.precision.experts)

    def float32_vector(self, name: str, row: int, size: int) -> Tensor:
        """One row of a weight, kept in float32 because bfloat16 would be too coarse."""
        return self.device.from_array(self.read(name).reshape([-1, size])[row], "float32")

    def norm(self, name: str, eps: float) -> RMSNorm:
        weight = self._load_concatenated(self._weights([f"{name}.weight"]))
        return RMSNorm(self.device.kernels, weight, eps)

    def optional_weight(self, *names: str) -> Tensor | None:
        present = self.source.has(self.prefix + names[0])
        return self._load_concatenated(self._weights(names)) if present else None

    def _record(self, linear: Linear, dtype: DType) -> Linear:
        self.linears.append((linear, dtype))
        return linear

    def _load_concatenated(self, parts: Sequence[LazyWeight]) -> Tensor:
        whole = self.device.empty(_concatenated_shape(parts), "bfloat16")
        self.queue.submit(size_in_bytes(whole), partial(_copy_parts, self.device, parts, whole))
        return whole

    def _load_packed(self, matrix_parts: Sequence[Sequence[LazyWeight]], bits: int) -> QuantWeights:
        """A matrix takes device memory in bfloat16 only while its job runs."""
        device, shape = self.device, _concatenated_shape(matrix_parts[0])
        own = MatrixShape(QuantFormat("bfloat16"), shape[0], shape[1])
        assert bits == 16
        size = device.kernels.quant_weight_bytes(own)
        matrices = QuantWeights(device.allocate_weights(len(matrix_parts), size), own)

        def pack(index: int) -> None:
            _copy_parts(device, matrix_parts[index], unpacked := device.empty(shape, "bfloat16"))
            device.kernels.pack_weight(PlainWeight(unpacked), matrices, index)
            device.synchronize()  # before `unpacked` is freed

        for index in range(len(matrix_parts)):
            self.queue.submit(2 * math.prod(shape), partial(pack, index))
        return matrices

    def _matrices(self, names: Sequence[str]) -> list[LazyWeight]:
        return self._weights([f"{name}.weight" for name in names])

    def _bias(self, names: Sequence[str]) -> Tensor | None:
        return self.optional_weight(*(f"{name}.bias" for name in names))

    def _weights(self, names: Sequence[str]) -> list[LazyWeight]:
        return [self.source.weight(self.prefix + name) for name in names]


def _concatenated_shape(parts: Sequence[LazyWeight]) -> tuple[int, ...]:
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


def _copy_parts(device: Device, parts: Sequence[LazyWeight], whole: Tensor) -> None:
    """Copies the parts into `whole`, concatenated along the first axis."""
    address = whole.data_ptr()
    for part in parts:
        part.copy_to(device, target := device.kernels.tensor_at(address, part.shape, "bfloat16"))
        address += size_in_bytes(target)
