"""Builds layers from a weight source: allocates their weights and queues jobs to fill them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

from tandem.models.expert_placement import ExpertPlacement
from tandem.models.layers.linear import ExpertLinear, GatedLinear, GemmScratch, Linear, PackedLinear
from tandem.models.layers.lora import GatedLoraLinear, LoraLinear, LoraState
from tandem.models.layers.norm import RMSNorm
from tandem.models.layers.weight_packing import (
    Matrices,
    concatenated_shape,
    copy_parts,
    pack_rounded,
    pack_stacks,
    pack_stored,
    stored_layout,
)
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.weight_source import (
    DerivedWeight,
    LazyWeight,
    QuantizedWeight,
    WeightSource,
)
from tandem.models.lora.slot_layout import LoraPart
from tandem.models.quantization.importance import (
    BranchInputs,
    ColumnSquares,
    InputSizes,
    NormedInputs,
)
from tandem.models.quantization.rounding import BFLOAT16, Precision, format_for
from tandem.ops.device import Device
from tandem.ops.quant_gemm import GatedActivation, QuantFormat, QuantWeights
from tandem.ops.tensor import DType, Tensor
from tandem.ops.tensor_library import Array

Projection = Linear | PackedLinear | LoraLinear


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
    normed_inputs: NormedInputs | None = None  # see `after_norm`
    value_squares: dict[str, ColumnSquares] = field(default_factory=dict)  # by v_proj's name
    scratch: GemmScratch = field(default_factory=GemmScratch)
    # For --deterministic's check: each Linear with its output type, and in a tower its max rows.
    linears: list[tuple[Linear, DType]] = field(default_factory=list)
    tower_linears: list[tuple[Linear, DType, int]] = field(default_factory=list)
    # Modules that are stored quantized but held in bfloat16, for lack of a format that their fused
    # projections or experts have in common.
    dequantized: list[str] = field(default_factory=list)
    placement: ExpertPlacement | None = None  # under expert parallelism
    lora: LoraState | None = None  # if adapters apply to these layers

    def scoped(self, prefix: str) -> "LayerLoader":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def unrounded(self) -> "LayerLoader":
        """For matrices that --quantization and adapters leave as they are."""
        return replace(self, precision=Precision(), lora=None)

    def after_norm(self, name: str, offset: float = 0.0) -> "LayerLoader":
        """For the branch of a decoder layer that reads this norm. It matters only to rounding,
        which does without the estimate in a layer that has no value projection."""
        values = f"{self.prefix}self_attn.v_proj.weight"
        if self.precision.dense == BFLOAT16 or not self.source.has(values):
            return self
        norm = self.source.weight(f"{self.prefix}{name}.weight")
        if offset:
            norm = DerivedWeight(
                whole=norm.shape, compute=lambda: self.read_float32(f"{name}.weight") + offset
            )
        whole = replace(self.source.weight(values), span=None)
        squares = self.value_squares.setdefault(values, ColumnSquares(whole))
        return replace(self, normed_inputs=NormedInputs(norm, squares))

    def shape(self, name: str) -> tuple[int, ...]:
        return self.source.weight(self.prefix + name).shape

    def read(self, name: str) -> Array:
        """Reads a weight to the host, for the few that are rearranged there. Call it in a job."""
        return self.source.weight(self.prefix + name).read(self.device)

    def read_float32(self, name: str) -> Array:
        return self.device.library.cast(self.read(name), "float32")

    def linear(self, *names: str) -> Projection:
        """Fuses several projections of the same input into one layer."""
        return self.adapted(self._base_linear(names), *names)

    def gated_linear(
        self, gate: str, up: str, gating: GatedActivation, halves: Callable[[], Tensor]
    ) -> Linear | PackedLinear | GatedLoraLinear:
        """It writes their product under the `gating`. It may need `halves` as scratch."""
        base, fused = self._base_linear((gate, up), None if self.lora else gating), None
        if isinstance(base, Linear):
            gated = GatedLinear(base.kernels, base.weight, base.bias, gating, halves())
            fused = self._record(gated, self.device.activations)
        if isinstance(both := self.adapted(base, gate, up), LoraLinear):
            return GatedLoraLinear(both, fused, gating, halves())
        return fused or base

    def adapted(self, base: Linear | PackedLinear, *names: str) -> Projection:
        """`base` fuses these projections."""
        if not self.lora:
            return base
        shapes = [self.shape(f"{name}.weight") for name in names]
        starts = accumulate((rows for rows, _ in shapes), initial=0)
        parts = [
            LoraPart(f"{self.prefix}{name}.weight", shape, range(shape[0]), first_output=start)
            for name, shape, start in zip(names, shapes, starts, strict=False)
        ]
        return LoraLinear(base, self.lora, self.lora.add_parts(parts))

    def unquantized_linear(self, *names: str) -> Linear:
        """Like `linear`, but never quantized or adapted."""
        return Linear(self.device.kernels, self.matrix(*self._matrices(names)), self._bias(names))

    def matrix(self, *parts: LazyWeight) -> Tensor:
        """In bfloat16, and laid out for `matmul`."""
        device, shape = self.device, concatenated_shape(parts)
        matrix = self.queue.track(device.empty_matrix(shape))
        job = partial(device.fill_matrix, matrix, shape, partial(copy_parts, device, parts))
        self.queue.submit(sum(part.stored_bytes for part in parts), job)
        return matrix

    def float32_linear(self, *names: str, outputs: int, scale: float = 1.0) -> Linear:
        """Keeps float32 weights' precision in a bfloat16 matmul. Each has twice its outputs: those
        of the rounded weight, then those of the remainder, which the caller adds. Zeros fill the
        rest of the `outputs`."""
        library, inputs = self.device.library, self.shape(names[0])[1]

        def compute() -> Array:
            parts = []
            for name in names:
                whole = self.read_float32(name) * scale
                parts += [whole, whole - library.cast(library.cast(whole, "bfloat16"), "float32")]
            if spare := outputs - sum(part.shape[0] for part in parts):
                parts.append(library.zeros([spare, inputs], "float32"))
            return library.concat(parts)

        weight = self.matrix(DerivedWeight(whole=(outputs, inputs), compute=compute))
        return self._record(Linear(self.device.kernels, weight, None), "float32")

    def stacked_linears(
        self,
        count: int,
        shapes: Sequence[tuple[int, int]],
        compute: Callable[[], Sequence[Sequence[Array]]],
    ) -> list[PackedLinear]:
        """`compute` gives `count` matrices of each shape."""
        stacks = pack_stacks(self.device, self.queue, count, shapes, compute)
        for weights in stacks:
            self._reserve_scratch(weights, count, count)
        return [PackedLinear(self.device.kernels, each, None, self.scratch) for each in stacks]

    def experts(
        self,
        expert_ids: Sequence[int],
        top_k: int,
        *names: str,
        gating: GatedActivation | None = None,
        held: Sequence[int] | None = None,  # indices of the only ones to load
    ) -> ExpertLinear:
        """All the experts decide the format, so that an expert gives the same bits on any rank."""
        is_gated, held = bool(gating), held or range(len(expert_ids))
        matrices = [self.scoped(f"experts.{number}")._matrices(names) for number in expert_ids]
        weights = self._pack_quantized(matrices, self.precision.experts, is_gated, "experts", held)
        own = [matrices[index] for index in held]
        weights = weights or pack_rounded(self.device, self.queue, own, BFLOAT16, is_gated)
        weights = replace(weights, activation=gating) if gating else weights
        self._reserve_scratch(weights, 1 if is_gated else top_k, top_k)
        bias = self._bias(
            [f"experts.{expert_ids[index]}.{name}" for index in held for name in names]
        )
        return ExpertLinear(self.device.kernels, weights, bias, self.scratch)

    def float32_vector(self, name: str, row: int, size: int) -> Tensor:
        """One row of a weight, kept in float32 because bfloat16 would be too coarse."""
        return self.vector(size, "float32", lambda: self.read(name).reshape([-1, size])[row])

    def vector(self, size: int, dtype: DType, compute: Callable[[], Array]) -> Tensor:
        device = self.device
        vector = self.queue.track(device.empty_weight([size], dtype))
        self.queue.submit(
            0, lambda: device.copy_array(device.library.cast(compute(), dtype), vector)
        )
        return vector

    def norm(self, name: str, eps: float, offset: float = 0.0) -> RMSNorm:
        return RMSNorm(self.device.kernels, self.weight(f"{name}.weight"), eps, offset)

    def weight(self, *names: str) -> Tensor:
        """In bfloat16, and end to end if there are several."""
        return self._load_concatenated(self._weights(names))

    def optional_weight(self, *names: str) -> Tensor | None:
        return self.weight(*names) if self.source.has(self.prefix + names[0]) else None

    def _base_linear(
        self, names: Sequence[str], gating: GatedActivation | None = None
    ) -> Linear | PackedLinear:
        """Only a PackedLinear applies the `gating` itself."""
        matrices = [self._matrices(names)]
        weights = self._pack_quantized(matrices, self.precision.dense, bool(gating), names[0])
        if weights is None:
            return self._record(self.unquantized_linear(*names), self.device.activations)
        weights = replace(weights, activation=gating) if gating else weights
        self._reserve_scratch(weights, 1, 1)
        return PackedLinear(self.device.kernels, weights, self._bias(names), self.scratch)

    def _record(self, linear: Linear, dtype: DType) -> Linear:
        self.linears.append((linear, dtype))
        return linear

    def _reserve_scratch(self, weights: QuantWeights, inputs: int, outputs: int) -> None:
        """`inputs` and `outputs` are the rows that a token has."""
        rows = (self.max_tokens * inputs, self.max_tokens * outputs)
        self.scratch.reserve(self.device, self.device.kernels.quant_scratch_bytes(weights, *rows))

    def _load_concatenated(self, parts: Sequence[LazyWeight]) -> Tensor:
        whole = self.queue.track(self.device.empty_weight(concatenated_shape(parts), "bfloat16"))
        size = sum(part.stored_bytes for part in parts)
        self.queue.submit(size, partial(copy_parts, self.device, parts, whole))
        return whole

    def _pack_quantized(
        self,
        matrices: Matrices,
        rounded: QuantFormat,
        is_gated: bool,
        name: str,
        held: Sequence[int] = (0,),
    ) -> QuantWeights | None:
        """The `held` ones, in the format that all are stored in, or else `rounded`. None for
        bfloat16."""
        own = [matrices[index] for index in held]
        if layout := stored_layout(matrices):
            if layout.orders is not None:
                layout = replace(layout, orders=layout.orders[list(held)])
            return pack_stored(self.device, self.queue, own, layout, is_gated)
        if rounded != BFLOAT16:
            inputs = self._inputs(name)
            format = format_for(rounded, inputs)
            return pack_rounded(self.device, self.queue, own, format, is_gated, inputs)
        if any(isinstance(part, QuantizedWeight) for parts in matrices for part in parts):
            self.dequantized.append(self.prefix + name)
        return None

    def _inputs(self, name: str) -> InputSizes | None:
        """What is known of the inputs of the matrix that starts with this projection."""
        if name in ("o_proj", "out_proj", "down_proj"):
            return BranchInputs()
        return self.normed_inputs if name in ("q_proj", "gate_proj") else None

    def _matrices(self, names: Sequence[str]) -> list[LazyWeight]:
        return self._weights([f"{name}.weight" for name in names])

    def _bias(self, names: Sequence[str]) -> Tensor | None:
        return self.optional_weight(*(f"{name}.bias" for name in names))

    def _weights(self, names: Sequence[str]) -> list[LazyWeight]:
        return [self.source.weight(self.prefix + name) for name in names]
