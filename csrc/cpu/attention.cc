// Paged causal attention. One task is one token and one KV head, with that head's group of queries.
//
// Prompt, decode and verify tokens all take this path, read only the cache, and sum over positions
// in order. A token's result therefore depends on nothing but its position and its context.
#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "../attention.h"
#include "threads.h"
#include "vec.h"

namespace tandem {
namespace {

// Turns scores into unnormalized weights and returns their sum.
float exponentiate(float* scores, int size, float scale) {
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
  return sum_lanes(total);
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

// Dim is the head size where it is known when compiling, else 0.
template <int Dim>
void attend(const Attention& a, int64_t token, int kv_head) {
  const int row = a.state.step.token_rows[token];
  if (row < 0) return;
  const Cache& cache = a.cache;
  const int dim = Dim ? Dim : cache.head_dim, group = a.heads / cache.heads;
  const int context = a.state.step.positions[token] + 1;
  const int* blocks = a.state.batch.blocks_of(row);
  const float* queries = a.qkv + (token * (a.heads + 2 * cache.heads) + kv_head * group) * dim;
  float* out = a.out + (token * a.heads + kv_head * group) * dim;

  thread_local std::vector<float> memory;
  memory.resize(std::max(memory.size(), size_t{1} * group * (context + 1)));
  float *scores = memory.data(), *totals = scores + group * context;
  const auto each_block = [&](auto visit) {
    for (int first = 0; first < context; first += cache.block_size) {
      const float* keys = cache.key(blocks[first / cache.block_size], kv_head, 0);
      const int count = std::min(cache.block_size, context - first);
      for (int g = 0; g < group; ++g) visit(g, keys, scores + g * context + first, count);
    }
  };

  each_block([&](int g, const float* keys, float* score, int count) {
    for (int i = 0; i < count; ++i) score[i] = dot(queries + g * dim, keys + i * dim, dim);
  });
  for (int g = 0; g < group; ++g) {
    std::fill_n(scores + g * context, a.first_key, -INFINITY);
    totals[g] = exponentiate(scores + g * context, context, 1 / std::sqrt(float(dim)));
  }
  std::fill(out, out + group * dim, 0.0f);
  each_block([&](int g, const float* keys, const float* weights, int count) {
    constexpr int kVectors = Dim ? 64 / kLanes : 1;
    for (int d = 0; d < dim; d += kVectors * kLanes) {
      accumulate<kVectors>(out + g * dim + d, weights, keys + cache.key_to_value() + d, count, dim);
    }
  });
  for (int g = 0; g < group; ++g) {
    for (int d = 0; d < dim; ++d) out[g * dim + d] /= totals[g];
  }
}

}  // namespace

void attention(const Attention& a, Workspace) {
  const int dim = a.cache.head_dim;
  if (dim % 16) throw std::invalid_argument("the head size must be a multiple of 16");
  const auto run = dim == 64 ? attend<64> : dim == 128 ? attend<128> : attend<0>;
  // Head by head, so that neighbouring tasks read the same keys.
  parallel_for(a.tokens * a.cache.heads, [&](int i) { run(a, i % a.tokens, i / a.tokens); });
}

}  // namespace tandem
