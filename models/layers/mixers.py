"""Builds each layer's mixer from its spec. A new kind of mixer is listed here."""

from collections.abc import Callable
from typing import Any, Protocol

from tandem.models.layers.attention import AttentionBuffers
from tandem.models.layers.gated_delta import GatedDeltaBuffers
from tandem.models.layers.latent_attention import LatentAttentionBuffers
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.gated_delta import GatedDeltaSpec
from tandem.models.specs.latent_attention import MLASpec
from tandem.models.specs.mixer import MixerSpec
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.quant_gemm import DeferredMatmul, DeferredNorm
from tandem.ops.tensor import Tensor


class Mixer(Protocol):
    """`cache` is the kind of `LayerCache` that its spec's `cache_spec` asks for."""

    def fill_cache(self, norm: DeferredNorm, batch: BoundBatch, cache: Any, tokens: int) -> None:
        """Projects the normed tokens, and writes what the cache keeps of each."""

    def attend(
        self, batch: BoundBatch, cache: Any, shape: StepShape, out: Tensor
    ) -> DeferredMatmul | None:
        """The rest, up to this rank's share of the output. A rank that is alone may return the
        matmul that writes `out`, in place of running it."""


class MixerBuffers(Protocol):
    """The activation buffers that layers with equal specs share."""

    def build_layer(self, loader: LayerLoader, first_key: int) -> Mixer:
        """No token attends to a position before `first_key`."""


_BUFFERS: dict[type[MixerSpec], Callable[[Device, Any, int], MixerBuffers]] = {
    AttentionSpec: AttentionBuffers.allocate,
    MLASpec: LatentAttentionBuffers.allocate,
    GatedDeltaSpec: GatedDeltaBuffers.allocate,
}


def allocate_mixer_buffers(device: Device, spec: MixerSpec, tokens: int) -> MixerBuffers:
    return _BUFFERS[type(spec)](device, spec, tokens)
