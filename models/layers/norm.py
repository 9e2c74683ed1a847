"""RMSNorm, fused with the addition to the residual."""

from dataclasses import dataclass

from tandem.ops.kernels import Kernels
from tandem.ops.quant_gemm import DeferredNorm
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class RMSNorm:
    kernels: Kernels
    weight: Tensor  # [hidden]
    eps: float

    def __call__(self, residual: Tensor, delta: Tensor | None, out: Tensor, tokens: int) -> None:
        self.kernels.rms_norm(residual, delta, self.weight, self.eps, out, tokens)

    def defer(self, residual: Tensor, delta: Tensor | None, out: Tensor) -> DeferredNorm:
        """For a layer that runs the norm itself, once."""
        return DeferredNorm(residual, delta, self.weight, self.eps, out)


def run_norm(kernels: Kernels, norm: DeferredNorm, tokens: int) -> Tensor:
    kernels.rms_norm(*norm, tokens)
    return norm.out
