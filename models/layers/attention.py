"""Grouped-query attention: several query heads share each KV head."""

from dataclasses import dataclass, replace

from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.rope import RopeConfig
from tandem.models.specs.attention import AttentionSpec
from tandem.ops.attention import RopeParams
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.layer_cache import AttentionCache
from tandem.ops.quant_gemm import DeferredNorm
from tandem.ops.tensor import Tensor


def make_rope_params(
    device: Device, rope: RopeConfig, size: int, interleaved: bool, eps: float
) -> RopeParams:
    frequencies = device.zeros([size // 2], "float32")
    device.write(frequencies, rope.frequencies(size))
    return RopeParams(frequencies, rope.scale(), interleaved, eps=eps)


@dataclass(frozen=True)
class AttentionBuffers:
    """RoPE's parameters and the activation buffers, which all layers share."""

    rope_params: RopeParams
    qkv: Tensor  # [tokens, (heads + 2 * kv_heads) * head_dim]
    attended: Tensor  # [tokens, heads * head_dim]

    @classmethod
    def allocate(cls, device: Device, spec: AttentionSpec, tokens: int) -> "AttentionBuffers":
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        rope = make_rope_params(device, spec.rope, spec.head_size, spec.interleaved, spec.eps)
        return cls(
            replace(rope, spatial_pairs=spec.spatial_pairs),
            qkv=device.zeros([tokens, queries + 2 * keys], device.activations),
            attended=device.zeros([tokens, queries], device.activations),
        )

    def build_layer(self, loader: LayerLoader, first_key: int) -> "Attention":
        return Attention(loader, self, first_key)


class Attention:
    def __init__(self, loader: LayerLoader, buffers: AttentionBuffers, first_key: int) -> None:
        self._kernels = loader.device.kernels
        self._buffers = buffers
        self._first_key = first_key  # earlier positions are never attended to
        self._qkv = loader.linear("q_proj", "k_proj", "v_proj")
        self._rope_params = replace(
            buffers.rope_params,
            q_norm=loader.optional_weight("q_norm.weight"),
            k_norm=loader.optional_weight("k_norm.weight"),
        )
        self._output = loader.linear("o_proj")

    def fill_cache(
        self, norm: DeferredNorm, batch: BoundBatch, cache: AttentionCache, tokens: int
    ) -> None:
        """Writes the tokens' keys and values, and keeps their queries for `attend`."""
        self._qkv.after_norm(norm, self._buffers.qkv, tokens)
        self._kernels.rope_cache(batch, self._buffers.qkv, self._rope_params, cache, tokens)

    def attend(
        self, batch: BoundBatch, cache: AttentionCache, shape: StepShape, out: Tensor
    ) -> None:
        buffers = self._buffers
        self._kernels.attention(batch, buffers.qkv, cache, buffers.attended, shape, self._first_key)
        self._output(buffers.attended, out, shape.tokens)
