"""Grouped attention: several query heads share each head of keys and values."""

from dataclasses import dataclass, replace

from tandem.models.architecture import Architecture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.rope import RopeConfig
from tandem.ops.attention import RopeParams
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.tensor import Tensor


def make_rotation(device: Device, architecture: Architecture, eps: float) -> RopeParams:
    rope, size = RopeConfig.of(architecture.config), architecture.config.head_size
    frequencies = device.zeros([size // 2], "float32")
    device.write(frequencies, rope.frequencies(size))
    interleaved, spatial = architecture.interleaved, architecture.spatial_pairs
    return RopeParams(frequencies, rope.scale(), interleaved, eps=eps, spatial_pairs=spatial)


@dataclass(frozen=True)
class AttentionCommons:
    """Shared by all layers."""

    rotation: RopeParams
    qkv: Tensor  # [tokens, (heads + 2 * kv_heads) * head_dim]
    attended: Tensor  # [tokens, heads * head_dim]

    @classmethod
    def allocate(
        cls, device: Device, architecture: Architecture, tokens: int
    ) -> "AttentionCommons":
        c = architecture.config
        queries, keys = c.num_attention_heads * c.head_size, c.kv_heads * c.head_size
        return cls(
            make_rotation(device, architecture, c.rms_norm_eps),
            qkv=device.zeros([tokens, queries + 2 * keys], device.activations),
            attended=device.zeros([tokens, queries], device.activations),
        )

    def of_layer(self, load: LayerLoader, index: int, first_key: int) -> "Attention":
        return Attention(load, self, index, first_key)


class Attention:
    def __init__(self, load: LayerLoader, x: AttentionCommons, index: int, first_key: int) -> None:
        self._kernels = load.device.kernels
        self._x = x
        self._index = index  # in the KV pool
        self._first_key = first_key
        self._qkv = load.linear("q_proj", "k_proj", "v_proj")
        self._rotation = replace(
            x.rotation, q_norm=load.optional("q_norm.weight"), k_norm=load.optional("k_norm.weight")
        )
        self._output = load.linear("o_proj")

    def fill_cache(self, normed: Tensor, batch: BoundBatch, pool: Tensor, tokens: int) -> None:
        """Writes the tokens' keys and values, and keeps their queries for `attend`."""
        self._qkv(normed, self._x.qkv, tokens)
        self._kernels.rope_cache(batch, self._x.qkv, self._rotation, pool, self._index, tokens)

    def attend(self, batch: BoundBatch, pool: Tensor, shape: StepShape, out: Tensor) -> None:
        x = self._x
        self._kernels.attention(batch, x.qkv, pool, self._index, x.attended, shape, self._first_key)
        self._output(x.attended, out, shape.tokens)
