// What the kernels that rotate queries and keys share, so that they give the same bits.
#pragma once

#include "../attention.h"
#include "folded_norm.cuh"

namespace tandem {

struct Rotation {
  float cos, sin;

  // The special function unit is exact to 1e-6 within one turn. Whole turns go first, by 2 pi in
  // two parts.
  __device__ static Rotation by(float angle, float scale) {
    constexpr float kRounder = 0x1.8p23f;
    const float turns = __fadd_rn(fmaf(angle, 0.15915494f, kRounder), -kRounder);
    const float rest = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
    return {__fmul_rn(__cosf(rest), scale), __fmul_rn(__sinf(rest), scale)};
  }

  // For the first value of a pair.
  __device__ Rotation inverse() const { return {cos, -sin}; }
  __device__ float operator()(float x, float partner) const {
    return fmaf(x, cos, __fmul_rn(partner, sin));
  }
};

__device__ inline float add_squares(Bf16x8 vec, float squares = 0) {
  for (const float x : to_floats(vec).at) squares = fmaf(x, x, squares);
  return squares;
}

// What multiplies a head under an RMSNorm. Its `mean_square` is from before the token's `scale`.
__device__ inline float head_scale(const RopeParams& rope, float scale, float mean_square) {
  return __fmul_rn(scale, rsqrtf(fmaf(__fmul_rn(scale, scale), mean_square, rope.eps)));
}

// A vec of a query or key before its rotation. Without a norm, the `weights` must be zeros.
__device__ inline F32x8 scaled(const RopeParams& rope, Bf16x8 x, float scale, bool has_norm,
                               Bf16x8 weights) {
  const float base = has_norm ? __fmul_rn(scale, rope.norm_offset) : scale;
  const F32x8 factors = to_floats(weights);
  F32x8 out = to_floats(x);
  for (int j = 0; j < 8; ++j) out.at[j] = __fmul_rn(out.at[j], fmaf(scale, factors.at[j], base));
  return out;
}

__device__ inline bool any_has_overflowed(Bf16x8 vec) {
  const auto* pairs = reinterpret_cast<const __nv_bfloat162*>(vec.at);
  __nv_bfloat162 largest = __habs2(pairs[0]);
  for (int j = 1; j < 4; ++j) largest = __hmax2_nan(largest, __habs2(pairs[j]));
  return has_overflowed(__bfloat162float(__hmax_nan(largest.x, largest.y)));
}

// Scales a vec of a value. One that overflows becomes zeros, and its key must get a NaN (see
// KVCache).
__device__ inline bool scale_value(Bf16x8& vec, float scale) {
  F32x8 values = to_floats(vec);
  for (float& x : values.at) x *= scale;
  vec = to_act(values);
  const bool has_overflowed = any_has_overflowed(vec);
  if (has_overflowed) vec = {};
  return has_overflowed;
}

// One lane's share of a head: a vec, or two of the widest heads. Lanes past the end hold zeros.
template <int Dim>
struct Head {
  static constexpr int kParts = Dim / 8, kLanes = Dim <= 64 ? 8 : Dim <= 128 ? 16 : 32;
  static constexpr int kVecs = (kParts + kLanes - 1) / kLanes;
  Bf16x8 vecs[kVecs];

  __device__ static int part(int v) { return threadIdx.x % kLanes + v * kLanes; }
  __device__ static bool has(int v) { return kParts % kLanes == 0 || part(v) < kParts; }

  __device__ static Head load(const Bf16* from) {
    Head head{};
#pragma unroll
    for (int v = 0; v < kVecs; ++v) {
      if (has(v)) head.vecs[v] = as_vecs(from)[part(v)];
    }
    return head;
  }

  __device__ void store(Bf16* to) const {
#pragma unroll
    for (int v = 0; v < kVecs; ++v) {
      if (has(v)) as_vecs(to)[part(v)] = vecs[v];
    }
  }

  __device__ float operator[](int i) const { return to_float(vecs[i / 8].at[i % 8]); }

  // All lanes of a warp must call it.
  __device__ float mean_square() const {
    float squares = 0;
#pragma unroll
    for (int v = 0; v < kVecs; ++v) squares = add_squares(vecs[v], squares);
    return warp_sum<kLanes>(squares) / Dim;
  }
};

template <int Dim>
struct Rotator {
  using H = Head<Dim>;
  const RopeParams& rope;
  Rotation rotations[8 * H::kVecs];  // of this lane's values, for the caller to fill in
  int partners[H::kVecs];            // the vec that holds the other halves of the pairs

  __device__ explicit Rotator(const RopeParams& rope) : rope(rope) {
#pragma unroll
    for (int v = 0; v < H::kVecs; ++v) {
      const int part = H::part(v), half = rope.pairs / 8;
      partners[v] = part + (part < half ? half : part < 2 * half ? -half : 0);
    }
  }

  // Scales and rotates a query or key. All lanes of a warp must call it.
  __device__ H operator()(H head, float scale, bool has_norm, const H& weight) const {
    float x[8 * H::kVecs];
#pragma unroll
    for (int v = 0; v < H::kVecs; ++v) {
      const F32x8 own = scaled(rope, head.vecs[v], scale, has_norm, weight.vecs[v]);
      for (int j = 0; j < 8; ++j) x[8 * v + j] = own.at[j];
    }
#pragma unroll
    for (int v = 0; v < H::kVecs; ++v) {
      F32x8 rotated;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int i = 8 * v + j;
        const float other = fetch(x, partners[v], j);
        rotated.at[j] = rotations[i](x[i], rope.interleaved ? x[i ^ 1] : other);
      }
      head.vecs[v] = to_act(rotated);
    }
    return head;
  }

  // Value j of the head's vec `part`.
  __device__ static float fetch(const float (&x)[8 * H::kVecs], int part, int j) {
    const float low = __shfl_sync(kFullWarp, x[j], part, H::kLanes);
    if constexpr (H::kVecs == 1) {
      return low;
    } else {
      const float high = __shfl_sync(kFullWarp, x[8 + j], part, H::kLanes);
      return part < H::kLanes ? low : high;
    }
  }
};

// All lanes of a warp must call it. Those with no slab of their own pass a negative one.
template <int Dim>
__device__ void write_codes(const KVCache& cache, int block, int slab, int slot, Head<Dim> head) {
  using H = Head<Dim>;
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8 * H::kVecs; ++i) largest = fmaxf(largest, magnitude(head[i]));
  const KVRounding round(cache.element, warp_max<H::kLanes>(largest));
  if (slab < 0) return;
  struct alignas(8) Codes {
    uint8_t at[8];
  };
  auto* target = reinterpret_cast<Codes*>(cache.vector<uint8_t>(block, slab, slot));
#pragma unroll
  for (int v = 0; v < H::kVecs; ++v) {
    Codes codes;
    for (int j = 0; j < 8; ++j) codes.at[j] = round(head[8 * v + j]);
    if (H::has(v)) target[H::part(v)] = codes;
  }
  if (H::part(0) == 0) *cache.scale(block, slab, slot) = round.scale;
}

// Scales a value, and writes it and its rotated key. All lanes of a warp must call it, and those
// with no head pass a negative one.
template <bool Quantized, int Dim>
__device__ void write_kv(const RopeCacheParams& p, int block, int slot, int head, float scale,
                         Head<Dim> key, Head<Dim> value) {
  if (p.rope.value_norm) scale = head_scale(p.rope, scale, value.mean_square());
#pragma unroll
  for (int v = 0; v < Head<Dim>::kVecs; ++v) {
    if (scale_value(value.vecs[v], scale)) key.vecs[v].at[0] = to_act(NAN);
  }
  if constexpr (Quantized) {
    write_codes(p.cache, block, head, slot, key);
    write_codes(p.cache, block, head < 0 ? -1 : p.cache.heads + head, slot, value);
  } else if (head >= 0) {
    Bf16* target = p.cache.vector(block, head, slot);
    key.store(target);
    value.store(target + p.cache.key_to_value());
  }
}

}  // namespace tandem
