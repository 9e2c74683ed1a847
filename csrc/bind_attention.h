// Bindings for the ops of attention.h and mla.h.
#pragma once

#include "attention.h"
#include "bind.h"
#include "bind_matmul.h"

namespace tandem::binding {

// The batch as one layer sees it: with its own block table, and its own block size.
State with_table(State s, int first_column, int parts) {
  REQUIRE(0 <= first_column && first_column < s.batch.max_blocks) << "column " << first_column;
  REQUIRE(parts > 0 && s.batch.block_size % parts == 0) << parts << " parts of a block";
  s.batch.block_table += first_column;
  s.batch.block_size /= parts;
  return s;
}

// The pool is [layers, blocks, planes, heads, a slab's values]. A quantized one has a slab's bytes
// there, typed as FP8 or, for int8, as plain bytes.
KVCache cache(const State& s, const Tensor& pool, int layer, int head_dim, int rope_dim = 0) {
  REQUIRE(pool.ndim() == 5 && layer >= 0) << "not a pool, or not one of its layers";
  REQUIRE(head_dim > 0 && head_dim % 16 == 0 && rope_dim % 16 == 0)
      << "head sizes of " << head_dim << " and " << rope_dim << " are no multiples of 16";
  const KVElement element = pool.dtype() == dtype_of<char>()  ? KVElement::kInt8
                            : pool.dtype() == dtype_of<Fp8>() ? KVElement::kFp8
                                                              : KVElement::kAct;
  const bool is_quantized = element != KVElement::kAct;
  const int blocks = size(pool, 1), slots = s.batch.block_size, act = sizeof(Act);
  const int planes = rope_dim ? 1 : 2, heads = rope_dim ? 1 : size(pool, 3);
  const int token_bytes = (is_quantized ? head_dim + 4 : head_dim * act) + rope_dim * act;
  const int bytes = size(pool, 4) * (is_quantized ? 1 : act);
  REQUIRE(bytes >= slots * token_bytes && bytes % 16 == 0)
      << "a slab of " << bytes << " bytes for " << slots << " tokens of " << token_bytes;
  const std::initializer_list<int64_t> shape{layer + 1, blocks, planes, heads,
                                             is_quantized ? bytes : bytes / act};
  char* all = element == KVElement::kInt8 ? data<char>("pool", pool, shape)
              : element == KVElement::kFp8
                  ? reinterpret_cast<char*>(data<Fp8>("pool", pool, shape))
                  : reinterpret_cast<char*>(data<Act>("pool", pool, shape));
  const int slabs = planes * heads;
  all += int64_t{layer} * blocks * slabs * bytes;
  return {all, heads, slots, head_dim, rope_dim, element, slabs, bytes};
}

// The heads that `qkv` has room for, beside the keys and values of `kv_heads`.
QKVLayout qkv_layout(const Tensor& qkv, int head_dim, int kv_heads, bool gated,
                     bool keys_as_values) {
  REQUIRE(head_dim > 0 && kv_heads >= 0) << kv_heads << " KV heads of " << head_dim;
  const int heads = (size(qkv, 1) / head_dim - kv_heads * (keys_as_values ? 1 : 2)) / (1 + gated);
  REQUIRE(heads > 0) << "qkv has no room for queries";
  return {heads, kv_heads, gated, keys_as_values};
}

void qk_mean_squares(Tensor qkv, bool gated, bool keys_as_values, int kv_heads, int head_dim,
                     Tensor out, int tokens) {
  REQUIRE(kv_heads > 0) << kv_heads << " KV heads";
  REQUIRE(head_dim % 16 == 0) << "a head size of " << head_dim << " is no multiple of 16";
  const QKVLayout layout = qkv_layout(qkv, head_dim, kv_heads, gated, keys_as_values);
  tandem::qk_mean_squares(data<Act>("qkv", qkv, {tokens, layout.stride() * head_dim}), layout,
                          head_dim, data<float>("out", out, {tokens, 2}), tokens);
}

void rope_cache(Bytes bound, Optional<Tensor> x, Optional<Tensor> weight, Optional<Tensor> squares,
                int norm_width, float norm_eps, Tensor qkv, bool gated, bool keys_as_values,
                int lone_query_size, Tensor frequencies, float scale, bool interleaved,
                int unrotated, int spatial_pairs, int height_pairs, int width_pairs,
                int position_offset, Optional<Tensor> q_norm, Optional<Tensor> k_norm, float eps,
                float norm_offset, bool value_norm, Optional<Tensor> mean_squares, Tensor pool,
                int layer, int first_column, int parts, int tokens, Tensor workspace,
                bool deterministic) {
  const State s = with_table(unbind(bound, 1, tokens), first_column, parts);
  REQUIRE(unrotated >= 0) << unrotated << " unrotated values";
  const int pairs = size(frequencies, 0), dim = 2 * pairs + unrotated;
  const KVCache c = cache(s, pool, layer, dim);
  const QKVLayout layout =
      qkv_layout(qkv, dim, lone_query_size ? 0 : c.heads, gated, keys_as_values);
  const bool spans_heads = mean_squares.has_value();
  const int ranks = spans_heads ? size(mean_squares.value(), 1) / 2 : 1;
  REQUIRE(!spans_heads || (ranks > 0 && q_norm.has_value() && k_norm.has_value()))
      << "mean squares go with both norms";
  const RopeParams rope{data<float>("frequencies", frequencies, {pairs}),
                        scale,
                        interleaved,
                        data<Bf16>("q_norm", q_norm, {spans_heads ? layout.heads * dim : dim}),
                        data<Bf16>("k_norm", k_norm, {spans_heads ? c.heads * dim : dim}),
                        eps,
                        pairs,
                        spatial_pairs,
                        height_pairs,
                        width_pairs,
                        norm_offset,
                        value_norm,
                        data<float>("mean_squares", mean_squares, {tokens, 2 * ranks}),
                        ranks,
                        position_offset};
  const int width = layout.stride() * dim;
  const RopeCacheParams params{s,
                               data<Act>("qkv", qkv, {tokens, width}),
                               unpack_scales(squares, norm_width, norm_eps, tokens),
                               layout,
                               rope,
                               c};
  REQUIRE(!spans_heads || !(x.has_value() || squares.has_value()))
      << "mean squares are those of finished projections";
  REQUIRE(!gated || !squares.has_value()) << "a folded norm would leave the gates unscaled";
  if (x.has_value()) {
    REQUIRE(weight.has_value()) << "x needs a weight";
    if (try_rope_gemm(unpack_product(*x, *weight, width, tokens), params, deterministic)) return;
    matmul(*x, *weight, {}, qkv, tokens, workspace, deterministic);
  }
  tandem::rope_cache(params, tokens);
}

const AttentionParams& checked(const AttentionParams& a) {
  REQUIRE(a.heads > 0 && a.heads % a.cache.heads == 0)
      << a.heads << " query heads for " << a.cache.heads << " KV heads";
  REQUIRE(0 <= a.decodes && a.decodes <= a.entries) << a.decodes << " decoding entries";
  REQUIRE(a.first_key == 0 || a.first_key == 1) << "first key " << a.first_key;
  return a;
}

void attention(Bytes bound, Tensor qkv, bool gated, bool keys_as_values, int lone_query_size,
               float scale, int window, float soft_cap, Optional<Tensor> sinks,
               Optional<Tensor> last_keys, Tensor pool, int layer, int first_column, int parts,
               Tensor out, int entries, int decodes, int tokens, int first_key, Tensor workspace,
               bool deterministic) {
  const State s = with_table(unbind(bound, entries, tokens), first_column, parts);
  REQUIRE(scale >= 0 && window >= 0 && soft_cap >= 0) << "a negative scale, window or soft cap";
  const int keys_and_values = size(qkv, 1) - size(out, 1) * (1 + gated);
  const int dim = lone_query_size ? lone_query_size
                                  : keys_and_values / (size(pool, 3) * (keys_as_values ? 1 : 2));
  const KVCache c = cache(s, pool, layer, dim);
  const QKVLayout layout =
      qkv_layout(qkv, dim, lone_query_size ? 0 : c.heads, gated, keys_as_values);
  const int heads = layout.heads, stride = layout.stride();
  const AttentionParams a{s,        data<Act>("qkv", qkv, {tokens, stride * dim}),
                          nullptr,  data<Act>("out", out, {tokens, heads * dim}),
                          c,        heads,
                          stride,   scale ? scale : 1 / sqrtf(dim),
                          entries,  decodes,
                          tokens,   first_key,
                          window,   data<int>("last_keys", last_keys, {tokens}),
                          soft_cap, data<Bf16>("sinks", sinks, {heads}),
                          gated};
  tandem::attention(checked(a), unpack_workspace(workspace, deterministic));
}

void cache_latents(Bytes bound, Tensor x, Tensor frequencies, float scale, bool interleaved,
                   Optional<Tensor> q_norm, Tensor k_norm, float eps, Optional<Tensor> queries,
                   Tensor pool, int layer, int first_column, int parts, int tokens) {
  const State s = with_table(unbind(bound, 1, tokens), first_column, parts);
  const KVCache c = cache(s, pool, layer, size(k_norm, 0), 2 * size(frequencies, 0));
  REQUIRE(q_norm.has_value() == queries.has_value()) << "q_norm and queries go together";
  const int query_rank = q_norm.has_value() ? size(q_norm.value(), 0) : 0;
  const RopeParams rope{data<float>("frequencies", frequencies, {c.rope_dim / 2}),
                        scale,
                        interleaved,
                        data<Bf16>("q_norm", q_norm, {query_rank}),
                        data<Bf16>("k_norm", k_norm, {c.head_dim}),
                        eps};
  tandem::cache_latents(s,
                        {data<Act>("x", x, {tokens, query_rank + c.head_dim + c.rope_dim}), rope,
                         data<Act>("queries", queries, {tokens, query_rank}), query_rank, c},
                        tokens);
}

void latent_attention(Bytes bound, Tensor x, Tensor full, Tensor frequencies, float rope_scale,
                      bool interleaved, Tensor rotated, int heads, float scale, Tensor pool,
                      int layer, int first_column, int parts, int entries, int decodes, int tokens,
                      int first_key, Tensor workspace, bool deterministic) {
  const State s = with_table(unbind(bound, entries, tokens), first_column, parts);
  const KVCache c = cache(s, pool, layer, size(x, 1), size(rotated, 1));
  const int rows = tokens * heads, full_dim = size(full, 1);
  REQUIRE(c.rope_dim <= full_dim && full_dim % 8 == 0)
      << "RoPE on " << c.rope_dim << " of " << full_dim;
  const RotateQueriesParams rotation{
      data<Act>("full", full, {rows, full_dim}),
      {data<float>("frequencies", frequencies, {c.rope_dim / 2}), rope_scale, interleaved},
      data<Act>("rotated", rotated, {rows, c.rope_dim}),
      heads,
      full_dim,
      c.rope_dim};
  Act* absorbed = data<Act>("x", x, {rows, c.head_dim});
  const AttentionParams a{s,     absorbed, rotation.rotated, absorbed, c,      heads,
                          heads, scale,    entries,          decodes,  tokens, first_key};
  tandem::latent_attention(checked(a), rotation, unpack_workspace(workspace, deterministic));
}

}  // namespace tandem::binding

EXPORT(qk_mean_squares, binding::qk_mean_squares)
EXPORT(rope_cache, binding::rope_cache)
EXPORT(attention, binding::attention)
EXPORT(cache_latents, binding::cache_latents)
EXPORT(latent_attention, binding::latent_attention)
