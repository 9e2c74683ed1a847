// RoPE and the cache write. Queries are rotated in place; keys and values go to the cache.
//
// blockIdx.x is the token. Dim / 8 neighbouring lanes hold a head, a vec each, and take a few
// heads in turn with the same angles.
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

// All lanes of a warp must call it. Those with no slab of their own pass a negative one.
template <int Dim>
__device__ void write_int8(const KVCache& cache, int block, int slab, int slot, Bf16x8 vec) {
  float largest = 0;
  for (int j = 0; j < 8; ++j) largest = fmaxf(largest, fabsf(to_float(vec.at[j])));
  const Int8Rounding round(warp_max<Dim / 8>(largest));
  if (slab < 0) return;
  struct alignas(8) Codes {
    int8_t at[8];
  } codes;
  for (int j = 0; j < 8; ++j) codes.at[j] = round(to_float(vec.at[j]));
  const int part = threadIdx.x % (Dim / 8);
  reinterpret_cast<Codes*>(cache.vector<int8_t>(block, slab, slot))[part] = codes;
  if (part == 0) *cache.scale(block, slab, slot) = round.scale;
}

template <int Dim, int HeadsPerLane, bool Int8>
__global__ void rope_cache_kernel(State s, Bf16x8* qkv, int heads, RopeParams rope, KVCache cache) {
  constexpr int kParts = Dim / 8, kStride = kThreads / kParts;
  wait_for_prior_kernels();
  const int all_heads = heads + 2 * cache.heads, part = threadIdx.x % kParts;
  const int first = blockIdx.y * HeadsPerLane * kStride + threadIdx.x / kParts;
  Bf16x8* own = qkv + int64_t{blockIdx.x} * all_heads * kParts + part;
  Bf16x8 vecs[HeadsPerLane] = {};
#pragma unroll
  for (int i = 0; i < HeadsPerLane; ++i) {
    if (const int head = first + i * kStride; head < all_heads) vecs[i] = own[head * kParts];
  }
  const int row = s.step.token_rows[blockIdx.x], position = s.step.positions[blockIdx.x];
  if (row < 0) return;
  const int block = s.batch.blocks_of(row)[position / cache.block_size];
  const Rotator<Dim> rotate(rope, s.step);
#pragma unroll
  for (int i = 0; i < HeadsPerLane; ++i) {
    const int head = first + i * kStride;
    const bool is_value = head >= heads + cache.heads;
    if (!__all_sync(kFullWarp, is_value)) {
      const Bf16x8 rotated = rotate(vecs[i], rope, head < heads ? rope.q_norm : rope.k_norm);
      if (!is_value) vecs[i] = rotated;
    }
    // A block's value heads follow its key heads, as they do in qkv.
    const int slab = head < all_heads ? head - heads : -1, slot = position % cache.block_size;
    if constexpr (Int8) write_int8<Dim>(cache, block, slab, slot, vecs[i]);
    if (head < heads) {
      own[head * kParts] = vecs[i];
    } else if (!Int8 && head < all_heads) {
      reinterpret_cast<Bf16x8*>(cache.vector(block, slab, slot))[part] = vecs[i];
    }
  }
}

// A few tokens are fastest with a thread for each vec, and many with more loads in flight.
template <int Dim, bool Int8>
void run(const State& s, Bf16* qkv, int heads, RopeParams rope, KVCache cache, int tokens) {
  const int heads_per_lane = tokens <= 64 ? 1 : 6;
  const dim3 grid(tokens, ceil_div((heads + 2 * cache.heads) * Dim / 8, heads_per_lane * kThreads));
  launch(heads_per_lane == 1 ? rope_cache_kernel<Dim, 1, Int8> : rope_cache_kernel<Dim, 6, Int8>,
         grid, kThreads, s, reinterpret_cast<Bf16x8*>(qkv), heads, rope, cache);
}

}  // namespace

void rope_cache(const State& s, Bf16* qkv, int heads, RopeParams rope, KVCache cache, int tokens) {
  if (cache.head_dim != 64 && cache.head_dim != 128) {
    throw std::invalid_argument("the head size must be 64 or 128");
  }
  const auto small = cache.is_int8 ? run<64, true> : run<64, false>;
  const auto large = cache.is_int8 ? run<128, true> : run<128, false>;
  (cache.head_dim == 64 ? small : large)(s, qkv, heads, rope, cache, tokens);
}

}  // namespace tandem
