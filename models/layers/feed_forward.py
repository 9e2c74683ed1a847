"""Chooses each layer's feed-forward network: a dense MLP, a mixture of experts, or both."""

from functools import cache, cached_property, partial
from itertools import count, product
from typing import Protocol

from tandem.models.architecture import Architecture
from tandem.models.expert_placement import ExpertPlacement
from tandem.models.layers.expert_parallel import DispatchBuffers
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.mlp import GatedMLP, MLPBuffers
from tandem.models.layers.moe import ExpertSet, MoE, MoEBesideMLP, MoEBuffers
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.quant_gemm import DeferredMatmul, DeferredNorm
from tandem.ops.tensor import ITEM_BYTES, Tensor


class FeedForward(Protocol):
    def __call__(
        self, norm: DeferredNorm, batch: BoundBatch, out: Tensor, shape: StepShape
    ) -> DeferredMatmul | None:
        """Runs the norm and the network, and adds up the ranks' outputs. It may return the matmul
        that writes `out`, in place of running it."""


class FeedForwardBuffers:
    """The activation buffers that all layers' feed-forward networks share. Each is allocated with
    the first layer that needs it."""

    def __init__(
        self,
        device: Device,
        architecture: Architecture,
        tokens: int,
        placement: ExpertPlacement | None = None,
        decode_tokens: int = 1,  # the most of a step without prompts
    ) -> None:
        self._device = device
        self._architecture = architecture
        self._tokens = tokens
        self._placement = placement
        self._decode_tokens = decode_tokens
        self._dense = cache(partial(MLPBuffers, device, tokens, activation=architecture.activation))
        self.all_expert_tokens, self.expert_tokens = _allocate_expert_tokens(device, architecture)
        self.expert_sets: dict[tuple[int, int], ExpertSet] = {}  # by layer and set, once built

    def build_layer(self, loader: LayerLoader, index: int, is_dense: bool = False) -> FeedForward:
        """`loader` is the decoder layer's. A head may be dense where its family's has experts."""
        experts = self._architecture.experts_in(index)
        if is_dense or not experts:
            return GatedMLP(loader.scoped("mlp"), self._dense(self._architecture.mlp_size(index)))
        loader = loader if experts.beside_mlp else loader.scoped("mlp")
        keys = [(index, number) for number in range(len(experts.sizes))]
        sets = [ExpertSet(loader, experts, self._moe, key, self.expert_tokens[key]) for key in keys]
        self.expert_sets.update(zip(keys, sets, strict=True))
        if experts.beside_mlp:
            return MoEBesideMLP(loader, self._architecture, self._moe, sets[0], self._normed_inputs)
        return MoE(loader, experts, self._moe, sets)

    @cached_property
    def _moe(self) -> MoEBuffers:
        device, architecture, dispatch = self._device, self._architecture, None
        if self._placement and architecture.experts:
            shape = (self._tokens, architecture.config.hidden_size)
            dispatch = DispatchBuffers(
                device, architecture.experts, self._placement, shape, self._decode_tokens
            )
        return MoEBuffers.allocate(device, architecture, self._tokens, dispatch)

    @cached_property
    def _normed_inputs(self) -> tuple[Tensor, Tensor]:
        device, shape = self._device, [self._tokens, self._architecture.config.hidden_size]
        return device.zeros(shape, device.activations), device.zeros(shape, device.activations)


def _allocate_expert_tokens(
    device: Device, architecture: Architecture
) -> tuple[Tensor | None, dict[tuple[int, int], Tensor]]:
    """One tensor, and its rows by layer and set."""
    if not (moe := architecture.experts) or not moe.layers:
        return None, {}
    keys = list(product(moe.layers, range(len(moe.sizes))))
    whole = device.zeros([len(keys), moe.count], "int32")
    addresses = count(whole.data_ptr(), moe.count * ITEM_BYTES["int32"])
    row_at = partial(device.kernels.tensor_at, shape=[moe.count], dtype="int32", owner=whole)
    return whole, {key: row_at(next(addresses)) for key in keys}
