"""What follows attention in a layer: a SwiGLU network, or a mixture of them."""

from dataclasses import dataclass

from tandem.models.architecture import Architecture, Experts
from tandem.models.layers import Loader
from tandem.ops.batch import BoundBatch
from tandem.ops.device import Device
from tandem.ops.experts import Routing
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

    def __call__(self, normed: Tensor, batch: BoundBatch, out: Tensor, tokens: int) -> None:
        self._gate_up(normed, self._x.gate_up, tokens)
        self._kernels.swiglu(self._x.gate_up, self._x.gated, tokens)
        self._down(self._x.gated, out, tokens)


@dataclass(frozen=True)
class MixtureBuffers:
    logits: Tensor  # [tokens, 2 * experts] float32
    routing: Routing
    own: SwigluBuffers  # with a row for each token and expert of its choice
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
            own=SwigluBuffers.allocate(device, tokens * e.chosen, e.size),
            results=device.zeros([tokens * e.chosen, hidden], device.activations),
            shared=SwigluBuffers.allocate(device, tokens, e.shared_size) if e.shared_size else None,
        )


class Mixture:
    def __init__(self, load: Loader, experts: Experts, x: MixtureBuffers) -> None:
        self._kernels = load.device.kernels
        self._experts = experts
        self._x = x
        self._router = load.in_two_parts("gate")
        self._bias = load.floats(experts.bias[0]) if experts.bias else None
        self._gate_up = load.experts(experts.count, "gate_proj", "up_proj")
        self._down = load.experts(experts.count, "down_proj")
        self._shared = Swiglu(load.under("shared_experts"), x.shared) if x.shared else None

    def __call__(self, normed: Tensor, batch: BoundBatch, out: Tensor, tokens: int) -> None:
        kernels, e, x, routing = self._kernels, self._experts, self._x, self._x.routing
        self._router(normed, x.logits, tokens)
        is_sigmoid, groups = e.scoring == "sigmoid", (e.groups, e.kept_groups)
        kernels.route(batch, x.logits, self._bias, is_sigmoid, groups, routing, tokens)
        if self._shared:
            self._shared(normed, batch, out, tokens)
        kernels.multiply_routed(normed, self._gate_up, routing, x.own.gate_up, tokens, spread=True)
        kernels.swiglu(x.own.gate_up, x.own.gated, tokens * e.chosen)
        kernels.multiply_routed(x.own.gated, self._down, routing, x.results, tokens, spread=False)
        adds = bool(self._shared)
        kernels.mix(batch, x.results, routing, e.least_total, e.scale, adds, out, tokens)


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
