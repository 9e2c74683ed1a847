// One warp's share of attention: 16 query rows against tiles of keys in shared memory, on tensor
// cores, with an online softmax. Lane l holds rows l / 4 and l / 4 + 8, and of every eight columns
// the two from 2 * (l % 4).
#pragma once

#include "tiles.cuh"

namespace tandem {

// Converts from the register layout of an mma's result to that of its A operand.
template <int Vecs>
__device__ inline void weights_to_bf16(const float (&wide)[Vecs][4], uint32_t (&out)[Vecs / 2][4]) {
#pragma unroll
  for (int i = 0; i < 2 * Vecs; ++i) {
    out[i / 4][i % 4] = pack_bf16x2(wide[i / 2][i % 2 * 2], wide[i / 2][i % 2 * 2 + 1]);
  }
}

// Replaces minus infinity as a running maximum, so that differences never give NaN.
constexpr float kLowest = -1e30f;
constexpr float kLog2E = 1.44269504f;

// One row's result over some of its keys. `row_max` is in units of log2, and the rest is relative
// to it.
template <int Dim>
struct PartialRow {
  float values[Dim];
  float row_max, total;
};

// What turns the product of a query and a key into a score, in units of log2.
struct ScoreScale {
  float factor;
  float before_tanh;  // under a soft cap, `factor` multiplies tanh(product * before_tanh); else 0

  HOST_DEVICE ScoreScale(float factor, float before_tanh = 0)
      : factor(factor), before_tanh(before_tanh) {}

  // For products that are `times` too small.
  __device__ ScoreScale enlarged(float times) const {
    return {before_tanh ? factor : factor * times, before_tanh * times};
  }
};

// tanh.approx would do with one special function, but a cap of 50 makes its error 1% of a weight.
__device__ inline float fast_tanh(float x) {
  return 1 - __fdividef(2, 1 + fast_exp2(2 * kLog2E * x));
}

// A sink's term in the total of a row whose maximum is `row_max`.
__device__ inline float sink_weight(float sink, float row_max) {
  return fast_exp2(fmaf(sink, kLog2E, -row_max));
}

__device__ inline float apply_gate(float x, Bf16 gate) {
  return __fdividef(x, 1 + fast_exp2(-kLog2E * to_float(gate)));
}

// The warp has whole queries, and sums `Columns` of the values' columns.
template <int Dim, int Columns = Dim>
struct WarpAttention {
  static constexpr float kDefaultScale =  // / sqrt(Dim), for the vision towers
      kLog2E * (Dim == 64   ? 0.125f
                : Dim == 80 ? 0.1118034f
                            : 0.08838835f);
  uint32_t query[Dim / 16][4];
  int first_key[2] = {};  // the first key that each of this lane's rows may see
  int position[2];        // and the last
  float out[Columns / 8][4] = {};
  float row_max[2] = {kLowest, kLowest};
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

  // Adds the queries' products with some keys of a tile of `TileKeys`, from their `vec` on.
  template <int TileKeys, int Vecs>
  __device__ void score(float (&scores)[Vecs][4], const Bf16x8* keys, int vec = 0) const {
    const int lane = threadIdx.x % 32;
    uint32_t b[4];
#pragma unroll
    for (int d = 0; d < Dim / 16; ++d) {
#pragma unroll
      for (int k = 0; k < Vecs / 2; ++k) {
        const int key = k * 16 + lane % 8 + lane / 16 * 8;
        ldmatrix<false>(b, keys + tile_index<TileKeys>(key, vec + 2 * d + lane / 8 % 2));
        mma(scores[2 * k], query[d], b[0], b[1]);
        mma(scores[2 * k + 1], query[d], b[2], b[3]);
      }
    }
  }

  // Accumulates those keys' values, the first of which is at position `first`, from their `vec` on.
  template <int TileKeys, int Vecs>
  __device__ void add_values(float (&scores)[Vecs][4], const Bf16x8* values, int first,
                             ScoreScale scale = kDefaultScale, int vec = 0) {
    const int lane = threadIdx.x % 32;
    float correction[2];
    uint32_t b[4], weights[Vecs / 2][4];
    online_softmax(scores, first, correction, scale);
    rescale(correction);
    weights_to_bf16(scores, weights);
#pragma unroll
    for (int k = 0; k < Vecs / 2; ++k) {
#pragma unroll
      for (int d = 0; d < Columns / 16; ++d) {
        ldmatrix<true>(b,
                       values + tile_index<TileKeys>(k * 16 + lane % 16, vec + 2 * d + lane / 16));
        mma(out[2 * d], weights[k], b[0], b[1]);
        mma(out[2 * d + 1], weights[k], b[2], b[3]);
      }
    }
  }

  // Turns the scores of the keys from `first` on into weights. `out` is still to be rescaled by
  // `correction`. Keys that a row may not see leave its sums exactly as they were.
  template <int Vecs>
  __device__ void online_softmax(float (&scores)[Vecs][4], int first, float (&correction)[2],
                                 ScoreScale scale) {
    cap_and_mask(scores, first, scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = -INFINITY;
#pragma unroll
      for (int i = 0; i < 2 * Vecs; ++i) highest = fmaxf(highest, scores[i / 2][2 * half + i % 2]);
      highest = fmaxf(row_max[half], warp_max<4>(highest) * scale.factor);
      correction[half] = fast_exp2(row_max[half] - highest);
      row_max[half] = highest;
#pragma unroll
      for (int i = 0; i < 2 * Vecs; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = fast_exp2(fmaf(score, scale.factor, -highest));
        total[half] = i ? total[half] + score : fmaf(total[half], correction[half], score);
      }
    }
  }

  template <int Vecs>
  __device__ void cap_and_mask(float (&scores)[Vecs][4], int first, ScoreScale scale) const {
    if (scale.before_tanh) {
#pragma unroll
      for (int i = 0; i < 4 * Vecs; ++i) {
        scores[i / 4][i % 4] = fast_tanh(scores[i / 4][i % 4] * scale.before_tanh);
      }
    }
    const bool has_earlier = first < max(first_key[0], first_key[1]);
    const bool has_later = first + 8 * Vecs - 1 > min(position[0], position[1]);
    if (!has_earlier && !has_later) return;
    const int own = first + threadIdx.x % 4 * 2;
    if (has_earlier) {
#pragma unroll
      for (int i = 0; i < 4 * Vecs; ++i) {
        if (i / 4 * 8 + i % 2 < first_key[i % 4 / 2] - own) scores[i / 4][i % 4] = -INFINITY;
      }
    }
    if (has_later) {
#pragma unroll
      for (int i = 0; i < 4 * Vecs; ++i) {
        if (i / 4 * 8 + i % 2 > position[i % 4 / 2] - own) scores[i / 4][i % 4] = -INFINITY;
      }
    }
  }

  __device__ void rescale(const float (&correction)[2]) {
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) out[i / 4][i % 4] *= correction[i % 4 / 2];
  }

  // Once the warp has seen all the row's keys.
  __device__ void add_sink(int half, Bf16 sink) {
    if (threadIdx.x % 4 == 0) total[half] += sink_weight(to_float(sink), row_max[half]);
  }

  // Writes the first `vecs` of one of this lane's rows, once the warp has seen all its keys. A
  // `Gated` row is multiplied by the sigmoid of `gate`.
  template <bool Gated = false>
  __device__ void finish(int half, Bf16* row, bool wanted, int vecs = Columns / 8,
                         const Bf16* gate = nullptr) const {
    [[maybe_unused]] Bf16x8 gates[(Columns + 31) / 32];  // loaded first, to wait for memory once
    if constexpr (Gated) {
#pragma unroll
      for (int i = 0; i < Columns / 32; ++i) gates[i] = as_vecs(gate)[4 * i + threadIdx.x % 4];
    }
    const float scale = __fdividef(1, warp_sum<4>(total[half]));
#pragma unroll
    for (int i = 0; i < Columns / 8; i += 4) {
      uint32_t pairs[4] = {};
#pragma unroll
      for (int j = 0; j < 4 && i + j < Columns / 8; ++j) {
        pairs[j] = pack_bf16x2(out[i + j][2 * half] * scale, out[i + j][2 * half + 1] * scale);
      }
      transpose_among_four(pairs);  // so that a lane writes a whole vec
      if constexpr (Gated) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float low = __uint_as_float(pairs[j] << 16);
          const float high = __uint_as_float(pairs[j] & 0xffff0000);
          pairs[j] = pack_bf16x2(apply_gate(low, gates[i / 4].at[2 * j]),
                                 apply_gate(high, gates[i / 4].at[2 * j + 1]));
        }
      }
      const uint4 vec{pairs[0], pairs[1], pairs[2], pairs[3]};
      const int own = i + threadIdx.x % 4;
      if (wanted && own < vecs) reinterpret_cast<uint4*>(row)[own] = vec;
    }
  }

  // Column c of the result's vec o is value first + o * VecStride + c * ColumnStride. Only
  // the first `count` rows are written.
  template <int VecStride = 8, int ColumnStride = 1>
  __device__ void write(PartialRow<Dim>* rows, int first, int count = 16) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = warp_sum<4>(total[half]);
      if (lane / 4 + 8 * half >= count) continue;
      PartialRow<Dim>& row = rows[lane / 4 + 8 * half];
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) {
        const int column = first + i / 2 * VecStride + (lane % 4 * 2 + i % 2) * ColumnStride;
        row.values[column] = out[i / 2][2 * half + i % 2];
      }
      if (first == 0 && lane % 4 == 0) row.row_max = row_max[half], row.total = sum;
    }
  }
};

}  // namespace tandem
