// One warp's share of attention: 16 query rows against tiles of keys in shared memory, on tensor
// cores, with a running softmax. Lane l holds rows l / 4 and l / 4 + 8, and of every eight columns
// the two from 2 * (l % 4).
#pragma once

#include "tiles.cuh"

namespace tandem {

__device__ inline uint32_t narrow_pair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// From the layout of a product's result to that of its first factor.
template <int Octets>
__device__ inline void narrow_weights(const float (&wide)[Octets][4],
                                      uint32_t (&out)[Octets / 2][4]) {
#pragma unroll
  for (int i = 0; i < 2 * Octets; ++i) {
    out[i / 4][i % 4] = narrow_pair(wide[i / 2][i % 2 * 2], wide[i / 2][i % 2 * 2 + 1]);
  }
}

// Item j of lane l trades places with item l of lane j, in each group of four lanes.
__device__ inline void transpose_among_four(uint32_t (&items)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int step = 1 + i / 2, low = i % 2 * (3 - step);
    const bool is_upper = threadIdx.x & step;
    const uint32_t got =
        __shfl_xor_sync(kFullWarp, is_upper ? items[low] : items[low + step], step);
    items[low] = is_upper ? got : items[low];
    items[low + step] = is_upper ? items[low + step] : got;
  }
}

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Stands in for minus infinity as a running maximum, so that differences never give NaN.
constexpr float kLowest = -1e30f;
constexpr float kLog2E = 1.44269504f;

// What a warp leaves for one row. `top` is in units of log2, and the rest is relative to it.
template <int Dim>
struct RowSums {
  float values[Dim];
  float top, total;
};

template <int Dim>
struct WarpAttention {
  static constexpr float kUsualScale =  // / sqrt(Dim)
      kLog2E * (Dim == 64   ? 0.125f
                : Dim == 80 ? 0.1118034f
                            : 0.08838835f);
  uint32_t query[Dim / 16][4];
  int first_key;    // the first key that any row may see: 0 or 1
  int position[2];  // the last key that each of this lane's rows may see
  float out[Dim / 8][4] = {};
  float top[2] = {kLowest, kLowest};
  float total[2] = {};  // over this lane's columns only

  // `half` is 0 or 1, for this lane's upper or lower row.
  __device__ void set_query(int half, const Bf16* q) {
    const uint32_t* pairs = reinterpret_cast<const uint32_t*>(q) + threadIdx.x % 4;
#pragma unroll
    for (int d = 0; d < Dim / 16; ++d) {
      query[d][half] = pairs[d * 8];
      query[d][half + 2] = pairs[d * 8 + 4];
    }
  }

  // Adds the queries' products with some keys of a tile of `TileKeys`, from their `octet` on.
  template <int TileKeys, int Octets>
  __device__ void score(float (&scores)[Octets][4], const Octet* keys, int octet = 0) const {
    const int lane = threadIdx.x % 32;
    uint32_t b[4];
#pragma unroll
    for (int d = 0; d < Dim / 16; ++d) {
#pragma unroll
      for (int k = 0; k < Octets / 2; ++k) {
        const int key = k * 16 + lane % 8 + lane / 16 * 8;
        load_matrices<false>(b, keys + tile_index<TileKeys>(key, octet + 2 * d + lane / 8 % 2));
        multiply(scores[2 * k], query[d], b[0], b[1]);
        multiply(scores[2 * k + 1], query[d], b[2], b[3]);
      }
    }
  }

  // Takes in those keys' values, the first of which is at position `first`.
  template <int TileKeys, int Octets>
  __device__ void add_values(float (&scores)[Octets][4], const Octet* values, int first,
                             float scale = kUsualScale) {
    const int lane = threadIdx.x % 32;
    float decay[2];
    uint32_t b[4], weights[Octets / 2][4];
    weigh(scores, first, decay, scale);
    rescale(decay);
    narrow_weights(scores, weights);
#pragma unroll
    for (int k = 0; k < Octets / 2; ++k) {
#pragma unroll
      for (int d = 0; d < Dim / 16; ++d) {
        load_matrices<true>(b,
                            values + tile_index<TileKeys>(k * 16 + lane % 16, 2 * d + lane / 16));
        multiply(out[2 * d], weights[k], b[0], b[1]);
        multiply(out[2 * d + 1], weights[k], b[2], b[3]);
      }
    }
  }

  // Turns the scores of the keys from `first` on into weights. `out` is still to be rescaled by
  // `decay`. Keys that a row may not see leave its sums exactly as they were.
  template <int Octets>
  __device__ void weigh(float (&scores)[Octets][4], int first, float (&decay)[2],
                        float scale = kUsualScale) {
    if (first < first_key || first + 8 * Octets - 1 > min(position[0], position[1])) {
      const int own = first + threadIdx.x % 4 * 2;
      if (own < first_key) scores[0][0] = scores[0][2] = -INFINITY;
#pragma unroll
      for (int i = 0; i < 4 * Octets; ++i) {
        if (i / 4 * 8 + i % 2 > position[i % 4 / 2] - own) scores[i / 4][i % 4] = -INFINITY;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = -INFINITY;
#pragma unroll
      for (int i = 0; i < 2 * Octets; ++i)
        highest = fmaxf(highest, scores[i / 2][2 * half + i % 2]);
      highest = fmaxf(top[half], lane_max<4>(highest) * scale);
      decay[half] = power_of_two(top[half] - highest);
      top[half] = highest;
      total[half] *= decay[half];
#pragma unroll
      for (int i = 0; i < 2 * Octets; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = power_of_two(score * scale - highest);
        total[half] += score;
      }
    }
  }

  __device__ void rescale(const float (&decay)[2]) {
#pragma unroll
    for (int i = 0; i < Dim / 2; ++i) out[i / 4][i % 4] *= decay[i % 4 / 2];
  }

  // Gives the result of one of this lane's rows, if the warp has seen all its keys.
  __device__ void finish(int half, Bf16* row, bool wanted) const {
    const float scale = __fdividef(1, lane_sum<4>(total[half]));
#pragma unroll
    for (int i = 0; i < Dim / 8; i += 4) {
      uint32_t pairs[4] = {};
#pragma unroll
      for (int j = 0; j < 4 && i + j < Dim / 8; ++j) {
        pairs[j] = narrow_pair(out[i + j][2 * half] * scale, out[i + j][2 * half + 1] * scale);
      }
      transpose_among_four(pairs);  // so that a lane writes a whole octet
      const uint4 octet{pairs[0], pairs[1], pairs[2], pairs[3]};
      const int own = i + threadIdx.x % 4;
      if (wanted && own < Dim / 8) reinterpret_cast<uint4*>(row)[own] = octet;
    }
  }

  // Column c of the result's octet o is value o * OctetStride + c * ColumnStride.
  template <int OctetStride = 8, int ColumnStride = 1>
  __device__ void write(RowSums<Dim>* rows) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      RowSums<Dim>& row = rows[lane / 4 + 8 * half];
#pragma unroll
      for (int i = 0; i < Dim / 4; ++i) {
        const int column = lane % 4 * 2 + i % 2;
        row.values[i / 2 * OctetStride + column * ColumnStride] = out[i / 2][2 * half + i % 2];
      }
      const float sum = lane_sum<4>(total[half]);
      if (lane % 4 == 0) row.top = top[half], row.total = sum;
    }
  }
};

}  // namespace tandem
