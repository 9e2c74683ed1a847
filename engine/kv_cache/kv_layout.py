"""The shape and size of a KV block.

A pool is [layers, blocks, planes, heads] slabs, and then each block's state. Layers come first, so
that one attention kernel touches few pages. Copies treat a slab as bytes, and only the
kernels know what is in one (csrc/attention.h).
"""

from dataclasses import dataclass

from tandem.core.engine_config import KVCacheDType
from tandem.models.architecture import Architecture
from tandem.models.specs.kv_cache import AttentionCacheSpec
from tandem.ops.kernels import Kernels
from tandem.ops.tensor import DType, Tensor

_SCALE_BYTES = 4


@dataclass(frozen=True)
class KVLayout:
    layers: int
    heads: int
    block_size: int
    head_dim: int
    dtype: DType  # the device's activations
    state_size: int = 0  # of the hidden state that each block keeps for an MTP head
    planes: int = 2  # keys and values; a latent vector serves as both
    rope_dim: int = 0  # of the rotated key beside each latent vector
    # Of the vectors. The rotated keys, whose size no norm bounds, and the states stay `dtype`.
    element: KVCacheDType = "auto"

    @classmethod
    def of(
        cls,
        architecture: Architecture,
        block_size: int,
        dtype: DType,
        has_head: bool,
        element: KVCacheDType = "auto",
    ) -> "KVLayout":
        config = architecture.config
        layers, state_size = config.num_hidden_layers + has_head, config.hidden_size * has_head
        s = architecture.mixer_in(0).cache_spec()
        assert isinstance(s, AttentionCacheSpec)
        return cls(
            layers,
            s.heads,
            block_size,
            s.head_dim,
            dtype,
            state_size,
            s.planes,
            s.rope_dim,
            element,
        )

    def view(self, kernels: Kernels, address: int, blocks: int) -> Tensor:
        """The slabs as attention takes them. Their type tells it their element."""
        slabs = (self.layers, blocks, self.planes, self.heads)
        if self.is_quantized:
            view = kernels.view_fp8 if self.element == "fp8" else kernels.view_bytes
            return view(address, (*slabs, self.slab_bytes))
        return kernels.view(address, (*slabs, self.slab_bytes // self.value_bytes))

    @property
    def is_quantized(self) -> bool:
        return self.element != "auto"

    @property
    def cache_dtype(self) -> str:
        return self.element if self.is_quantized else self.dtype

    @property
    def value_bytes(self) -> int:
        return {"float32": 4, "bfloat16": 2}[self.dtype]

    @property
    def slab_bytes(self) -> int:
        """One head's keys, or its values, in one block and layer. A multiple of 16."""
        dim = self.head_dim
        vector = dim + _SCALE_BYTES if self.is_quantized else dim * self.value_bytes
        return -(-self.block_size * (vector + self.rope_dim * self.value_bytes) // 16) * 16

    @property
    def block_bytes(self) -> int:
        slabs = self.layers * self.planes * self.heads
        return slabs * self.slab_bytes + self.state_size * self.value_bytes
