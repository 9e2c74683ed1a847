"""Chooses each layer's feed-forward network: a dense MLP or a mixture of experts."""

from tandem.models.architecture import Architecture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.mlp import SwigluBuffers, SwigluMLP
from tandem.models.layers.moe import MoE, MoEBuffers
from tandem.ops.device import Device


class FeedForwardBuffers:
    """The activation buffers that all layers' feed-forward networks share."""

    def __init__(self, device: Device, architecture: Architecture, tokens: int) -> None:
        c, experts = architecture.config, architecture.experts
        self._architecture = architecture
        self._dense = SwigluBuffers(device, tokens, c.intermediate_size)
        self._moe = experts and MoEBuffers.allocate(device, experts, c.hidden_size, tokens)

    def build_layer(self, loader: LayerLoader, index: int) -> SwigluMLP | MoE:
        if self._moe and (experts := self._architecture.experts_in(index)):
            return MoE(loader, experts, self._moe)
        return SwigluMLP(loader, self._dense)
