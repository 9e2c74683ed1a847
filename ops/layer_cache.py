"""Where one layer's cache lies in the KV pool. engine/kv_cache/kv_layout.py decides that."""

from typing import NamedTuple

from tandem.ops.tensor import Tensor


class AttentionCache(NamedTuple):
    """A slab may end in padding."""

    pool: Tensor  # [layers, blocks, planes, heads, a slab's values], typed as its vectors are
    layer: int
    first_column: int = 0  # where the layer's table starts in a row of the batch's `block_table`
    parts: int = 1  # its blocks hold the batch's block size over this many tokens


class StateCache(NamedTuple):
    """A recurrent state, which spans many blocks. csrc/paged_state.h finds its bytes."""

    pool: Tensor  # [layers, blocks, planes, heads, a slab's bytes] uint8
    layer: int  # its place among the recurrent ones
    heads: int  # the state's own, which the pool's heads divide
    head_bytes: int  # with the room for a step's tokens


LayerCache = AttentionCache | StateCache
