"""Latent attention: the cache holds one short vector a token, and one rotated key.

No head's keys or values are ever made. Its key matrix is applied to its query instead, and its
value matrix to the weighted mean of the latent vectors. Prompts take the same way as decoding,
which costs them arithmetic and gives both the same sums.
"""

from dataclasses import dataclass, replace

from tandem.models.architecture import Architecture, Latent
from tandem.models.layers.attention import make_rotation
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import PackedLinear
from tandem.models.rope import RopeConfig
from tandem.ops.attention import LatentQueries, RopeParams
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class LatentCommons:
    """Shared by all layers."""

    latent: Latent
    rotation: RopeParams
    compressed: Tensor  # [tokens, query_rank + rank + rope_dim]
    short_queries: Tensor | None  # [tokens, query_rank]
    whole_queries: Tensor  # [tokens, heads * (key_size + rope_dim)]
    plain_queries: Tensor  # [tokens * heads, key_size]
    queries: LatentQueries
    attended: Tensor  # [tokens, heads * value_size]
    attended_by_head: Tensor  # the same as [tokens * heads, value_size]

    @classmethod
    def allocate(cls, device: Device, architecture: Architecture, tokens: int) -> "LatentCommons":
        c, latent = architecture.config, architecture.latent
        assert latent

        def zeros(*shape: int) -> Tensor:
            return device.zeros(shape, device.activations)

        heads, rope_dim = c.num_attention_heads, c.head_size
        rows, attended = tokens * heads, zeros(tokens, heads * latent.value_size)
        scale = RopeConfig.of(c).latent_sharpening() * (latent.key_size + rope_dim) ** -0.5
        return cls(
            latent,
            make_rotation(device, architecture, latent.eps),
            compressed=zeros(tokens, latent.query_rank + latent.rank + rope_dim),
            short_queries=zeros(tokens, latent.query_rank) if latent.query_rank else None,
            whole_queries=zeros(tokens, heads * (latent.key_size + rope_dim)),
            plain_queries=zeros(rows, latent.key_size),
            queries=LatentQueries(zeros(rows, latent.rank), zeros(rows, rope_dim), heads, scale),
            attended=attended,
            attended_by_head=device.kernels.view(attended.data_ptr(), (rows, latent.value_size)),
        )

    def of_layer(self, load: LayerLoader, index: int, first_key: int) -> "LatentAttention":
        return LatentAttention(load, self, index, first_key)


class LatentAttention:
    def __init__(self, load: LayerLoader, x: LatentCommons, index: int, first_key: int) -> None:
        self._kernels = load.device.kernels
        self._x = x
        self._index = index  # in the KV pool
        self._first_key = first_key
        has_short_queries = x.short_queries is not None
        self._compress = load.linear(*["q_a_proj"] * has_short_queries, "kv_a_proj_with_mqa")
        self._query = load.linear("q_b_proj" if has_short_queries else "q_proj")
        self._rotation = replace(
            x.rotation,
            q_norm=load.optional("q_a_layernorm.weight"),
            k_norm=load.optional("kv_a_layernorm.weight"),
        )
        self._absorb, self._expand = _per_head(load, x.latent, x.queries.heads)
        self._output = load.linear("o_proj")

    def fill_cache(self, normed: Tensor, batch: BoundBatch, pool: Tensor, tokens: int) -> None:
        """Writes the tokens' latent vectors and keys, and keeps their queries for `attend`."""
        x = self._x
        self._compress(normed, x.compressed, tokens)
        self._kernels.cache_latents(
            batch, x.compressed, self._rotation, x.short_queries, pool, self._index, tokens
        )
        if x.short_queries is None:
            self._query(normed, x.whole_queries, tokens)

    def attend(self, batch: BoundBatch, pool: Tensor, shape: StepShape, out: Tensor) -> None:
        x, kernels, tokens = self._x, self._kernels, shape.tokens
        if x.short_queries is not None:
            self._query(x.short_queries, x.whole_queries, tokens)
        parts = (x.plain_queries, x.queries.rotated)
        kernels.split_queries(batch, x.whole_queries, x.rotation, parts, tokens)
        self._absorb(x.plain_queries, x.queries.absorbed, tokens)
        kernels.latent_attention(batch, x.queries, pool, self._index, shape, self._first_key)
        self._expand(x.queries.absorbed, x.attended_by_head, tokens)
        self._output(x.attended, out, tokens)


def _per_head(load: LayerLoader, latent: Latent, heads: int) -> tuple[PackedLinear, PackedLinear]:
    """The heads' key matrices, transposed, and their value matrices."""
    size = latent.key_size
    both = load.device.library.cast(load.read("kv_b_proj.weight"), "bfloat16")
    both = both.reshape([heads, size + latent.value_size, latent.rank])
    keys = [both[head, :size].t().contiguous() for head in range(heads)]
    return load.stack(keys), load.stack([both[head, size:].contiguous() for head in range(heads)])
