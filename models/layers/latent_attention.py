"""Multi-head latent attention (MLA): the cache holds a latent vector and a rotated key a token.

In the absorbed form no head's keys or values are computed. Its key matrix is absorbed into its
query, and its value matrix is applied to the weighted mean of the latent vectors. Decoding takes
that form, and so do prompts where both must have the same sums. Otherwise Hopper expands a prompt's
context to keys and values, if that is cheaper.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from tandem.models.layers.attention import make_rope_params
from tandem.models.layers.latent_expansion import ExpansionCosts
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import PackedLinear
from tandem.models.layers.lora import LoraState
from tandem.models.layers.norm import run_norm
from tandem.models.lora.slot_layout import LoraPart
from tandem.models.specs.latent_attention import MLASpec
from tandem.ops.attention import MIN_EXPANSION_TOKENS, LatentQueries, RopeParams
from tandem.ops.batch import BoundBatch, PromptChunk, StepShape
from tandem.ops.device import Device
from tandem.ops.layer_cache import AttentionCache
from tandem.ops.quant_gemm import DeferredNorm
from tandem.ops.tensor import Tensor
from tandem.ops.tensor_library import Array

_PER_HEAD = "kv_b_proj.weight"


@dataclass(frozen=True)
class LatentAttentionBuffers:
    """RoPE's parameters and the activation buffers, which all layers share."""

    latent: MLASpec
    rope_params: RopeParams
    compressed: Tensor  # [tokens, query_rank + rank + rope_dim]
    latent_queries: Tensor | None  # [tokens, query_rank]
    full_queries: Tensor  # [tokens, heads * (key_size + rope_dim)]
    queries: LatentQueries
    attended: Tensor  # [tokens, heads * value_size]
    attended_by_head: Tensor  # the same as [tokens * heads, value_size]
    count_expanded: Callable[[tuple[PromptChunk, ...]], int] | None  # None if none can be

    @classmethod
    def allocate(cls, device: Device, latent: MLASpec, tokens: int) -> "LatentAttentionBuffers":
        def zeros(*shape: int) -> Tensor:
            return device.zeros(shape, device.activations)

        heads, rope_dim = latent.heads, latent.rope_dim
        rows, attended = tokens * heads, zeros(tokens, heads * latent.value_size)
        head_dim = latent.key_size + rope_dim
        full_queries = zeros(tokens, heads * head_dim)
        by_head = device.kernels.view(full_queries.data_ptr(), (rows, head_dim))
        count_expanded, least = None, 0
        if latent.is_expandable and device.kernels.can_expand_latents():
            costs = ExpansionCosts(latent, device.attention_rows)
            count_expanded = lru_cache(1)(costs.count_expanded)  # all layers ask the same
            least = MIN_EXPANSION_TOKENS * heads
        absorbed, rotated = zeros(max(rows, least), latent.rank), zeros(rows, rope_dim)
        scale = latent.rope.latent_score_scale() * head_dim**-0.5
        return cls(
            latent,
            make_rope_params(device, latent.rope, rope_dim, latent.interleaved, latent.eps),
            compressed=zeros(tokens, latent.query_rank + latent.rank + rope_dim),
            latent_queries=zeros(tokens, latent.query_rank) if latent.query_rank else None,
            full_queries=full_queries,
            queries=LatentQueries(by_head, absorbed, rotated, heads, scale),
            attended=attended,
            attended_by_head=device.kernels.view(attended.data_ptr(), (rows, latent.value_size)),
            count_expanded=count_expanded,
        )

    def build_layer(self, loader: LayerLoader, first_key: int) -> "LatentAttention":
        return LatentAttention(loader, self, first_key)


class LatentAttention:
    def __init__(
        self, loader: LayerLoader, buffers: LatentAttentionBuffers, first_key: int
    ) -> None:
        self._kernels = loader.device.kernels
        self._buffers = buffers
        self._first_key = first_key  # earlier positions are never attended to
        has_latent_queries = buffers.latent_queries is not None
        self._compress = loader.linear(*["q_a_proj"] * has_latent_queries, "kv_a_proj_with_mqa")
        self._query = loader.linear("q_b_proj" if has_latent_queries else "q_proj")
        self._rope_params = replace(
            buffers.rope_params,
            q_norm=loader.optional_weight("q_a_layernorm.weight"),
            k_norm=loader.optional_weight("kv_a_layernorm.weight"),
        )
        self._absorb, self._expand = _load_per_head(loader, buffers.latent)
        self._lora = loader.lora and _PerHeadLora(loader, loader.lora, buffers)
        self._output = loader.linear("o_proj")

    def fill_cache(
        self, norm: DeferredNorm, batch: BoundBatch, cache: AttentionCache, tokens: int
    ) -> None:
        """Writes the tokens' latent vectors and keys, and keeps their queries for `attend`."""
        buffers = self._buffers
        if buffers.latent_queries is None:
            self._query(run_norm(self._kernels, norm, tokens), buffers.full_queries, tokens)
            self._compress(norm.out, buffers.compressed, tokens)
        else:
            self._compress.after_norm(norm, buffers.compressed, tokens)
        self._kernels.cache_latents(
            batch,
            buffers.compressed,
            self._rope_params,
            buffers.latent_queries,
            cache,
            tokens,
        )

    def attend(
        self, batch: BoundBatch, cache: AttentionCache, shape: StepShape, out: Tensor
    ) -> None:
        buffers, kernels, tokens = self._buffers, self._kernels, shape.tokens
        if buffers.latent_queries is not None:
            self._query(buffers.latent_queries, buffers.full_queries, tokens)
        chunks = self._expanded_chunks(shape)
        if entries := shape.entries - len(chunks):
            rest = tokens - sum(chunk.tokens for chunk in chunks)
            self._attend_absorbed(batch, cache, StepShape(entries, shape.decodes, 0, rest))
        if chunks:  # last, since `rest` is only a bound and may reach into these chunks
            weights = (self._absorb.weights, self._expand.weights)
            inputs = (batch, buffers.queries, buffers.rope_params, weights, cache)
            kernels.expanded_latent_attention(
                *inputs, buffers.attended, replace(shape, chunks=chunks), self._first_key
            )
        self._output(buffers.attended, out, tokens)

    def _expanded_chunks(self, shape: StepShape) -> tuple[PromptChunk, ...]:
        """Adapters apply only to the absorbed form."""
        count_expanded, chunks = self._buffers.count_expanded, shape.chunks
        if not count_expanded or not chunks or shape.has_adapters:
            return ()
        return chunks[len(chunks) - count_expanded(chunks) :]

    def _attend_absorbed(self, batch: BoundBatch, cache: AttentionCache, shape: StepShape) -> None:
        buffers, kernels, tokens = self._buffers, self._kernels, shape.tokens
        queries = buffers.queries
        self._absorb(queries.full, queries.absorbed, tokens)  # the part that RoPE leaves alone
        if self._lora:
            self._lora.absorb(tokens)
        kernels.latent_attention(batch, queries, buffers.rope_params, cache, shape, self._first_key)
        self._expand(queries.absorbed, buffers.attended_by_head, tokens)
        if self._lora:
            self._lora.expand(tokens)


def _load_per_head(loader: LayerLoader, latent: MLASpec) -> list[PackedLinear]:
    """The heads' key matrices, transposed, and their value matrices."""
    heads, size, rank = latent.heads, latent.key_size, latent.rank

    def split() -> tuple[list[Array], list[Array]]:
        kv_b = loader.device.library.cast(loader.read(_PER_HEAD), "bfloat16")
        kv_b = kv_b.reshape([heads, size + latent.value_size, rank])
        keys = [kv_b[head, :size].t().contiguous() for head in range(heads)]
        return keys, [kv_b[head, size:].contiguous() for head in range(heads)]

    return loader.stacked_linears(heads, [(rank, size), (latent.value_size, rank)], split)


class _PerHeadLora:
    """An adapter's share of each head's key and value matrix, which is absorbed likewise."""

    def __init__(
        self, loader: LayerLoader, state: LoraState, buffers: LatentAttentionBuffers
    ) -> None:
        latent, name, shape = buffers.latent, loader.prefix + _PER_HEAD, loader.shape(_PER_HEAD)
        size, rank, keys, values = latent.key_size, latent.rank, [], []
        for head in range(latent.heads):
            rows = range(shape[0])[head * (size + latent.value_size) :][: size + latent.value_size]
            query = head * (size + latent.rope_dim)
            keys.append(LoraPart(name, shape, rows[:size], query, head * rank, is_transposed=True))
            values.append(LoraPart(name, shape, rows[size:], head * rank, head * latent.value_size))
        by_token = (buffers.attended.shape[0], latent.heads * rank)
        absorbed = loader.device.kernels.view(buffers.queries.absorbed.data_ptr(), by_token)
        self.absorb = partial(state.add, state.add_parts(keys), buffers.full_queries, absorbed)
        self.expand = partial(state.add, state.add_parts(values), absorbed, buffers.attended)
