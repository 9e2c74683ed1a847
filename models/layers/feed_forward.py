"""Chooses each layer's feed-forward network: a dense MLP, a mixture of experts, or both."""

from functools import cache, cached_property, partial
from typing import Protocol

from tandem.models.architecture import Architecture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.mlp import GatedMLP, MLPBuffers
from tandem.models.layers.moe import MoE, MoEBesideMLP, MoEBuffers
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.quant_gemm import DeferredNorm
from tandem.ops.tensor import Tensor


class FeedForward(Protocol):
    def __call__(
        self, norm: DeferredNorm, batch: BoundBatch, out: Tensor, shape: StepShape
    ) -> None:
        """Runs the norm and the network, and adds up the ranks' outputs."""


class FeedForwardBuffers:
    """The activation buffers that all layers' feed-forward networks share. Each is allocated with
    the first layer that needs it."""

    def __init__(self, device: Device, architecture: Architecture, tokens: int) -> None:
        self._device = device
        self._architecture = architecture
        self._tokens = tokens
        self._dense = cache(partial(MLPBuffers, device, tokens, activation=architecture.activation))

    def build_layer(self, loader: LayerLoader, index: int) -> FeedForward:
        """`loader` is the decoder layer's."""
        experts = self._architecture.experts_in(index)
        if not experts:
            return GatedMLP(loader.scoped("mlp"), self._dense(self._architecture.mlp_size(index)))
        if experts.beside_mlp:
            return MoEBesideMLP(loader, self._architecture, self._moe, self._normed_inputs)
        return MoE(loader.scoped("mlp"), experts, self._moe)

    @cached_property
    def _moe(self) -> MoEBuffers:
        return MoEBuffers.allocate(self._device, self._architecture, self._tokens)

    @cached_property
    def _normed_inputs(self) -> tuple[Tensor, Tensor]:
        device, shape = self._device, [self._tokens, self._architecture.config.hidden_size]
        return device.zeros(shape, device.activations), device.zeros(shape, device.activations)
