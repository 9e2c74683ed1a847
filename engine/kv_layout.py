"""What a KV block holds.

A pool is [layers, blocks, planes, heads] slabs, and then each block's state. Layers come first, so
that one attention kernel touches few pages. Copies treat a slab as bytes.
"""

from dataclasses import dataclass

from tandem.models.architecture import Architecture
from tandem.ops.tensor import DType


@dataclass(frozen=True)
class KVLayout:
    layers: int
    heads: int
    block_size: int
    head_dim: int
    dtype: DType  # the device's activations
    state_size: int = 0  # of the hidden state that each block keeps for an MTP head
    planes: int = 2  # keys and values

    @classmethod
    def of(
        cls, architecture: Architecture, block_size: int, dtype: DType, has_head: bool
    ) -> "KVLayout":
        c = architecture.config
        layers, state_size = c.num_hidden_layers + has_head, c.hidden_size * has_head
        return cls(layers, c.kv_heads, block_size, c.head_size, dtype, state_size)

    def shape(self, blocks: int) -> tuple[int, ...]:
        return (self.layers, blocks, self.planes, self.heads, self.block_size, self.head_dim)

    @property
    def value_bytes(self) -> int:
        return {"float32": 4, "bfloat16": 2}[self.dtype]

    @property
    def slab_bytes(self) -> int:
        """One head's keys, or its values, in one block and layer. A multiple of 16."""
        return self.block_size * self.head_dim * self.value_bytes

    @property
    def block_bytes(self) -> int:
        slabs = self.layers * self.planes * self.heads
        return slabs * self.slab_bytes + self.state_size * self.value_bytes
