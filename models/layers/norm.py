"""RMSNorm, fused with the addition to the residual."""

from dataclasses import dataclass
from typing import NamedTuple

from tandem.ops.kernels import Kernels
from tandem.ops.quant_gemm import DeferredNorm
from tandem.ops.tensor import Tensor


class Branch(NamedTuple):
    """A branch's output, which the next norm adds to the residual."""

    values: Tensor  # [tokens, hidden]
    norm_weight: Tensor | None = None  # of an RMSNorm that they pass first
    scalar: Tensor | None = None  # [1]: with a `norm_weight`, it multiplies the new residual


@dataclass(frozen=True)
class RMSNorm:
    kernels: Kernels
    weight: Tensor  # [hidden]
    eps: float
    offset: float = 0.0  # added to the weight, in float32

    def __call__(self, residual: Tensor, delta: Branch | None, out: Tensor, tokens: int) -> None:
        run_norm(self.kernels, self.defer(residual, delta, out), tokens)

    def defer(self, residual: Tensor, delta: Branch | None, out: Tensor) -> DeferredNorm:
        """For a layer that runs the norm itself, once."""
        values, *rest = delta or (None, None, None)
        return DeferredNorm(residual, values, self.weight, self.eps, out, self.offset, *rest)


def run_norm(kernels: Kernels, norm: DeferredNorm, tokens: int) -> Tensor:
    kernels.rms_norm(*norm[:5], tokens, *norm[5:])
    return norm.out
