"""NEEDS A DOCSTRING."""

from dataclasses import dataclass

from tandem.models.architecture import ROUTERS, Experts
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.mlp import Swiglu, SwigluBuffers
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.moe import Routing
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class MixtureBuffers:
    logits: Tensor  # [tokens, 2 * experts] float32
    routing: Routing
    own: list[SwigluBuffers]  # for each set, with a row for each token and expert of its choice
    results: Tensor  # [tokens * chosen, hidden]
    shared: SwigluBuffers | None

    @classmethod
    def allocate(cls, device: Device, e: Experts, hidden: int, tokens: int) -> "MixtureBuffers":
        return cls(
            logits=device.zeros([tokens, 2 * e.count], "float32"),
            routing=Routing(
                topk_weights=device.zeros([tokens, e.top_k], "float32"),
                counts=device.zeros([e.count], "int32"),
                expert_rows=device.zeros([e.count, tokens], "int32"),
            ),
            own=[SwigluBuffers.allocate(device, tokens * e.top_k, size) for size in e.sizes],
            results=device.zeros([tokens * e.top_k, hidden], device.activations),
            shared=SwigluBuffers.allocate(device, tokens, e.shared_size) if e.shared_size else None,
        )


class ExpertSet:
    """Experts with a router of their own. The first set is for text, and a second for pictures."""

    def __init__(self, load: LayerLoader, experts: Experts, x: MixtureBuffers, index: int) -> None:
        self._kernels = load.device.kernels
        self._experts = experts
        self._x = x
        self._own = x.own[index]
        self._router = load.in_two_parts(ROUTERS[index])
        self._bias = load.floats(experts.bias[0], index, experts.count) if experts.bias else None
        self._gate_up = load.experts(experts.numbers(index), "gate_proj", "up_proj")
        self._down = load.experts(experts.numbers(index), "down_proj")

    def __call__(self, normed: Tensor, token_rows: Tensor, out: Tensor, tokens: int) -> None:
        """Adds to the shared experts' result, if there are any."""
        kernels, e, x, routing = self._kernels, self._experts, self._x, self._x.routing
        self._router(normed, x.logits, tokens)
        is_sigmoid, groups, own = e.scoring == "sigmoid", (e.groups, e.kept_groups), self._own
        kernels.moe_route(token_rows, x.logits, self._bias, is_sigmoid, groups, routing, tokens)
        kernels.moe_gemm(normed, self._gate_up, routing, own.gate_up, tokens, spread=True)
        kernels.swiglu(own.gate_up, own.gated, tokens * e.top_k)
        kernels.moe_gemm(own.gated, self._down, routing, x.results, tokens, spread=False)
        adds = bool(x.shared)
        kernels.moe_combine(
            token_rows, x.results, routing, e.least_total, e.scale, adds, out, tokens
        )


class Mixture:
    def __init__(self, load: LayerLoader, experts: Experts, x: MixtureBuffers) -> None:
        self._text = ExpertSet(load, experts, x, 0)
        self._vision = ExpertSet(load, experts, x, 1) if experts.vision_size else None
        self._shared = Swiglu(load.under("shared_experts"), x.shared) if x.shared else None

    def __call__(self, normed: Tensor, batch: BoundBatch, out: Tensor, shape: StepShape) -> None:
        if self._shared:
            self._shared(normed, batch, out, shape)
        if self._vision and shape.multimodal_merge:
            self._text(normed, shape.multimodal_merge.text_rows, out, shape.tokens)
            self._vision(normed, shape.multimodal_merge.vision_rows, out, shape.tokens)
        else:
            self._text(normed, batch.buffers.token_rows, out, shape.tokens)
