// Bindings for the ops of attention.h.
#pragma once

#include "attention.h"
#include "bind.h"

namespace tandem::binding {

Cache cache(const State& s, const Tensor& pool, int layer) {
  const int blocks = size(pool, 1), heads = size(pool, 3), head_dim = size(pool, 5);
  Act* all = data<Act>("pool", pool, {layer + 1, blocks, 2, heads, s.batch.block_size, head_dim});
  return {all + layer * (pool.numel() / pool.size(0)), heads, s.batch.block_size, head_dim};
}

void rope_cache(Bytes bound, Tensor qkv, Tensor frequencies, float scale, bool interleaved,
                Optional<Tensor> q_norm, Optional<Tensor> k_norm, float eps, Tensor pool, int layer,
                int tokens) {
  const State s = unbind(bound, 1, tokens);
  const Cache c = cache(s, pool, layer);
  const int heads = size(qkv, 1) / c.head_dim - 2 * c.heads;
  const Rope rope{data<float>("frequencies", frequencies, {c.head_dim / 2}),
                  scale,
                  interleaved,
                  data<Bf16>("q_norm", q_norm, {c.head_dim}),
                  data<Bf16>("k_norm", k_norm, {c.head_dim}),
                  eps};
  tandem::rope_cache(s, data<Act>("qkv", qkv, {tokens, (heads + 2 * c.heads) * c.head_dim}), heads,
                     rope, c, tokens);
}

void attention(Bytes bound, Tensor qkv, Tensor pool, int layer, Tensor out, int entries,
               int decodes, int tokens, int first_key, Tensor workspace, bool deterministic) {
  const State s = unbind(bound, entries, tokens);
  const Cache c = cache(s, pool, layer);
  const int heads = size(out, 1) / c.head_dim;
  REQUIRE(heads % c.heads == 0) << heads << " query heads for " << c.heads << " KV heads";
  REQUIRE(0 <= decodes && decodes <= entries) << decodes << " decoding entries";
  REQUIRE(first_key == 0 || first_key == 1) << "first key " << first_key;
  tandem::attention({s, data<Act>("qkv", qkv, {tokens, (heads + 2 * c.heads) * c.head_dim}),
                     data<Act>("out", out, {tokens, heads * c.head_dim}), c, heads, entries,
                     decodes, tokens, first_key},
                    scratch(workspace, deterministic));
}

}  // namespace tandem::binding

EXPORT(rope_cache, binding::rope_cache)
EXPORT(attention, binding::attention)
