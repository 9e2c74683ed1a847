"""Linear layers, in bfloat16 or quantized. Each holds its weights and launches its kernel."""

from dataclasses import dataclass
from functools import cached_property

from tandem.models.layers.norm import run_norm
from tandem.ops.device import Device
from tandem.ops.kernels import Kernels
from tandem.ops.moe import Routing
from tandem.ops.quant_gemm import (
    DeferredMatmul,
    DeferredNorm,
    Fp8Rows,
    GatedActivation,
    QuantWeights,
)
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class Linear:
    kernels: Kernels
    weight: Tensor  # [outputs, inputs], as Device.matrix lays it out
    bias: Tensor | None  # [outputs]

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def takes_folded_norm(self) -> bool:
        """Whether its outputs can be scaled in place of its inputs."""
        return self.bias is None

    def __call__(self, x: Tensor, out: Tensor, tokens: int) -> None:
        self.kernels.matmul(x, self.weight, self.bias, out, tokens)

    def run_or_defer(self, x: Tensor, out: Tensor, tokens: int) -> DeferredMatmul | None:
        if self.bias is None:
            return DeferredMatmul(x, self.weight)
        self(x, out, tokens)
        return None

    def after_norm(self, norm: DeferredNorm, out: Tensor, tokens: int) -> None:
        self(run_norm(self.kernels, norm, tokens), out, tokens)


@dataclass(frozen=True)
class GatedLinear(Linear):
    """A gate and its up projection. It writes their product, as a gated PackedLinear does."""

    activation: GatedActivation
    halves: Tensor  # [tokens, 2 * outputs], scratch

    @property
    def outputs(self) -> int:
        return self.halves.shape[1] // 2

    def __call__(self, x: Tensor, out: Tensor, tokens: int) -> None:
        weight, bias = self.weight, self.bias
        self.kernels.gated_matmul(x, weight, bias, self.activation, self.halves, out, tokens)

    def after_norm(self, norm: DeferredNorm, out: Tensor, tokens: int) -> None:
        if not (self.takes_folded_norm and norm.is_foldable):
            super().after_norm(norm, out, tokens)
            return
        scales = self.kernels.fold_norm(norm, tokens)
        inputs = (norm.out, self.weight, None, self.activation)
        self.kernels.gated_matmul(*inputs, self.halves, out, tokens, scales=scales)


class GemmScratch:
    """Room for a quantized GEMM's inputs once they are reordered or rounded to FP8. All layers
    share it. It grows while they are built, and stays in place once they run."""

    def __init__(self) -> None:
        self.tensor: Tensor | None = None  # [bytes] uint8

    def reserve(self, device: Device, size: int) -> None:
        if size > (0 if self.tensor is None else self.tensor.shape[0]):
            self.tensor = None  # so that the two are never held at once
            self.tensor = device.zeros([size], "uint8")


@dataclass(frozen=True)
class PackedLinear:
    """A Linear in the quantized GEMM's layout, or a stack of them that each take their own row."""

    kernels: Kernels
    weights: QuantWeights
    bias: Tensor | None  # [outputs]
    scratch: GemmScratch
    takes_folded_norm = False

    @cached_property
    def rounds_inputs(self) -> bool:
        return self.weights.shape.format.element == "fp8" and self.kernels.has_fp8_inputs()

    def __call__(self, x: Tensor, out: Tensor, tokens: int) -> None:
        self.kernels.quant_gemm(x, self.weights, self.bias, out, tokens, self.scratch.tensor)

    def run_or_defer(self, x: Tensor, out: Tensor, tokens: int) -> None:
        self(x, out, tokens)

    def after_norm(self, norm: DeferredNorm, out: Tensor, tokens: int) -> None:
        self.kernels.finish_matmul(norm.matmul, norm.delta, tokens)
        norm, scratch = norm._replace(matmul=None), self.scratch.tensor
        self.kernels.norm_quant_gemm(norm, self.weights, self.bias, out, tokens, scratch)


@dataclass(frozen=True)
class ExpertLinear:
    """One projection of all the experts of a layer."""

    kernels: Kernels
    weights: QuantWeights
    bias: Tensor | None  # [experts * outputs]
    scratch: GemmScratch

    def __call__(self, x: Tensor | Fp8Rows, routing: Routing, out: Tensor, tokens: int) -> None:
        is_first = self.weights.shape.is_gated  # of the two projections; its input is the token's
        self.kernels.moe_gemm(
            x,
            self.weights,
            routing,
            out,
            tokens,
            is_first,
            self.scratch.tensor,
            not is_first,
            self.bias,
        )
