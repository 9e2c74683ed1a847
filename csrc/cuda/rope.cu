// RoPE and the cache write. Queries are rotated in place; keys and values go to the cache.
//
// blockIdx.x is the token. Dim / 8 neighbouring lanes hold a head, a vec each, and take a few
// queries, a key and its value in turn with the same angles.
#include <algorithm>

#include "../attention.h"
#include "launch.cuh"

namespace tandem {
namespace {

constexpr int kThreads = 128;

template <int Dim>
struct Rotator {
  static constexpr int kParts = Dim / 8;
  float cos[8], sin[8];  // of this lane's values; the sine is negated for the first of a pair

  __device__ Rotator(const RopeParams& rope, const Step& step) {
    constexpr int kPairs = Dim / 2;
    __shared__ float all_cos[kPairs], all_sin[kPairs];
    if (const int i = threadIdx.x; i < kPairs) {
      sincosf(rope.angle(step, blockIdx.x, i), all_sin + i, all_cos + i);
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int d = threadIdx.x % kParts * 8 + j, pair = rope.interleaved ? d / 2 : d % kPairs;
      const bool is_first = rope.interleaved ? j % 2 == 0 : d < kPairs;
      cos[j] = all_cos[pair] * rope.scale;
      sin[j] = all_sin[pair] * (is_first ? -rope.scale : rope.scale);
    }
  }

  // All lanes of a warp must call it, with a norm or all without.
  __device__ Bf16x8 operator()(Bf16x8 vec, const RopeParams& rope, const Bf16* norm) const {
    float x[8], squares = 0;
    for (int j = 0; j < 8; ++j) x[j] = to_float(vec.at[j]), squares = fmaf(x[j], x[j], squares);
    if (norm) {
      const float scale = rsqrtf(warp_sum<kParts>(squares) / Dim + rope.eps);
      const Bf16x8 weight = reinterpret_cast<const Bf16x8*>(norm)[threadIdx.x % kParts];
      for (int j = 0; j < 8; ++j) x[j] *= scale * to_float(weight.at[j]);
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float partner =
          rope.interleaved ? x[j ^ 1] : __shfl_xor_sync(kFullWarp, x[j], kParts / 2);
      vec.at[j] = to_act(fmaf(x[j], cos[j], partner * sin[j]));
    }
    return vec;
  }
};

__device__ bool any_has_overflowed(Bf16x8 vec) {
  const auto* pairs = reinterpret_cast<const __nv_bfloat162*>(vec.at);
  __nv_bfloat162 largest = __habs2(pairs[0]);
  for (int j = 1; j < 4; ++j) largest = __hmax2_nan(largest, __habs2(pairs[j]));
  return has_overflowed(__bfloat162float(__hmax_nan(largest.x, largest.y)));
}

// All lanes of a warp must call it. Those with no slab of their own pass a negative one.
template <int Dim>
__device__ void write_codes(const KVCache& cache, int block, int slab, int slot, Bf16x8 vec) {
  float largest = 0;
  for (int j = 0; j < 8; ++j) largest = fmaxf(largest, magnitude(to_float(vec.at[j])));
  const KVRounding round(cache.element, warp_max<Dim / 8>(largest));
  if (slab < 0) return;
  struct alignas(8) Codes {
    uint8_t at[8];
  } codes;
  for (int j = 0; j < 8; ++j) codes.at[j] = round(to_float(vec.at[j]));
  const int part = threadIdx.x % (Dim / 8);
  reinterpret_cast<Codes*>(cache.vector<uint8_t>(block, slab, slot))[part] = codes;
  if (part == 0) *cache.scale(block, slab, slot) = round.scale;
}

// Keys and values go to the first thread blocks along y, and queries to those from `query_block`
// on.
template <int Dim, int Queries, bool Quantized>
__global__ void rope_cache_kernel(State s, Bf16x8* qkv, int heads, RopeParams rope, KVCache cache,
                                  int query_block) {
  constexpr int kParts = Dim / 8, kStride = kThreads / kParts;
  wait_for_prior_kernels();
  const int part = threadIdx.x % kParts, kv_head = blockIdx.y * kStride + threadIdx.x / kParts;
  const int first = (blockIdx.y - query_block) * Queries * kStride + threadIdx.x / kParts;
  const auto has_query = [&](int i) { return first >= 0 && first + i * kStride < heads; };
  const bool has_key = kv_head < cache.heads;
  Bf16x8* own = qkv + int64_t{blockIdx.x} * (heads + 2 * cache.heads) * kParts + part;
  Bf16x8* own_queries = own + first * kParts;
  Bf16x8 queries[Queries] = {};
#pragma unroll
  for (int i = 0; i < Queries; ++i) {
    if (has_query(i)) queries[i] = own_queries[i * kThreads];
  }
  // Lanes with no key read the last one, since a branch would keep the loads from overlapping.
  const Bf16x8* own_key = own + (heads + min(kv_head, cache.heads - 1)) * kParts;
  Bf16x8 key = own_key[0], value = own_key[cache.heads * kParts];
  const int row = s.step.token_rows[blockIdx.x], position = s.step.positions[blockIdx.x];
  if (row < 0) return;
  const int block = s.batch.blocks_of(row)[position / cache.block_size];
  const Rotator<Dim> rotate(rope, s.step);
#pragma unroll
  for (int i = 0; i < Queries; ++i) {
    if (!__any_sync(kFullWarp, has_query(i))) break;
    const Bf16x8 rotated = rotate(queries[i], rope, rope.q_norm);
    if (has_query(i)) own_queries[i * kThreads] = rotated;
  }
  if (!__any_sync(kFullWarp, has_key)) return;
  key = rotate(key, rope, rope.k_norm);
  if (any_has_overflowed(value)) key.at[0] = to_act(NAN), value = {};  // see KVCache
  const int slot = position % cache.block_size;
  if constexpr (Quantized) {
    write_codes<Dim>(cache, block, has_key ? kv_head : -1, slot, key);
    write_codes<Dim>(cache, block, has_key ? cache.heads + kv_head : -1, slot, value);
  } else if (has_key) {
    Bf16* target = cache.vector(block, kv_head, slot);
    as_vecs(target)[part] = key;
    as_vecs(target + cache.key_to_value())[part] = value;
  }
}

// A few tokens are fastest if each lane rotates one vec, and many with more loads in flight.
template <int Dim, bool Quantized>
void run(const State& s, Bf16* qkv, int heads, RopeParams rope, KVCache cache, int tokens) {
  constexpr int kStride = kThreads * 8 / Dim;
  const int queries = tokens <= 64 ? 1 : 4, key_blocks = ceil_div(cache.heads, kStride);
  const int query_block = queries == 1 ? key_blocks : 0;
  const dim3 grid(tokens, std::max(key_blocks, query_block + ceil_div(heads, queries * kStride)));
  launch(queries == 1 ? rope_cache_kernel<Dim, 1, Quantized> : rope_cache_kernel<Dim, 4, Quantized>,
         grid, kThreads, s, as_vecs(qkv), heads, rope, cache, query_block);
}

}  // namespace

void rope_cache(const State& s, Bf16* qkv, int heads, RopeParams rope, KVCache cache, int tokens) {
  if (cache.head_dim != 64 && cache.head_dim != 128) {
    throw std::invalid_argument("the head size must be 64 or 128");
  }
  const auto small = cache.is_quantized() ? run<64, true> : run<64, false>;
  const auto large = cache.is_quantized() ? run<128, true> : run<128, false>;
  (cache.head_dim == 64 ? small : large)(s, qkv, heads, rope, cache, tokens);
}

}  // namespace tandem
