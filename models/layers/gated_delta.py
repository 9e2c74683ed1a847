"""The gated delta rule (Gated DeltaNet): linear attention with a state of fixed size."""

from dataclasses import dataclass

from tandem.models.layers.layer_loader import LayerLoader, Projection
from tandem.models.layers.norm import run_norm
from tandem.models.loader.weight_source import QuantizedWeight
from tandem.models.quantization.rounding import BFLOAT16
from tandem.models.specs.gated_delta import GatedDeltaSpec
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.gated_delta import GatedDeltaWeights, scratch_bytes
from tandem.ops.layer_cache import StateCache
from tandem.ops.quant_gemm import DeferredNorm
from tandem.ops.tensor import Tensor

_WIDE = ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z")
_GATES = ("in_proj_b", "in_proj_a")


@dataclass(frozen=True)
class GatedDeltaBuffers:
    """The activation buffers, which all layers share."""

    spec: GatedDeltaSpec
    projected: Tensor  # [tokens, q + k + v + z + b + a]
    without_gates: Tensor  # [tokens, q + k + v + z], in the same memory
    gates: Tensor  # [tokens, b + a] float32
    mixed: Tensor  # [tokens, value_heads * value_size]
    scratch: Tensor | None  # [bytes] uint8, on a GPU

    @classmethod
    def allocate(cls, device: Device, spec: GatedDeltaSpec, tokens: int) -> "GatedDeltaBuffers":
        width, gates = sum(spec.projections.values()), 2 * spec.value_heads
        projected = device.zeros([tokens, width], device.activations)
        scratch = scratch_bytes(spec.key_heads, spec.value_heads, spec.key_size, tokens)
        return cls(
            spec,
            projected,
            without_gates=device.kernels.view(projected.data_ptr(), [tokens, width - gates]),
            gates=device.zeros([tokens, gates], "float32"),
            mixed=device.zeros([tokens, spec.projections["v"]], device.activations),
            scratch=device.zeros([scratch], "uint8") if device.name == "cuda" else None,
        )

    def build_layer(self, loader: LayerLoader, first_key: int) -> "GatedDelta":
        if first_key:
            raise ValueError("a recurrent layer cannot leave out the first position")
        return GatedDelta(loader, self)


class GatedDelta:
    def __init__(self, loader: LayerLoader, buffers: GatedDeltaBuffers) -> None:
        spec = buffers.spec
        self._kernels = loader.device.kernels
        self._buffers = buffers
        self._gates: Projection | None = None
        if _can_fuse_gates(loader, spec):
            self._input, self._projected = loader.linear(*_WIDE, *_GATES), buffers.projected
        else:
            self._input, self._projected = loader.linear(*_WIDE), buffers.without_gates
            loader.linears.append((gates := loader.unquantized_linear(*_GATES), "float32"))
            self._gates = loader.adapted(gates, *_GATES)
        self._weights = GatedDeltaWeights(
            conv=loader.weight(*(f"conv1d_{part}.weight" for part in "qkv")),
            a_log=loader.float32_vector("A_log", 0, spec.value_heads),
            dt_bias=loader.float32_vector("dt_bias", 0, spec.value_heads),
            norm=loader.float32_vector("norm.weight", 0, spec.value_size),
            eps=spec.eps,
        )
        self._output = loader.linear(spec.output)

    def fill_cache(
        self, norm: DeferredNorm, batch: BoundBatch, cache: StateCache, tokens: int
    ) -> None:
        """Only projects. The state advances in `attend`, along with the outputs."""
        if self._gates is None:
            self._input.after_norm(norm, self._projected, tokens)
            return
        normed = run_norm(self._kernels, norm, tokens)
        self._gates(normed, self._buffers.gates, tokens)
        self._input(normed, self._projected, tokens)

    def attend(self, batch: BoundBatch, cache: StateCache, shape: StepShape, out: Tensor) -> None:
        buffers = self._buffers
        inputs = (self._projected, buffers.gates if self._gates else None)
        self._kernels.gated_delta(
            batch, *inputs, self._weights, cache, buffers.mixed, shape, buffers.scratch
        )
        self._output(buffers.mixed, out, shape.tokens)


def _can_fuse_gates(loader: LayerLoader, spec: GatedDeltaSpec) -> bool:
    """b and a are never quantized, and must leave each token's row a multiple of 16 bytes."""
    weights = [loader.source.weight(f"{loader.prefix}{name}.weight") for name in _WIDE]
    is_quantized = any(isinstance(weight, QuantizedWeight) for weight in weights)
    return loader.precision.dense == BFLOAT16 and not is_quantized and spec.value_heads % 4 == 0
