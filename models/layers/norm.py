"""RMSNorm, fused with the addition to the residual."""

from dataclasses import dataclass
from typing import NamedTuple

from tandem.ops.kernels import Kernels
from tandem.ops.quant_gemm import DeferredMatmul, DeferredNorm
from tandem.ops.tensor import Tensor


class Branch(NamedTuple):
    """A branch's output, which the next norm adds to the residual."""

    values: Tensor  # [tokens, hidden]
    norm_weight: Tensor | None = None  # of an RMSNorm that they pass first
    scalar: Tensor | None = None  # [1]: with a `norm_weight`, it multiplies the new residual
    matmul: DeferredMatmul | None = None  # which has yet to write the `values`


@dataclass(frozen=True)
class RMSNorm:
    kernels: Kernels
    weight: Tensor  # [hidden]
    eps: float
    offset: float = 0.0  # added to the weight, in float32

    def __call__(self, residual: Tensor, delta: Branch | None, out: Tensor, tokens: int) -> None:
        run_norm(self.kernels, self.defer(residual, delta, out), tokens)

    def defer(
        self, residual: Tensor, delta: Branch | None, out: Tensor, squares: Tensor | None = None
    ) -> DeferredNorm:
        """For a layer that runs the norm itself, once. With `squares`, it may fold it."""
        values, weight, scalar, matmul = delta or (None, None, None, None)
        own = (self.weight, self.eps, out, self.offset)
        return DeferredNorm(residual, values, *own, weight, scalar, matmul, squares)


def run_norm(kernels: Kernels, norm: DeferredNorm, tokens: int) -> Tensor:
    kernels.finish_matmul(norm.matmul, norm.delta, tokens)
    kernels.rms_norm(*norm[:5], tokens, *norm[5:8])
    return norm.out
