"""The ops of a mixture of experts: routing and combining (csrc/moe.h), and the grouped GEMM."""

from dataclasses import dataclass

from tandem.ops.call_recorder import CallRecorder
from tandem.ops.quant_gemm import Fp8Rows, QuantWeights
from tandem.ops.tensor import Tensor

_MAX_FUSED_TOKENS = 8


@dataclass(frozen=True)
class Routing:
    """Which experts a step's tokens go to. Token t has the rows from t * top_k, best first."""

    topk_weights: Tensor  # [tokens, top_k] float32, the experts' scores
    counts: Tensor  # [experts] int32, zero between layers
    expert_rows: Tensor  # [experts, tokens] int32, each expert's rows, valid up to its count
    finished: Tensor  # [experts] int32, how far the first GEMM is with each; `moe_route` resets it
    # With expert parallelism the lists are for this rank's experts alone, and these are set.
    topk_ids: Tensor | None = None  # [tokens, top_k] int32: the chosen experts, or -1
    row_slots: Tensor | None = None  # [tokens, top_k] int32: their lists, or -1 for other ranks'
    all_experts: int = 0

    @property
    def experts(self) -> int:
        """That tokens choose from."""
        return self.all_experts or self.counts.shape[0]

    @property
    def lists(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.counts, self.expert_rows, self.finished


class MoeKernels:
    """The mixture-of-experts ops of `Kernels`."""

    _c: CallRecorder
    _workspace: tuple[Tensor, bool]

    def moe_gemm(
        self,
        x: Tensor | Fp8Rows,
        weights: QuantWeights,
        routing: Routing,
        out: Tensor,
        tokens: int,
        spread: bool,
        scratch: Tensor | None = None,
        reuses_routing: bool = False,
        bias: Tensor | None = None,  # [experts * rows]
    ) -> None:
        """Each row of out is its expert's product with the same row of x. If `spread`, x has only
        one row for each token, which all its experts read. If it `reuses_routing`, the two ops
        before made the lists and, as one of these, wrote x. A GPU then starts it sooner."""
        top_k = routing.topk_weights.shape[1]
        rows = (*routing.lists, routing.experts, top_k, top_k if spread else 1, reuses_routing)
        inputs = x if isinstance(x, Fp8Rows) else (x, None)
        self._c.quant_gemm(
            *inputs, *weights.arguments, bias, out, tokens, *rows, scratch, *self._workspace
        )

    def can_fuse_experts(self, tokens: int) -> bool:
        """Whether to give `moe_route` the experts' projections. Their bits then depend on the
        batch."""
        is_allowed = tokens <= _MAX_FUSED_TOKENS and not self._workspace[1]
        return is_allowed and self._c.instruction_set() == "sm_90"

    def bind_projection(
        self,
        x: Tensor,
        weights: QuantWeights,
        routing: Routing,
        out: Tensor,
        tokens: int,
        scratch: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> bytes:
        """A `moe_gemm` for `moe_route` to run. It is `spread` if the weights are gated."""
        sizes = (tokens, routing.topk_weights.shape[1])
        return bytes(self._c.bind_projection(x, *weights.arguments, bias, out, scratch, *sizes))

    def moe_route(
        self,
        token_rows: Tensor | None,  # [tokens] int32; a negative one skips its token
        logits: Tensor,  # [tokens, 2 * experts or more] float32, two parts to add up; overwritten
        bias: Tensor | None,  # [experts] float32
        sigmoid: bool,
        groups: tuple[int, int],  # groups of experts: in all, and that a token may choose from
        routing: Routing,
        tokens: int,
        logit_bias: Tensor | None = None,  # [experts] float32
        expert_scales: Tensor | None = None,  # [experts] float32
        expert_tokens: Tensor | None = None,  # [experts] int32, to which each one's are added
        padded: int = 0,
        projections: tuple[bytes, bytes] | None = None,  # gate and up, then down
    ) -> None:
        """Scores the experts, chooses by score plus bias, and lists each one's rows. With
        `expert_scales`, the chosen scores are divided by their sum and then scaled.

        If the routing has `topk_ids`, it writes those in place of the lists, for `padded` tokens.
        It runs any `projections` too, in one kernel if it can. Then the lists are not written, and
        only the counts of idle experts are zero.
        """
        choices = (routing.experts, routing.topk_weights, routing.topk_ids, *routing.lists)
        rest = (tokens, padded or tokens, logit_bias, expert_scales, expert_tokens)
        fused = (projections and b"".join(projections), *self._workspace)
        self._c.moe_route(token_rows, logits, bias, sigmoid, *groups, *choices, *rest, *fused)

    def moe_combine(
        self,
        token_rows: Tensor,
        results: Tensor,
        routing: Routing,
        min_total: float | None,
        scale: float,
        accumulate: bool,
        out: Tensor,
        tokens: int,
        gate_logits: Tensor | None = None,  # the router's, with two more after the experts'
        first: int = 0,  # the token that `results` starts with
    ) -> None:
        """out = scale * sum(weight * result) / max(sum(weight), min_total), with no division for
        None. With `accumulate` it adds to out, which the sigmoid of any gate's logit scales first.
        Resets the routing's counts."""
        terms = (results, routing.topk_weights, routing.counts, routing.experts, min_total, scale)
        self._c.moe_combine(token_rows, *terms, accumulate, out, tokens, gate_logits, first)
