"""The ops of csrc/eagle3.h."""

from tandem.ops.call_recorder import CallRecorder
from tandem.ops.tensor import Tensor


class Eagle3Kernels:
    """The ops of `Kernels` for an EAGLE-3 head."""

    _c: CallRecorder

    def capture_residual(
        self,
        residual: Tensor,
        weight: Tensor | None,
        eps: float,
        out: Tensor,  # [tokens, parts * hidden]
        part: int,
        tokens: int,
    ) -> None:
        """That part of out = the residual, or with a weight its RMSNorm."""
        self._c.capture_residual(residual, weight, eps, out, part, tokens)

    def eagle3_inputs(
        self,
        residual: Tensor,
        previous: Tensor,
        weights: tuple[Tensor, Tensor],
        eps: float,
        norm_before_residual: bool,
        out: Tensor,
        tokens: int,
    ) -> None:
        """out = the RMSNorms of `residual` and `previous`, side by side. Then residual = previous,
        or with `norm_before_residual` its norm."""
        self._c.eagle3_inputs(residual, previous, *weights, eps, norm_before_residual, out, tokens)
