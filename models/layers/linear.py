"""NEEDS A DOCSTRING."""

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
    """A quantized Linear, or several side by side with a row of input and output for each."""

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
        """Beside experts the other matrices are small, and every token passes them."""
        bits = {None: 16, "wint8": 8, "wint4": 4}[quantization]
        return cls(max(bits, 8) if has_experts else bits, bits)
