"""The mixture-of-experts layer: a router, the routed experts and any shared ones."""

from dataclasses import dataclass, replace
from functools import partial

from tandem.models.architecture import Architecture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import GemmScratch
from tandem.models.layers.mlp import GatedMLP, MLPBuffers
from tandem.models.layers.norm import RMSNorm, run_norm
from tandem.models.specs.feed_forward import EXPERT_NORMS, SHARED_GATE, MoESpec
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.moe import Routing
from tandem.ops.quant_gemm import DeferredNorm, GatedActivation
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
    routed: list[Tensor]  # [tokens * top_k, size] for each set of experts, after the activation
    results: Tensor  # [tokens * top_k, hidden]
    shared: SharedExpertBuffers | None  # also for an MLP beside the experts

    @classmethod
    def allocate(cls, device: Device, architecture: Architecture, tokens: int) -> "MoEBuffers":
        moe, config, activation = architecture.experts, architecture.config, architecture.activation
        assert moe
        hidden = config.hidden_size
        shared = config.intermediate_size if moe.beside_mlp else moe.shared_size
        # The gate needs only two logits, but a GPU's matmul is faster for a multiple of 8.
        logits = 2 * moe.count + 8 * moe.shared_gate
        return cls(
            activation=activation,
            logits=device.zeros([tokens, logits], "float32"),
            routing=Routing(
                topk_weights=device.zeros([tokens, moe.top_k], "float32"),
                counts=device.zeros([moe.count], "int32"),
                expert_rows=device.zeros([moe.count, tokens], "int32"),
                finished=device.zeros([moe.count], "int32"),
            ),
            routed=[device.zeros([tokens * moe.top_k, n], device.activations) for n in moe.sizes],
            results=device.zeros([tokens * moe.top_k, hidden], device.activations),
            shared=SharedExpertBuffers(device, tokens, shared, activation) if shared else None,
        )


class ExpertSet:
    """Experts with a router of their own. The first set is for text, and a second for pictures."""

    def __init__(
        self, loader: LayerLoader, experts: MoESpec, buffers: MoEBuffers, index: int
    ) -> None:
        self._kernels = loader.device.kernels
        self._experts = experts
        self._buffers = buffers
        self._routed = buffers.routed[index]
        self._load_router(loader, index)
        ids, top_k = experts.expert_ids(index), experts.top_k
        self._gate_up = loader.experts(
            ids, top_k, "gate_proj", "up_proj", gating=buffers.activation
        )
        self._down = loader.experts(ids, top_k, "down_proj")

    def __call__(self, normed: Tensor, token_rows: Tensor, out: Tensor, tokens: int) -> None:
        """This adds to `out` if shared experts leave their result there, on the side stream."""
        self.route(normed, token_rows, tokens)
        self.multiply(normed, tokens)
        if accumulate := bool(self._buffers.shared):
            self._kernels.join_side_stream()
        self.combine(token_rows, accumulate, out, tokens)

    def route(self, normed: Tensor, token_rows: Tensor, tokens: int) -> None:
        moe, buffers = self._experts, self._buffers
        self._router(normed, buffers.logits, tokens)
        self._kernels.moe_route(
            token_rows,
            buffers.logits,
            self._bias,
            moe.scoring == "sigmoid",
            (moe.groups, moe.topk_groups),
            buffers.routing,
            tokens,
            self._logit_bias,
            self._scales,
        )

    def multiply(self, normed: Tensor, tokens: int) -> None:
        """It must be the next op after `route`."""
        routing = self._buffers.routing
        self._gate_up(normed, routing, self._routed, tokens)
        self._down(self._routed, routing, self._buffers.results, tokens)

    def combine(self, token_rows: Tensor, accumulate: bool, out: Tensor, tokens: int) -> None:
        moe, buffers = self._experts, self._buffers
        self._kernels.moe_combine(
            token_rows,
            buffers.results,
            buffers.routing,
            moe.min_score_sum if self._scales is None else None,  # or else `route` has divided
            moe.scale,
            accumulate,
            out,
            tokens,
            buffers.logits if moe.shared_gate else None,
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
        with self._kernels.side_stream(self._workspace):
            self._mlp.run_normed(normed, out, tokens)


class MoE:
    def __init__(self, loader: LayerLoader, experts: MoESpec, buffers: MoEBuffers) -> None:
        self._kernels = loader.device.kernels
        self._text = ExpertSet(loader, experts, buffers, 0)
        self._vision = ExpertSet(loader, experts, buffers, 1) if experts.vision_size else None
        shared = loader.scoped(experts.shared_module)
        self._shared = buffers.shared and SharedExperts(shared, buffers.shared)

    def __call__(
        self, norm: DeferredNorm, batch: BoundBatch, out: Tensor, shape: StepShape
    ) -> None:
        normed = run_norm(self._kernels, norm, shape.tokens)
        if self._shared:
            self._shared(normed, out, shape.tokens)
        if self._vision and shape.multimodal_merge:
            self._text(normed, shape.multimodal_merge.text_rows, out, shape.tokens)
            self._vision(normed, shape.multimodal_merge.vision_rows, out, shape.tokens)
        else:
            self._text(normed, batch.buffers.token_rows, out, shape.tokens)
        self._kernels.all_reduce(out, shape.tokens)


class MoEBesideMLP:
    """Gemma 4's feed-forward network. The MLP, the router and the experts each norm the residual
    with weights of their own, and the two outputs are normed before they are added."""

    def __init__(
        self,
        loader: LayerLoader,
        architecture: Architecture,
        buffers: MoEBuffers,
        inputs: tuple[Tensor, Tensor],  # [tokens, hidden], for the router and for the experts
    ) -> None:
        assert architecture.experts and buffers.shared
        eps, offset = architecture.config.rms_norm_eps, architecture.norm_offset
        self._kernels = loader.device.kernels
        self._inputs = inputs
        self._mlp = SharedExperts(loader.scoped("mlp"), buffers.shared)
        self._experts = ExpertSet(loader, architecture.experts, buffers, 0)
        self._router_norm = RMSNorm(self._kernels, loader.weight("router.scale"), eps)
        self._input_norm, *others = (loader.norm(name, eps, offset) for name in EXPERT_NORMS)
        self._output_weights = (others[0].weight, others[1].weight)

    def __call__(
        self, norm: DeferredNorm, batch: BoundBatch, out: Tensor, shape: StepShape
    ) -> None:
        kernels, tokens, token_rows = self._kernels, shape.tokens, batch.buffers.token_rows
        for_router, for_experts = self._inputs
        self._mlp(run_norm(kernels, norm, tokens), out, tokens)
        self._input_norm(norm.residual, None, for_experts, tokens)
        self._router_norm(norm.residual, None, for_router, tokens)
        self._experts.route(for_router, token_rows, tokens)
        self._experts.multiply(for_experts, tokens)
        self._experts.combine(token_rows, False, routed := for_router, tokens)
        kernels.join_side_stream()
        kernels.all_reduce(out, tokens)  # a norm needs the sum of all ranks
        kernels.all_reduce(routed, tokens)
        kernels.sum_rms_norms(out, routed, self._output_weights, norm.eps, tokens, norm.offset)
