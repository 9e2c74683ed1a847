"""The ops of csrc/quant_gemm.h and csrc/moe.h: quantized and grouped matmul, and routing."""

from dataclasses import dataclass

from tandem.ops.call_recorder import CallRecorder
from tandem.ops.quant_gemm import QuantWeights
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class Routing:
    """Which experts a step's tokens go to. Token t has the rows from t * chosen, best first."""

    topk_weights: Tensor  # [tokens, chosen] float32, the experts' scores
    counts: Tensor  # [experts] int32, zero between layers
    expert_rows: Tensor  # [experts, tokens] int32, each expert's rows, valid up to its count


class MoeKernels:
    """A part of `Kernels`."""

    _c: CallRecorder
    _workspace: tuple[Tensor, bool]

    def quant_weight_bytes(self, outputs: int, inputs: int, bits: int) -> int:
        return self._c.quant_weight_bytes(outputs, inputs, bits)

    def quantize_weight(self, plain: Tensor, matrices: QuantWeights, index: int) -> None:
        """Quantizes [outputs, inputs] bfloat16 into a place that holds zeros."""
        self._c.quantize_weight(plain, matrices.bits, matrices.data, index)

    def quant_gemm(
        self, x: Tensor, weights: QuantWeights, bias: Tensor | None, out: Tensor, tokens: int
    ) -> None:
        """Like `matmul`. With n matrices, a token has n rows of x and of out, one for each."""
        self._c.quant_gemm(
            x, weights.data, weights.bits, bias, out, tokens, None, None, 0, 1, *self._workspace
        )

    def moe_gemm(
        self,
        x: Tensor,
        weights: QuantWeights,
        routing: Routing,
        out: Tensor,
        tokens: int,
        spread: bool,
    ) -> None:
        """Each row of out comes from its expert and the same row of x, or if `spread`, its
        token's."""
        chosen = routing.topk_weights.shape[1]
        rows = (routing.counts, routing.expert_rows, chosen, chosen if spread else 1)
        self._c.quant_gemm(
            x, weights.data, weights.bits, None, out, tokens, *rows, *self._workspace
        )

    def moe_route(
        self,
        token_rows: Tensor,  # [tokens] int32; a negative one skips its token
        logits: Tensor,  # [tokens, 2 * experts] float32, two parts to add up; overwritten
        bias: Tensor | None,  # [experts] float32
        sigmoid: bool,
        groups: tuple[int, int],  # how many there are, and how many a token may choose from
        routing: Routing,
        tokens: int,
    ) -> None:
        """Scores the experts, chooses by score plus bias, and lists each one's rows."""
        lists = (routing.topk_weights, routing.counts, routing.expert_rows)
        self._c.moe_route(token_rows, logits, bias, sigmoid, *groups, *lists, tokens)

    def moe_combine(
        self,
        token_rows: Tensor,
        results: Tensor,
        routing: Routing,
        least_total: float | None,
        scale: float,
        adds: bool,
        out: Tensor,
        tokens: int,
    ) -> None:
        """out = scale * the sum of share * result / max(sum of shares, least_total), plus out if
        it `adds`. Ends the routing."""
        lists = (routing.topk_weights, routing.counts)
        self._c.moe_combine(token_rows, results, *lists, least_total, scale, adds, out, tokens)
