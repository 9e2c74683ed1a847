"""Linear layers, in bfloat16 or quantized. Each holds its weights and launches its kernel."""

from dataclasses import dataclass

from tandem.core.config import Quantization
from tandem.ops.kernels import Kernels
from tandem.ops.quant_gemm import QuantWeights
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class Linear:
    kernels: Kernels
    weight: Tensor  # [outputs, inputs], as Device.matrix lays it out
    bias: Tensor | None  # [outputs]

    def __call__(self, x: Tensor, out: Tensor, tokens: int) -> None:
        self.kernels.matmul(x, self.weight, self.bias, out, tokens)


@dataclass(frozen=True)
class PackedLinear:
    """A Linear in the quantized GEMM's layout, or a stack of them that each take their own row."""

    kernels: Kernels
    weights: QuantWeights
    bias: Tensor | None  # [outputs]

    def __call__(self, x: Tensor, out: Tensor, tokens: int) -> None:
        self.kernels.quant_gemm(x, self.weights, self.bias, out, tokens)


@dataclass(frozen=True)
class Precision:
    """Bits for each weight of the layers' matrices."""

    dense: int = 16
    experts: int = 16

    @classmethod
    def of(cls, quantization: Quantization | None, has_experts: bool) -> "Precision":
        """An MoE model's dense matrices keep 8 bits: they are small, and every token uses them."""
        bits = {None: 16, "wint8": 8, "wint4": 4}[quantization]
        return cls(max(bits, 8) if has_experts else bits, bits)
