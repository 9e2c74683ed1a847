"""What follows attention in a layer: a SwiGLU network, or a mixture of them."""

from tandem.models.architecture import Architecture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.mlp import Swiglu, SwigluBuffers
from tandem.models.layers.moe import Mixture, MixtureBuffers
from tandem.ops.device import Device


class FeedForwards:
    """Makes each layer's network, on buffers that all of them share."""

    def __init__(self, device: Device, architecture: Architecture, tokens: int) -> None:
        c, experts = architecture.config, architecture.experts
        self._architecture = architecture
        self._dense = SwigluBuffers.allocate(device, tokens, c.intermediate_size)
        self._mixture = experts and MixtureBuffers.allocate(device, experts, c.hidden_size, tokens)

    def of_layer(self, load: LayerLoader, index: int) -> Swiglu | Mixture:
        if self._mixture and (experts := self._architecture.experts_in(index)):
            return Mixture(load, experts, self._mixture)
        return Swiglu(load, self._dense)
