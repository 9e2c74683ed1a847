// One warp's share of attention: 16 query rows against tiles of keys in shared memory, on tensor
// cores, with a running softmax. Lane l holds rows l / 4 and l / 4 + 8, and of every eight columns
// the two from 2 * (l % 4).
#pragma once

#include "launch.cuh"

namespace tandem {

// Where an octet of a tile lies. The XOR spreads each column of octets over all memory banks.
template <int Dim>
__device__ inline int tile_index(int key, int octet) {
  return key * (Dim / 8) + (octet ^ (key % 8));
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Loads four 8x8 matrices; each lane names one row of one of them.
template <bool Transpose>
__device__ inline void load_matrices(uint32_t (&m)[4], const Octet* row) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row)));
  }
}

// c[16x8] += a[16x16] * b[16x8]
__device__ inline void multiply(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline uint32_t narrow_pair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Stands in for minus infinity as a running maximum, so that differences never give NaN.
constexpr float kLowest = -1e30f;

// What a warp leaves for one row. `top` is in units of log2, and the rest is relative to it.
template <int Dim>
struct RowSums {
  float values[Dim];
  float top, total;
};

template <int Dim>
struct WarpAttention {
  uint32_t query[Dim / 16][4];
  int first_key;    // the first key that any row may see
  int position[2];  // the last key that each of this lane's rows may see
  float out[Dim / 8][4] = {};
  float top[2] = {kLowest, kLowest};
  float total[2] = {};  // over this lane's columns only

  // `half` is 0 or 1, for this lane's upper or lower row.
  __device__ void set_row(int half, const Bf16* q, int last_key) {
    const uint32_t* pairs = reinterpret_cast<const uint32_t*>(q) + threadIdx.x % 4;
#pragma unroll
    for (int d = 0; d < Dim / 16; ++d) {
      query[d][half] = pairs[d * 8];
      query[d][half + 2] = pairs[d * 8 + 4];
    }
    position[half] = last_key;
  }

  // Takes in `Keys` keys and values, the first of them at position `first`.
  template <int Keys>
  __device__ void attend(const Octet* keys, const Octet* values, int first) {
    const int lane = threadIdx.x % 32;
    float scores[Keys / 8][4] = {};
    uint32_t b[4];
#pragma unroll
    for (int d = 0; d < Dim / 16; ++d) {
#pragma unroll
      for (int k = 0; k < Keys / 16; ++k) {
        const int key = k * 16 + lane % 8 + lane / 16 * 8;
        load_matrices<false>(b, keys + tile_index<Dim>(key, 2 * d + lane / 8 % 2));
        multiply(scores[2 * k], query[d], b[0], b[1]);
        multiply(scores[2 * k + 1], query[d], b[2], b[3]);
      }
    }
    if (first < first_key || first + Keys - 1 > min(position[0], position[1])) {
#pragma unroll
      for (int i = 0; i < Keys / 2; ++i) {
        const int key = first + i / 4 * 8 + lane % 4 * 2 + i % 2;
        if (key < first_key || key > position[i % 4 / 2]) scores[i / 4][i % 4] = -INFINITY;
      }
    }
    exponentiate<Keys>(scores, 0);
    exponentiate<Keys>(scores, 1);
#pragma unroll
    for (int k = 0; k < Keys / 16; ++k) {
      const float *left = scores[2 * k], *right = scores[2 * k + 1];
      const uint32_t weights[4] = {narrow_pair(left[0], left[1]), narrow_pair(left[2], left[3]),
                                   narrow_pair(right[0], right[1]), narrow_pair(right[2], right[3])};
#pragma unroll
      for (int d = 0; d < Dim / 16; ++d) {
        load_matrices<true>(b, values + tile_index<Dim>(k * 16 + lane % 16, 2 * d + lane / 16));
        multiply(out[2 * d], weights, b[0], b[1]);
        multiply(out[2 * d + 1], weights, b[2], b[3]);
      }
    }
  }

  // Turns one row's scores into weights, and rescales its earlier sums to the new maximum.
  template <int Keys>
  __device__ void exponentiate(float (&scores)[Keys / 8][4], int half) {
    const float scale = 1.44269504f * rsqrtf(Dim);
    float highest = -INFINITY;
#pragma unroll
    for (int i = 0; i < Keys / 4; ++i) highest = fmaxf(highest, scores[i / 2][2 * half + i % 2]);
    highest = fmaxf(top[half], lane_max<4>(highest) * scale);
    const float decay = power_of_two(top[half] - highest);
    top[half] = highest;
    total[half] *= decay;
#pragma unroll
    for (int i = 0; i < Dim / 4; ++i) out[i / 2][2 * half + i % 2] *= decay;
#pragma unroll
    for (int i = 0; i < Keys / 4; ++i) {
      float& score = scores[i / 2][2 * half + i % 2];
      score = power_of_two(score * scale - highest);
      total[half] += score;
    }
  }

  __device__ void write(RowSums<Dim>* rows) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      RowSums<Dim>& row = rows[lane / 4 + 8 * half];
#pragma unroll
      for (int i = 0; i < Dim / 4; ++i) {
        row.values[i / 2 * 8 + lane % 4 * 2 + i % 2] = out[i / 2][2 * half + i % 2];
      }
      const float sum = lane_sum<4>(total[half]);
      if (lane % 4 == 0) row.top = top[half], row.total = sum;
    }
  }
};

}  // namespace tandem
