// Norms and rotates queries and keys, and writes the KV cache.
#include <algorithm>
#include <cmath>
#include <vector>

#include "../attention.h"
#include "thread_pool.h"
#include "vec.h"

namespace tandem {
namespace {

float mean_square(const float* x, int width) { return dot(x, x, width) / width; }

// `weight` may be null.
void normalize(float* x, float mean_square, const Bf16* weight, const RopeParams& rope, int width) {
  const float scale = 1 / std::sqrt(mean_square + rope.eps);
  for (int i = 0; i < width; ++i) {
    x[i] = x[i] * scale * (weight ? rope.norm_offset + to_float(weight[i]) : 1);
  }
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

void qk_mean_squares(const float* qkv, QKVLayout layout, int dim, float* out, int tokens) {
  parallel_for_tokens(tokens, [&](int64_t t) {
    const float* heads = qkv + t * layout.stride() * dim;
    float queries = 0;
    for (int h = 0; h < layout.heads; ++h)
      queries += mean_square(heads + layout.query(h) * dim, dim);
    out[2 * t] = queries / layout.heads;
    out[2 * t + 1] = mean_square(heads + layout.key(0) * dim, layout.kv_heads * dim);
  });
}

bool try_rope_gemm(Product, const RopeCacheParams&, bool) { return false; }

void rope_cache(const RopeCacheParams& params, int tokens) {
  const State& s = params.state;
  const QKVLayout& layout = params.layout;
  const RopeParams& rope = params.rope;
  const KVCache& cache = params.cache;
  const int dim = cache.head_dim;
  parallel_for_tokens(tokens, [&](int64_t t) {
    const int row = s.step.token_rows[t], position = s.step.positions[t];
    if (row < 0) return;
    std::vector<float> memory(2 * rope.pairs + dim);
    float *cos = memory.data(), *sin = cos + rope.pairs, *value = sin + rope.pairs;
    for (int i = 0; i < rope.pairs; ++i) {
      const float angle = rope.angle(s.step, t, i);
      cos[i] = std::cos(angle) * rope.scale;
      sin[i] = std::sin(angle) * rope.scale;
    }
    float* heads = params.qkv + t * layout.stride() * dim;
    const auto norm_and_rotate = [&](int h, bool is_key) {
      float* head = heads + (is_key ? layout.key(h) : layout.query(h)) * dim;
      const Bf16* norm = is_key ? rope.k_norm : rope.q_norm;
      if (rope.mean_squares) {
        normalize(head, rope.mean_square(t, is_key), norm + h * dim, rope, dim);
      } else if (norm) {
        normalize(head, mean_square(head, dim), norm, rope, dim);
      }
      rotate(head, cos, sin, rope.pairs, rope.interleaved);
      return head;
    };
    for (int h = 0; h < layout.heads; ++h) norm_and_rotate(h, false);
    const int block = s.batch.blocks_of(row)[position / cache.block_size];
    const int slot = position % cache.block_size;
    for (int h = 0; h < layout.kv_heads; ++h) {
      std::copy_n(heads + layout.value(h) * dim, dim, value);
      if (rope.value_norm) normalize(value, mean_square(value, dim), nullptr, rope, dim);
      write(cache, block, h, slot, norm_and_rotate(h, true));
      write(cache, block, cache.heads + h, slot, value);
    }
  });
}

}  // namespace tandem
