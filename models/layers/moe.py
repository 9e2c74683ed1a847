"""The mixture-of-experts layer: a router, the routed experts and any shared ones."""

from dataclasses import dataclass, replace

from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import GemmScratch
from tandem.models.layers.mlp import SwigluBuffers, SwigluMLP
from tandem.models.layers.norm import run_norm
from tandem.models.specs.feed_forward import ROUTERS, MoESpec
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.moe import Routing
from tandem.ops.quant_gemm import DeferredNorm
from tandem.ops.tensor import Tensor


class SharedExpertBuffers:
    """Shared experts run on the side stream, while the others are chosen and start."""

    def __init__(self, device: Device, tokens: int, size: int) -> None:
        self.swiglu = SwigluBuffers(device, tokens, size)
        self.workspace = device.new_workspace()
        self.scratch = GemmScratch()


@dataclass(frozen=True)
class MoEBuffers:
    logits: Tensor  # [tokens, 2 * experts] float32
    routing: Routing
    routed: list[Tensor]  # [tokens * top_k, size] for each set of experts, after SwiGLU
    results: Tensor  # [tokens * top_k, hidden]
    shared: SharedExpertBuffers | None

    @classmethod
    def allocate(cls, device: Device, moe: MoESpec, hidden: int, tokens: int) -> "MoEBuffers":
        shared = moe.shared_size
        return cls(
            logits=device.zeros([tokens, 2 * moe.count], "float32"),
            routing=Routing(
                topk_weights=device.zeros([tokens, moe.top_k], "float32"),
                counts=device.zeros([moe.count], "int32"),
                expert_rows=device.zeros([moe.count, tokens], "int32"),
                finished=device.zeros([moe.count], "int32"),
            ),
            routed=[device.zeros([tokens * moe.top_k, n], device.activations) for n in moe.sizes],
            results=device.zeros([tokens * moe.top_k, hidden], device.activations),
            shared=SharedExpertBuffers(device, tokens, shared) if shared else None,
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
        self._router = loader.float32_linear(ROUTERS[index])
        self._bias = (
            loader.float32_vector(experts.bias[0], index, experts.count) if experts.bias else None
        )
        ids, top_k = experts.expert_ids(index), experts.top_k
        self._gate_up = loader.experts(ids, top_k, "gate_proj", "up_proj", is_gated=True)
        self._down = loader.experts(ids, top_k, "down_proj")

    def __call__(self, normed: Tensor, token_rows: Tensor, out: Tensor, tokens: int) -> None:
        """This adds to `out` if shared experts leave their result there, on the side stream."""
        kernels, moe, buffers, routed = self._kernels, self._experts, self._buffers, self._routed
        logits, routing, results = buffers.logits, buffers.routing, buffers.results
        self._router(normed, logits, tokens)
        is_sigmoid, groups = moe.scoring == "sigmoid", (moe.groups, moe.topk_groups)
        kernels.moe_route(token_rows, logits, self._bias, is_sigmoid, groups, routing, tokens)
        self._gate_up(normed, routing, routed, tokens)
        self._down(routed, routing, results, tokens)
        if accumulate := bool(buffers.shared):
            kernels.join_side_stream()
        kernels.moe_combine(
            token_rows, results, routing, moe.min_score_sum, moe.scale, accumulate, out, tokens
        )


class SharedExperts:
    def __init__(self, loader: LayerLoader, buffers: SharedExpertBuffers) -> None:
        self._kernels = loader.device.kernels
        self._workspace = buffers.workspace
        own = replace(loader.scoped("shared_experts"), scratch=buffers.scratch)
        self._mlp = SwigluMLP(own, buffers.swiglu)

    def __call__(self, normed: Tensor, out: Tensor, tokens: int) -> None:
        with self._kernels.side_stream(self._workspace):
            self._mlp.run_normed(normed, out, tokens)


class MoE:
    def __init__(self, loader: LayerLoader, experts: MoESpec, buffers: MoEBuffers) -> None:
        self._kernels = loader.device.kernels
        self._text = ExpertSet(loader, experts, buffers, 0)
        self._vision = ExpertSet(loader, experts, buffers, 1) if experts.vision_size else None
        self._shared = buffers.shared and SharedExperts(loader, buffers.shared)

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
