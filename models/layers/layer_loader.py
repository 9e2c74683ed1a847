"""Builds layers from a weight source: allocates their weights and queues jobs to fill them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tandem.models.layers.linear import ExpertLinear, GemmScratch, Linear, PackedLinear
from tandem.models.layers.norm import RMSNorm
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.weight_source import HostWeight, LazyWeight, WeightSource
from tandem.models.quantization.rounding import BFLOAT16, Precision, round_matrix
from tandem.ops.device import Device
from tandem.ops.quant_gemm import MatrixShape, QuantFormat, QuantWeights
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
    max_tokens: int = 1  # of a step
    prefix: str = ""
    scratch: GemmScratch = field(default_factory=GemmScratch)
    # For --deterministic's check: each Linear with its output type, and in a tower its max rows.
    linears: list[tuple[Linear, DType]] = field(default_factory=list)
    tower_linears: list[tuple[Linear, DType, int]] = field(default_factory=list)

    def scoped(self, prefix: str) -> "LayerLoader":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def read(self, name: str) -> Array:
        """Reads a weight to the host at once, for the few that are rearranged there."""
        return self.source.weight(self.prefix + name).read(self.device)

    def linear(self, *names: str, is_gated: bool = False) -> Linear | PackedLinear:
        """Fuses several projections of the same input into one layer. If they are a gate and its
        up projection (`is_gated`), a PackedLinear writes their SwiGLU."""
        if self.precision.dense == BFLOAT16:
            return self._record(self.unquantized_linear(*names), self.device.activations)
        weights = self._load_packed([self._matrices(names)], self.precision.dense, is_gated)
        self._reserve_scratch(weights, 1, 1)
        return PackedLinear(self.device.kernels, weights, self._bias(names), self.scratch)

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

    def stacked_linear(self, arrays: Sequence[Array]) -> PackedLinear:
        parts = [[HostWeight(whole=tuple(array.shape), array=array)] for array in arrays]
        weights = self._load_packed(parts, BFLOAT16, is_gated=False)
        self._reserve_scratch(weights, len(arrays), len(arrays))
        return PackedLinear(self.device.kernels, weights, None, self.scratch)

    def experts(
        self, expert_ids: range, top_k: int, *names: str, is_gated: bool = False
    ) -> ExpertLinear:
        matrix_parts = [self.scoped(f"experts.{number}")._matrices(names) for number in expert_ids]
        weights = self._load_packed(matrix_parts, self.precision.experts, is_gated)
        self._reserve_scratch(weights, 1 if is_gated else top_k, top_k)
        return ExpertLinear(self.device.kernels, weights, self.scratch)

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

    def _reserve_scratch(self, weights: QuantWeights, inputs: int, outputs: int) -> None:
        """`inputs` and `outputs` are the rows that a token has."""
        rows = (self.max_tokens * inputs, self.max_tokens * outputs)
        self.scratch.reserve(self.device, self.device.kernels.quant_scratch_bytes(weights, *rows))

    def _load_concatenated(self, parts: Sequence[LazyWeight]) -> Tensor:
        whole = self.device.empty(_concatenated_shape(parts), "bfloat16")
        self.queue.submit(size_in_bytes(whole), partial(_copy_parts, self.device, parts, whole))
        return whole

    def _load_packed(
        self, matrix_parts: Sequence[Sequence[LazyWeight]], format: QuantFormat, is_gated: bool
    ) -> QuantWeights:
        """A matrix takes device memory in bfloat16 only while its job runs."""
        device, shape = self.device, _concatenated_shape(matrix_parts[0])
        own = MatrixShape(format, shape[0], shape[1], is_gated)
        size = device.kernels.quant_weight_bytes(own)
        matrices = QuantWeights(device.allocate_weights(len(matrix_parts), size), own)

        def pack(index: int) -> None:
            _copy_parts(device, matrix_parts[index], unpacked := device.empty(shape, "bfloat16"))
            plain = round_matrix(device, unpacked, format)
            device.kernels.pack_weight(plain, matrices, index)
            device.synchronize()  # before `unpacked` and `plain` are freed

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
