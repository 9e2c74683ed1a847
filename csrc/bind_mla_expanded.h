// The binding for the op of mla_expanded.h.
#pragma once

#ifdef TANDEM_CUDA
#include "bind_attention.h"
#include "mla_expanded.h"

namespace tandem::binding {

QuantWeights unpack_heads(const char* name, const Tensor& packed, int heads, int rows,
                          int columns) {
  const MatrixShape shape{{Element::kBf16, 0}, rows, columns, false};
  const int64_t stride = tandem::quant_weight_bytes(shape);
  return {shape, data<char>(name, packed, {heads, stride}), stride, heads, false};
}

void expanded_latent_attention(Bytes bound, Tensor scratch, Tensor full, Tensor frequencies,
                               float rope_scale, bool interleaved, Tensor rotated, int heads,
                               float scale, Tensor key_weights, Tensor value_weights, Tensor pool,
                               int layer, int first_column, int parts, Tensor out,
                               Bytes packed_chunks, int entries, int tokens, int first_key,
                               Tensor workspace, bool deterministic) {
  REQUIRE(!deterministic) << "the expanded form does not give the bits of decoding";
  REQUIRE(heads > 0 && (first_key == 0 || first_key == 1))
      << heads << " heads from key " << first_key;
  const State s = with_table(unbind(bound, entries, tokens), first_column, parts);
  const KVCache c = cache(s, pool, layer, size(scratch, 1), size(rotated, 1));
  std::vector<PromptChunk> chunks(packed_chunks.size() / sizeof(PromptChunk));
  const int first_entry = entries - static_cast<int>(chunks.size());
  REQUIRE(0 <= first_entry && first_entry < entries) << chunks.size() << " chunks";
  std::memcpy(chunks.data(), packed_chunks.data(), chunks.size() * sizeof(PromptChunk));
  for (const auto [count, context] : chunks) {
    REQUIRE(0 < count && count <= tokens && count <= context && context <= s.batch.max_length)
        << "a chunk of " << count << " tokens in a context of " << context;
  }
  const int rows = tokens * heads, head_dim = kExpandedHeadSize + c.rope_dim;
  const RotateQueriesParams queries{
      data<Act>("full", full, {rows, head_dim}),
      {data<float>("frequencies", frequencies, {c.rope_dim / 2}), rope_scale, interleaved},
      data<Act>("rotated", rotated, {rows, c.rope_dim}),
      heads,
      head_dim,
      c.rope_dim};
  tandem::expanded_latent_attention(
      {s, queries, c, unpack_heads("keys", key_weights, heads, c.head_dim, kExpandedHeadSize),
       unpack_heads("values", value_weights, heads, kExpandedHeadSize, c.head_dim),
       data<Act>("out", out, {tokens, heads * kExpandedHeadSize}), scale, chunks.data(),
       first_entry, entries, tokens, first_key,
       reinterpret_cast<char*>(data<Act>("scratch", scratch, {0, c.head_dim})),
       scratch.numel() * int64_t{sizeof(Act)}},
      unpack_workspace(workspace, deterministic));
}

}  // namespace tandem::binding

EXPORT(expanded_latent_attention, binding::expanded_latent_attention)
#endif
