// Norms and rotates queries and keys, and writes the KV cache. One task is one token.
#include <algorithm>
#include <cmath>
#include <vector>

#include "../attention.h"
#include "thread_pool.h"
#include "vec.h"

namespace tandem {
namespace {

void normalize(const float* x, const Bf16* weight, float eps, float* out, int width) {
  const float scale = 1 / std::sqrt(dot(x, x, width) / width + eps);
  for (int i = 0; i < width; ++i) out[i] = x[i] * scale * to_float(weight[i]);
}

void rotate(float* head, const float* cos, const float* sin, int pairs, bool interleaved) {
  for (int i = 0; i < pairs; ++i) {
    float& a = head[interleaved ? 2 * i : i];
    float& b = head[interleaved ? 2 * i + 1 : i + pairs];
    const float x = a, y = b;
    a = x * cos[i] - y * sin[i];
    b = y * cos[i] + x * sin[i];
  }
}

void write(const KVCache& cache, int block, int slab, int slot, const float* head) {
  const int dim = cache.head_dim;
  if (!cache.is_quantized()) return void(std::copy_n(head, dim, cache.vector(block, slab, slot)));
  float largest = 0;
  for (int i = 0; i < dim; ++i) largest = std::max(largest, magnitude(head[i]));
  const KVRounding round(cache.element, largest);
  std::transform(head, head + dim, cache.vector<uint8_t>(block, slab, slot), round);
  *cache.scale(block, slab, slot) = round.scale;
}

}  // namespace

void rope_cache(const State& s, float* qkv, int heads, RopeParams rope, KVCache cache, int tokens) {
  const int dim = cache.head_dim, pairs = dim / 2;
  parallel_for(tokens, [&](int64_t t) {
    const int row = s.step.token_rows[t], position = s.step.positions[t];
    if (row < 0) return;
    std::vector<float> cos(pairs), sin(pairs);
    for (int i = 0; i < pairs; ++i) {
      const float angle = rope.angle(s.step, t, i);
      cos[i] = std::cos(angle) * rope.scale;
      sin[i] = std::sin(angle) * rope.scale;
    }
    const int block = s.batch.blocks_of(row)[position / cache.block_size];
    for (int h = 0; h < heads + cache.heads; ++h) {
      float* head = qkv + (t * (heads + 2 * cache.heads) + h) * dim;
      const Bf16* norm = h < heads ? rope.q_norm : rope.k_norm;
      if (norm) normalize(head, norm, rope.eps, head, dim);
      rotate(head, cos.data(), sin.data(), pairs, rope.interleaved);
      if (h < heads) continue;
      const int slab = h - heads, slot = position % cache.block_size;
      write(cache, block, slab, slot, head);
      write(cache, block, slab + cache.heads, slot, head + cache.heads * dim);
    }
  });
}

}  // namespace tandem
