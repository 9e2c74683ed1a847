"""The mixture-of-experts layer: a router, the routed experts and any shared ones."""

from dataclasses import dataclass, replace
from functools import partial

from tandem.models.architecture import Architecture
from tandem.models.expert_placement import ExpertPlacement
from tandem.models.layers.expert_parallel import (
    DispatchBuffers,
    ParallelExperts,
    RoutedTokens,
    allocate_routing,
)
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import ExpertLinear, GemmScratch
from tandem.models.layers.mlp import GatedMLP, MLPBuffers
from tandem.models.layers.norm import RMSNorm, run_norm
from tandem.models.specs.feed_forward import EXPERT_NORMS, SHARED_GATE, MoESpec
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.expert_parallel import placement_table
from tandem.ops.moe import Routing
from tandem.ops.quant_gemm import DeferredNorm, Fp8Rows, GatedActivation
from tandem.ops.tensor import Tensor


class SharedExpertBuffers:
    """Shared experts run on the side stream, while the others are chosen and start."""

    def __init__(self, device: Device, tokens: int, size: int, activation: GatedActivation) -> None:
        self.mlp = MLPBuffers(device, tokens, size, activation)
        self.workspace = device.new_workspace()
        self.scratch = GemmScratch()


@dataclass(frozen=True)
class MoEBuffers:
    activation: GatedActivation
    logits: Tensor  # [tokens, 2 * experts] float32, and then those of any shared expert's gate
    routing: Routing
    # Under expert parallelism these two have rows for the gathered tokens.
    routed: list[Tensor]  # [tokens * top_k, size] for each set of experts, after the activation
    results: Tensor  # [tokens * top_k, hidden]
    shared: SharedExpertBuffers | None  # also for an MLP beside the experts
    dispatch: DispatchBuffers | None

    @classmethod
    def allocate(
        cls,
        device: Device,
        architecture: Architecture,
        tokens: int,
        dispatch: DispatchBuffers | None,
    ) -> "MoEBuffers":
        moe, config, activation = architecture.experts, architecture.config, architecture.activation
        assert moe
        shared = config.intermediate_size if moe.beside_mlp else moe.shared_size
        # The gate needs only two logits, but a GPU's matmul is faster for a multiple of 8.
        logits = 2 * moe.count + 8 * moe.shared_gate
        routing = (
            dispatch.home if dispatch else allocate_routing(device, tokens, moe.top_k, moe.count)
        )
        rows = (dispatch.gathered if dispatch else tokens) * moe.top_k
        return cls(
            activation=activation,
            logits=device.zeros([tokens, logits], "float32"),
            routing=routing,
            routed=[device.zeros([rows, size], device.activations) for size in moe.sizes],
            results=device.zeros([rows, config.hidden_size], device.activations),
            shared=SharedExpertBuffers(device, tokens, shared, activation) if shared else None,
            dispatch=dispatch,
        )


class ExpertSet:
    """Experts with a router of their own. The first set is for text, and a second for pictures."""

    def __init__(
        self,
        loader: LayerLoader,
        experts: MoESpec,
        buffers: MoEBuffers,
        key: tuple[int, int],  # the layer and the set
        expert_tokens: Tensor,
    ) -> None:
        index = key[1]
        self._kernels = loader.device.kernels
        self._experts = experts
        self._buffers = buffers
        self._routed = buffers.routed[index]
        self._expert_tokens = expert_tokens
        self._gate_logits = buffers.logits if experts.shared_gate else None
        self._load_router(loader, index)
        self._parallel: ParallelExperts | None = None
        if loader.placement:
            self._parallel = self._load_share(loader, loader.placement, key)
        else:
            self._load_experts(loader, index)

    def run(
        self,
        for_router: Tensor,
        normed: Tensor,
        tokens: RoutedTokens,
        has_shared: bool,
        out: Tensor,
    ) -> None:
        """If `has_shared`, it adds to what shared experts are writing to `out` on the side
        stream."""
        moe, buffers = self._experts, self._buffers
        if tokens.count:
            self._router(for_router, buffers.logits, tokens.count)
        if self._parallel:
            self._route(tokens)
            self._parallel(self._multiply, normed, tokens, has_shared, out)
            return
        assert tokens.rows is not None
        if self._kernels.can_fuse_experts(tokens.count):
            self._route(tokens, self._bind_projections(normed, tokens.count))
        else:
            self._route(tokens)
            self._multiply(normed, buffers.routing, tokens.count)
        if has_shared:
            self._kernels.join_side_stream()
        terms = (buffers.results, buffers.routing, moe.min_total, moe.scale, has_shared)
        self._kernels.moe_combine(tokens.rows, *terms, out, tokens.count, self._gate_logits)

    def run_for_others(self, normed: Tensor, padded: int, out: Tensor) -> None:
        """Takes part with no tokens of this group's."""
        self.run(normed, normed, RoutedTokens(None, 0, padded), False, out)

    def _route(self, tokens: RoutedTokens, projections: tuple[bytes, bytes] | None = None) -> None:
        moe, buffers = self._experts, self._buffers
        self._kernels.moe_route(
            tokens.rows,
            buffers.logits,
            self._bias,
            moe.scoring == "sigmoid",
            (moe.groups, moe.topk_groups),
            buffers.routing,
            tokens.count,
            self._logit_bias,
            self._scales,
            self._expert_tokens,
            tokens.padded,
            projections,
        )

    def _bind_projections(self, x: Tensor, tokens: int) -> tuple[bytes, bytes]:
        def bind(linear: ExpertLinear, x: Tensor, out: Tensor) -> bytes:
            routing, rest = self._buffers.routing, (linear.scratch.tensor, linear.bias)
            return self._kernels.bind_projection(x, linear.weights, routing, out, tokens, *rest)

        routed, results = self._routed, self._buffers.results
        return bind(self._gate_up, x, routed), bind(self._down, routed, results)

    def _multiply(self, x: Tensor | Fp8Rows, routing: Routing, tokens: int) -> None:
        self._gate_up(x, routing, self._routed, tokens)
        self._down(self._routed, routing, self._buffers.results, tokens)

    def _load_experts(self, loader: LayerLoader, index: int, held: list[int] | None = None) -> None:
        load = partial(
            loader.experts, self._experts.expert_ids(index), self._experts.top_k, held=held
        )
        self._gate_up = load("gate_proj", "up_proj", gating=self._buffers.activation)
        self._down = load("down_proj")

    def _load_share(
        self, loader: LayerLoader, placement: ExpertPlacement, key: tuple[int, int]
    ) -> ParallelExperts:
        moe, dispatch = self._experts, self._buffers.dispatch
        assert dispatch
        by_rank = placement.experts_by_rank(*key, moe.count)
        loader = replace(loader, max_tokens=dispatch.gathered)
        self._load_experts(loader, key[1], by_rank[placement.rank])
        is_fp8 = self._gate_up.weights.shape.format.element == "fp8"
        own_fp8: Fp8Rows | None = None
        inputs: Tensor | Fp8Rows | None = None
        if dispatch.groups > 1 and is_fp8 and self._kernels.has_fp8_inputs():
            own_fp8, inputs = dispatch.fp8_inputs
        elif dispatch.groups > 1:
            inputs = dispatch.inputs
        return ParallelExperts(
            kernels=self._kernels,
            moe=moe,
            table=loader.device.put(placement_table(by_rank, placement.rank)),
            buffers=dispatch,
            inputs=inputs,
            own_fp8=own_fp8,
            results=self._buffers.results,
            gate_logits=self._gate_logits,
            is_first_set=key[1] == 0,
        )

    def _load_router(self, loader: LayerLoader, index: int) -> None:
        moe, hidden = self._experts, self._buffers.results.shape[1]
        self._router = loader.float32_linear(
            moe.routers[index],
            *[SHARED_GATE] * moe.shared_gate,
            outputs=self._buffers.logits.shape[1],
            scale=hidden**-0.5 if moe.beside_mlp else 1.0,
        )
        vector = partial(loader.float32_vector, row=index, size=moe.count)
        self._bias = vector(moe.bias[0]) if moe.bias else None
        self._logit_bias = vector(f"{moe.router}.bias") if moe.router_bias else None
        self._scales = vector("router.per_expert_scale") if moe.beside_mlp else None


class SharedExperts:
    def __init__(self, loader: LayerLoader, buffers: SharedExpertBuffers) -> None:
        self._kernels = loader.device.kernels
        self._workspace = buffers.workspace
        self._mlp = GatedMLP(replace(loader, scratch=buffers.scratch), buffers.mlp)

    def __call__(self, normed: Tensor, out: Tensor, tokens: int) -> None:
        with self._kernels.side_stream(self._workspace, tokens):
            self._mlp.run_normed(normed, out, tokens)


def _routed_tokens(rows: Tensor, shape: StepShape) -> RoutedTokens:
    return RoutedTokens(rows, shape.tokens, (shape.shared or shape).tokens)


class MoE:
    def __init__(
        self, loader: LayerLoader, experts: MoESpec, buffers: MoEBuffers, sets: list[ExpertSet]
    ) -> None:
        self._kernels = loader.device.kernels
        self._sets = sets
        shared = loader.scoped(experts.shared_module)
        self._shared = buffers.shared and SharedExperts(shared, buffers.shared)

    def __call__(
        self, norm: DeferredNorm, batch: BoundBatch, out: Tensor, shape: StepShape
    ) -> None:
        normed, merge = run_norm(self._kernels, norm, shape.tokens), shape.multimodal_merge
        if self._shared:
            self._shared(normed, out, shape.tokens)
        has_vision, rows = len(self._sets) > 1, [batch.buffers.token_rows]
        if has_vision and merge:
            rows = [merge.text_rows, merge.vision_rows]
        for experts, own in zip(self._sets, rows, strict=False):
            experts.run(normed, normed, _routed_tokens(own, shape), bool(self._shared), out)
        if has_vision and not merge and shape.shared and shape.shared.has_pictures:
            self._sets[1].run_for_others(normed, shape.shared.tokens, out)
        self._kernels.all_reduce(out, shape.tokens)


class MoEBesideMLP:
    """Gemma 4's feed-forward network. The MLP, the router and the experts each norm the residual
    with weights of their own, and the two outputs are normed before they are added."""

    def __init__(
        self,
        loader: LayerLoader,
        architecture: Architecture,
        buffers: MoEBuffers,
        experts: ExpertSet,
        inputs: tuple[Tensor, Tensor],  # [tokens, hidden], for the router and for the experts
    ) -> None:
        assert buffers.shared
        eps, offset = architecture.config.rms_norm_eps, architecture.norm_offset
        self._kernels = loader.device.kernels
        self._inputs = inputs
        self._mlp = SharedExperts(loader.scoped("mlp"), buffers.shared)
        self._experts = experts
        self._router_norm = RMSNorm(self._kernels, loader.weight("router.scale"), eps)
        self._input_norm, *others = (loader.norm(name, eps, offset) for name in EXPERT_NORMS)
        self._output_weights = (others[0].weight, others[1].weight)

    def __call__(
        self, norm: DeferredNorm, batch: BoundBatch, out: Tensor, shape: StepShape
    ) -> None:
        kernels, tokens = self._kernels, shape.tokens
        for_router, for_experts = self._inputs
        self._mlp(run_norm(kernels, norm, tokens), out, tokens)
        self._input_norm(norm.residual, None, for_experts, tokens)
        self._router_norm(norm.residual, None, for_router, tokens)
        own = _routed_tokens(batch.buffers.token_rows, shape)
        self._experts.run(for_router, for_experts, own, False, routed := for_router)
        kernels.join_side_stream()
        kernels.all_reduce(out, tokens)  # a norm needs the sum of all ranks
        kernels.all_reduce(routed, tokens)
        kernels.sum_rms_norms(out, routed, self._output_weights, norm.eps, tokens, norm.offset)
