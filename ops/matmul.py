"""The ops of csrc/bind_matmul.h: the matmul in bfloat16, and those that may take it over."""

from typing import NamedTuple

from tandem.ops.call_recorder import CallRecorder
from tandem.ops.quant_gemm import SWIGLU, DeferredMatmul, DeferredNorm, GatedActivation
from tandem.ops.tensor import Tensor

SQUARES_COLUMNS = 64  # kSquaresColumns


class TokenScales(NamedTuple):
    """What a folded norm leaves to the op after the next matmul."""

    squares: Tensor | None = None  # [tokens, groups of SQUARES_COLUMNS] float32; None for no scales
    width: int = 0
    eps: float = 0.0


NO_SCALES = TokenScales()


class MatmulKernels:
    """The matmul ops of `Kernels`."""

    _c: CallRecorder
    _workspace: tuple[Tensor, bool]

    def matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, tokens: int
    ) -> None:
        """out = x @ weight.T + bias. `weight` comes from Device.matrix; `out` may be float32."""
        self._c.matmul(x, weight, bias, out, tokens, *self._workspace)

    def swiglu(
        self,
        gate_up: Tensor,
        out: Tensor,
        tokens: int,
        activation: GatedActivation = SWIGLU,
        scales: TokenScales = NO_SCALES,
    ) -> None:
        """out = silu(first half) * second half, or another gated activation of the two."""
        self._c.swiglu(gate_up, *scales, activation.as_bytes, out, tokens)

    def gated_matmul(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: GatedActivation,
        halves: Tensor,
        out: Tensor,
        tokens: int,
        *,
        scales: TokenScales = NO_SCALES,
    ) -> None:
        """`matmul` into `halves`, and their `swiglu`. Hopper may do both in one kernel, which
        leaves `halves` as it was."""
        arguments = (x, weight, bias, *scales, activation.as_bytes, halves, out, tokens)
        self._c.gated_matmul(*arguments, *self._workspace)

    def fold_norm(self, norm: DeferredNorm, tokens: int) -> TokenScales:
        """`rms_norm`, for a matmul with no bias. A GPU leaves each token's scale to the op after
        that matmul, which must get the result. Hopper may run `norm.matmul` in the same kernel,
        which leaves `norm.delta` as it was."""
        assert norm.is_foldable
        matmul = norm.matmul or (None, None)
        self._c.fold_norm(*matmul, *norm.arguments[:6], norm.squares, tokens, *self._workspace)
        return TokenScales(norm.squares, norm.out.shape[1], norm.eps)

    def finish_matmul(self, matmul: DeferredMatmul | None, out: Tensor | None, tokens: int) -> None:
        """Runs one that no other op takes over."""
        if matmul:
            assert out is not None
            self.matmul(*matmul, None, out, tokens)
