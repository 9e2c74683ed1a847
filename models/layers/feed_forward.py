"""What follows attention in a layer: a SwiGLU network, or a mixture of them."""

from dataclasses import dataclass

from tandem.models.architecture import ROUTERS, Architecture, Experts
from tandem.models.layers.layer_loader import Loader
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.moe import Routing
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class SwigluBuffers:
    gate_up: Tensor  # [rows, 2 * size]
    gated: Tensor  # [rows, size]

    @classmethod
    def allocate(cls, device: Device, rows: int, size: int) -> "SwigluBuffers":
        return cls(*(device.zeros([rows, width], device.activations) for width in (2 * size, size)))


class Swiglu:
    def __init__(self, load: Loader, x: SwigluBuffers) -> None:
        self._kernels = load.device.kernels
        self._x = x
        self._gate_up = load.linear("gate_proj", "up_proj")
        self._down = load.linear("down_proj")

    def __call__(self, normed: Tensor, batch: BoundBatch, out: Tensor, shape: StepShape) -> None:
        self._gate_up(normed, self._x.gate_up, shape.tokens)
        self._kernels.swiglu(self._x.gate_up, self._x.gated, shape.tokens)
        self._down(self._x.gated, out, shape.tokens)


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
                shares=device.zeros([tokens, e.chosen], "float32"),
                counts=device.zeros([e.count], "int32"),
                members=device.zeros([e.count, tokens], "int32"),
            ),
            own=[SwigluBuffers.allocate(device, tokens * e.chosen, size) for size in e.sizes],
            results=device.zeros([tokens * e.chosen, hidden], device.activations),
            shared=SwigluBuffers.allocate(device, tokens, e.shared_size) if e.shared_size else None,
        )


class ExpertSet:
    """Experts with a router of their own. The first set is for text, and a second for pictures."""

    def __init__(self, load: Loader, experts: Experts, x: MixtureBuffers, index: int) -> None:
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
        kernels.route(token_rows, x.logits, self._bias, is_sigmoid, groups, routing, tokens)
        kernels.multiply_routed(normed, self._gate_up, routing, own.gate_up, tokens, spread=True)
        kernels.swiglu(own.gate_up, own.gated, tokens * e.chosen)
        kernels.multiply_routed(own.gated, self._down, routing, x.results, tokens, spread=False)
        adds = bool(x.shared)
        kernels.mix(token_rows, x.results, routing, e.least_total, e.scale, adds, out, tokens)


class Mixture:
    def __init__(self, load: Loader, experts: Experts, x: MixtureBuffers) -> None:
        self._text = ExpertSet(load, experts, x, 0)
        self._vision = ExpertSet(load, experts, x, 1) if experts.vision_size else None
        self._shared = Swiglu(load.under("shared_experts"), x.shared) if x.shared else None

    def __call__(self, normed: Tensor, batch: BoundBatch, out: Tensor, shape: StepShape) -> None:
        if self._shared:
            self._shared(normed, batch, out, shape)
        if self._vision and shape.splice:
            self._text(normed, shape.splice.text_rows, out, shape.tokens)
            self._vision(normed, shape.splice.vision_rows, out, shape.tokens)
        else:
            self._text(normed, batch.buffers.token_rows, out, shape.tokens)


class FeedForwards:
    """Makes each layer's network, on buffers that all of them share."""

    def __init__(self, device: Device, architecture: Architecture, tokens: int) -> None:
        c, experts = architecture.config, architecture.experts
        self._architecture = architecture
        self._dense = SwigluBuffers.allocate(device, tokens, c.intermediate_size)
        self._mixture = experts and MixtureBuffers.allocate(device, experts, c.hidden_size, tokens)

    def of_layer(self, load: Loader, index: int) -> Swiglu | Mixture:
        if self._mixture and (experts := self._architecture.experts_in(index)):
            return Mixture(load, experts, self._mixture)
        return Swiglu(load, self._dense)
