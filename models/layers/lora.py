"""Linear layers to which each token's adapter adds its low-rank product."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tandem.models.layers.linear import Linear, PackedLinear
from tandem.models.layers.norm import run_norm
from tandem.models.lora.slot_layout import LoraPart, SlotLayout, round_up
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.lora import SPAN, TILE, AdapterTiles, LoraMemory, LoraParts, max_tiles
from tandem.ops.matmul import NO_SCALES, TokenScales
from tandem.ops.quant_gemm import SWIGLU, DeferredMatmul, DeferredNorm, GatedActivation
from tandem.ops.tensor import Tensor


class LoraState:
    """What all adapted layers share: the slots, and which of them each token of the step uses."""

    memory: LoraMemory  # from `allocate` on

    def __init__(self, device: Device, slots: int, max_rank: int, rows: int, tokens: int) -> None:
        self.layout = SlotLayout()
        self.is_active = False  # whether the step that is being launched may have any adapter
        self._device = device
        self._slots, self._max_rank = slots, round_up(max_rank, TILE)
        self._spans = 1  # the most that any layer's parts have together
        tiles = max_tiles(tokens, slots)
        shapes = [tiles], [tiles, TILE], [2 * rows]
        self._tiles = AdapterTiles(*(device.zeros(shape, "int32") for shape in shapes))

    def add_parts(self, parts: Sequence[LoraPart]) -> LoraParts:
        columns = np.array([(p.first_input, p.inputs, p.first_output, p.outputs) for p in parts])
        _, inputs, _, outputs = columns.max(axis=0).tolist()
        first_entry, has_whole_vecs = len(self.layout.parts), not (columns[:, 2:] % 8).any()
        self.layout.parts += parts
        self._spans = max(self._spans, len(parts) * -(-inputs // SPAN))
        table = self._device.put(columns.astype(np.int32))
        return LoraParts(table, first_entry, inputs, outputs, has_whole_vecs)

    def allocate(self) -> Tensor:
        """Call it once all layers are built. Returns the slots."""
        device, places = self._device, self._tiles.tokens.numel()
        slots = device.allocate_weights(self._slots, self.layout.slot_bytes(self._max_rank))
        partials = device.zeros([places * self._spans * self._max_rank], "float32")
        self.memory = LoraMemory(slots, self._max_rank, partials)
        return slots

    def begin_step(self, batch: BoundBatch, shape: StepShape) -> None:
        """Comes after `pack`."""
        self.is_active = shape.has_adapters
        if self.is_active:
            sizes = (self._slots, shape.entries, shape.tokens)
            self._device.kernels.group_by_adapter(batch, self._tiles, *sizes)

    def add(
        self,
        parts: LoraParts,
        x: Tensor,
        out: Tensor,
        tokens: int,
        gated: Tensor | None = None,
        activation: GatedActivation = SWIGLU,
        scales: TokenScales = NO_SCALES,
    ) -> None:
        if self.is_active:
            arguments = (self._tiles, self.memory, parts, x, out, tokens, gated, activation)
            self._device.kernels.add_lora(*arguments, scales)


@dataclass(frozen=True)
class LoraLinear:
    """The base runs as it would alone, so no row's bits depend on whether others have adapters."""

    base: Linear | PackedLinear
    state: LoraState
    parts: LoraParts

    @property
    def takes_folded_norm(self) -> bool:
        return self.base.takes_folded_norm

    def __call__(self, x: Tensor, out: Tensor, tokens: int) -> None:
        self.base(x, out, tokens)
        self.state.add(self.parts, x, out, tokens)

    def run_or_defer(self, x: Tensor, out: Tensor, tokens: int) -> DeferredMatmul | None:
        if not self.state.is_active:
            return self.base.run_or_defer(x, out, tokens)
        self(x, out, tokens)
        return None

    def after_norm(self, norm: DeferredNorm, out: Tensor, tokens: int) -> None:
        self.base.after_norm(norm, out, tokens)
        self.state.add(self.parts, self.normed(norm, tokens), out, tokens)

    def normed(self, norm: DeferredNorm, tokens: int) -> Tensor:
        """The output of a norm that the base has taken over, and may have left unwritten."""
        if self.state.is_active and isinstance(self.base, PackedLinear) and self.base.rounds_inputs:
            again = norm._replace(delta=None, delta_weight=None, scalar=None, matmul=None)
            run_norm(self.base.kernels, again, tokens)
        return norm.out


@dataclass(frozen=True)
class GatedLoraLinear:
    """A gate and its up projection. Their activation has to wait for the adapters."""

    both: LoraLinear
    fused: Linear | None  # the same weights as a GatedLinear, for steps without adapters
    activation: GatedActivation
    halves: Tensor  # [tokens, 2 * outputs], scratch

    def __call__(self, x: Tensor, out: Tensor, tokens: int) -> None:
        if self.fused and not self.both.state.is_active:
            self.fused(x, out, tokens)
        else:
            self.both.base(x, self.halves, tokens)
            self._activate(x, out, tokens)

    def after_norm(self, norm: DeferredNorm, out: Tensor, tokens: int) -> None:
        if self.fused and not self.both.state.is_active:
            self.fused.after_norm(norm, out, tokens)
        elif self.both.takes_folded_norm and norm.is_foldable:
            scales = self.both.base.kernels.fold_norm(norm, tokens)
            self.both.base(norm.out, self.halves, tokens)
            self._activate(norm.out, out, tokens, scales)
        else:
            self.both.base.after_norm(norm, self.halves, tokens)
            self._activate(self.both.normed(norm, tokens), out, tokens)

    def _activate(
        self, x: Tensor, out: Tensor, tokens: int, scales: TokenScales = NO_SCALES
    ) -> None:
        both = self.both
        if both.state.is_active:
            both.state.add(both.parts, x, self.halves, tokens, out, self.activation, scales)
        else:
            both.base.kernels.swiglu(self.halves, out, tokens, self.activation, scales)
