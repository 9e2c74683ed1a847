"""The ops of csrc/quant_gemm.h: weight-only quantization, and matmul with its weights."""

from dataclasses import dataclass

from tandem.ops.call_recorder import CallRecorder
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class QuantWeights:
    """One or more weights of one shape, in the back end's own layout."""

    data: Tensor  # [count, bytes] uint8
    bits: int  # 16 for bfloat16; with 8 or 4, every 64 inputs of an output share a scale


class QuantGemmKernels:
    """The quantized matmul of `Kernels`."""

    _c: CallRecorder
    _workspace: tuple[Tensor, bool]

    def quant_weight_bytes(self, outputs: int, inputs: int, bits: int) -> int:
        return self._c.quant_weight_bytes(outputs, inputs, bits)

    def quantize_weight(self, plain: Tensor, weights: QuantWeights, index: int) -> None:
        """Quantizes [outputs, inputs] bfloat16 into matrix `index`, which must hold zeros."""
        self._c.quantize_weight(plain, weights.bits, weights.data, index)

    def quant_gemm(
        self, x: Tensor, weights: QuantWeights, bias: Tensor | None, out: Tensor, tokens: int
    ) -> None:
        """Like `matmul`. With n matrices, a token has n rows of x and of out, one for each."""
        self._c.quant_gemm(
            x, weights.data, weights.bits, bias, out, tokens, None, None, 0, 1, *self._workspace
        )
