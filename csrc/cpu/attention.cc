// Paged causal attention. One task is one token, with a group of query heads that share a KV head.
//
// Prompt, decode and verify tokens all take this path, read only the cache, and sum over positions
// in order. A token's result therefore depends on nothing but its position and its context.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "../attention.h"
#include "thread_pool.h"
#include "vec.h"

namespace tandem {
namespace {

// Turns scores into unnormalized weights and returns their sum, with that of any sink.
float exponentiate(float* scores, int size, float scale, const Bf16* sink) {
  Vec tops = splat(scores[0]);
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) tops = load(scores + i) > tops ? load(scores + i) : tops;
  float top = scores[0];
  for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, tops[lane]);
  for (; i < size; ++i) top = std::max(top, scores[i]);

  Vec total{};
  for (i = 0; i < size; i += kLanes) {
    store(scores + i, exponential((load(scores + i, size - i) - top) * scale), size - i);
    total += load(scores + i, size - i);
  }
  return sum_lanes(total) + (sink ? std::exp(to_float(*sink) - top * scale) : 0);
}

// out[0 : Vectors * kLanes] += the weighted sum of `count` values that lie `stride` apart.
template <int Vectors>
void accumulate(float* out, const float* weights, const float* values, int count, int stride) {
  Vec sums[Vectors];
  for (int v = 0; v < Vectors; ++v) sums[v] = load(out + v * kLanes);
  for (int i = 0; i < count; ++i) {
    for (int v = 0; v < Vectors; ++v) {
      sums[v] = multiply_add(splat(weights[i]), load(values + i * stride + v * kLanes), sums[v]);
    }
  }
  for (int v = 0; v < Vectors; ++v) store(out + v * kLanes, sums[v]);
}

// `fp8_to_float` of kLanes codes. No step makes a subnormal float, which would be slow.
Vec load_fp8_codes(const int8_t* codes) {
  Bits bits;
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = codes[lane];  // extends the sign
  const Vec normal = (Vec)(((bits & 0x7f) << 20) + (120 << 23));
  const Vec subnormal = normal + normal - 0x1p-6f;  // the lesser just where the exponent is 0
  return (Vec)((Bits)(subnormal < normal ? subnormal : normal) | (bits & 0x80000000));
}

// `count` vectors of a slab as floats, valid until this thread's next call.
const float* read(const KVCache& cache, int block, int slab, int slot, int count) {
  if (!cache.is_quantized()) return cache.vector(block, slab, slot);
  const int dim = cache.head_dim;
  thread_local std::vector<float> memory;
  memory.resize(std::max(memory.size(), size_t{1} * count * dim));
  float* __restrict out = memory.data();
  const int8_t* __restrict codes = cache.vector<int8_t>(block, slab, slot);
  const float* scales = cache.scale(block, slab, slot);
  for (int i = 0; i < count * dim; i += 16) {
    const float scale = scales[i / dim];
    if (cache.element == KVElement::kFp8) {
      for (int j = i; j < i + 16; j += kLanes) store(out + j, load_fp8_codes(codes + j) * scale);
    } else {
      for (int j = i; j < i + 16; ++j) out[j] = codes[j] * scale;
    }
  }
  return out;
}

// Turns one head's scores for the keys from `begin` on into weights, and returns their sum.
float softmax_weights(const AttentionParams& a, int head, float* scores, int begin, int size) {
  for (int i = 0; a.soft_cap && i < size; ++i) {
    scores[i] = std::tanh(scores[i] * (a.scale / a.soft_cap));
  }
  std::fill_n(scores, std::max(a.first_key - begin, 0), -INFINITY);
  const Bf16* sink = a.sinks ? a.sinks + head : nullptr;
  return exponentiate(scores, size, a.soft_cap ? a.soft_cap : a.scale, sink);
}

void apply_gate(float* out, const float* gate, int dim) {
  for (int d = 0; d < dim; d += kLanes) {
    store(out + d, load(out + d) / (1 + exponential(-load(gate + d))));
  }
}

// Dim is the head size where it is known when compiling, else 0.
template <int Dim>
void attend(const AttentionParams& a, int64_t token, int first_head, int group) {
  const int row = a.state.step.token_rows[token];
  if (row < 0) return;
  const KVCache& cache = a.cache;
  const int dim = Dim ? Dim : cache.head_dim, rope_dim = cache.rope_dim;
  const int position = a.state.step.positions[token], begin = a.window_start(position);
  const int context = (a.last_keys ? a.last_keys[token] : position) + 1 - begin;
  const int key_slab = first_head / (a.heads / cache.heads);
  const int* blocks = a.state.batch.blocks_of(row);
  const int64_t index = token * a.heads + first_head;
  const int query_step = dim << a.gated;
  const float* queries = a.queries + token * a.stride * dim + first_head * query_step;
  float* out = a.out + index * dim;

  thread_local std::vector<float> memory;
  memory.resize(std::max(memory.size(), size_t{1} * group * (context + 1)));
  float *scores = memory.data(), *totals = scores + group * context;
  const auto each_block = [&](int slab, auto visit) {
    for (int first = 0, count; first < context; first += count) {
      const int block = blocks[(begin + first) / cache.block_size];
      const int slot = (begin + first) % cache.block_size;
      count = std::min(cache.block_size - slot, context - first);
      const float* vectors = read(cache, block, slab, slot, count);
      for (int g = 0; g < group; ++g) visit(g, block, vectors, scores + g * context + first, count);
    }
  };

  each_block(key_slab, [&](int g, int block, const float* keys, float* score, int count) {
    for (int i = 0; i < count; ++i) score[i] = dot(queries + g * query_step, keys + i * dim, dim);
    for (int i = 0; rope_dim && i < count; ++i) {  // latent attention has no window
      score[i] += dot(a.rotated + (index + g) * rope_dim, cache.rotated(block, i), rope_dim);
    }
  });
  for (int g = 0; g < group; ++g) {
    totals[g] = softmax_weights(a, first_head + g, scores + g * context, begin, context);
  }
  std::fill(out, out + group * dim, 0.0f);
  const int value_slab = key_slab + cache.slabs - cache.heads;
  each_block(value_slab, [&](int g, int, const float* values, const float* weights, int count) {
    constexpr int kVectors = Dim ? 64 / kLanes : 1;
    for (int d = 0; d < dim; d += kVectors * kLanes) {
      accumulate<kVectors>(out + g * dim + d, weights, values + d, count, dim);
    }
  });
  for (int g = 0; g < group; ++g) {
    for (int d = 0; d < dim; ++d) out[g * dim + d] /= totals[g];
    if (a.gated) apply_gate(out + g * dim, queries + g * query_step + dim, dim);
  }
}

}  // namespace

void attention(const AttentionParams& a, Workspace) {
  const auto run = a.cache.head_dim == 64    ? attend<64>
                   : a.cache.head_dim == 128 ? attend<128>
                   : a.cache.head_dim == 256 ? attend<256>
                   : a.cache.head_dim == 512 ? attend<512>
                                             : attend<0>;
  // All of MLA's heads share one KV head, and as one group they would keep a decoding token on one
  // thread.
  const int group = a.cache.rope_dim ? std::gcd(a.heads, 8) : a.heads / a.cache.heads;
  // Group by group, so that neighbouring tasks read the same keys.
  parallel_for(a.tokens * (a.heads / group),
               [&](int i) { run(a, i % a.tokens, i / a.tokens * group, group); });
}

void latent_attention(const AttentionParams& a, const RotateQueriesParams& rotation,
                      Workspace workspace) {
  rotate_queries(a.state, rotation, a.tokens);
  attention(a, workspace);
}

}  // namespace tandem
