// Weight-only quantized and grouped GEMM: weights of 16, 8 or 4 bits in a back end's own layout,
// and several matrices in one launch.
//
// Below 16 bits, each output's inputs are cut into groups that share a bfloat16 scale, and a weight
// is a signed integer times that scale.
#pragma once

#include <cmath>

#include "kernels.h"

namespace tandem {

constexpr int kQuantGroupSize = 64;

// `count` matrices of `rows` outputs and `columns` inputs, `stride` bytes apart.
struct QuantWeights {
  const char* data;
  int64_t stride;
  int count, rows, columns, bits;
};

// Which rows each matrix multiplies. `moe_route` fills it.
struct ExpertRows {
  int* counts;  // [matrices]
  int* rows;    // [matrices, capacity], of the output, in no particular order
  int capacity;
};

// Each token has `per_token` rows of output. Without `expert_rows`, its row m is for matrix m.
struct QuantGemmParams {
  const Act* x;
  QuantWeights weights;
  const Bf16* bias;
  Act* out;
  int tokens, per_token;
  int rows_per_input;  // neighbouring rows of the output that have the same row of x
  ExpertRows expert_rows;

  HOST_DEVICE int size(int matrix) const {
    return expert_rows.counts ? expert_rows.counts[matrix] : tokens;
  }
  HOST_DEVICE int row(int matrix, int i) const {
    return expert_rows.counts ? expert_rows.rows[matrix * expert_rows.capacity + i]
                              : i * per_token + matrix;
  }
  HOST_DEVICE const Act* input(int row) const {
    return x + int64_t{row / rows_per_input} * weights.columns;
  }
};

HOST_DEVICE Bf16 round_to_bf16(float x) {
  if (std::isnan(x)) return {0x7fc0};  // rounding would carry a GPU's NaN into the sign
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return {static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// Quantizes one group of weights. `size` is below the group size at the end of a row.
class Quantizer {
 public:
  // The weight of largest magnitude maps to the negative end of the integer range, which is longer.
  // At 4 bits it often pays to miss that end by a little, so the scale with the smallest squared
  // error wins.
  HOST_DEVICE Quantizer(const Bf16* weights, int size, int bits)
      : weights_(weights), size_(size), end_(1 << (bits - 1)) {
    float extreme = 0, min_error = INFINITY;
    for (int i = 0; i < size; ++i) {
      if (fabsf(to_float(weights[i])) > fabsf(extreme)) extreme = to_float(weights[i]);
    }
    Bf16 best = scale = round_to_bf16(-extreme / end_);
    for (float end = 7; bits == 4 && end <= 10; end += 0.5f) {
      scale = round_to_bf16(-extreme / end);
      float error = 0;
      for (int i = 0; i < size; ++i) {
        const float gap = fmaf(-to_float(scale), integer(i), to_float(weights[i]));
        error = fmaf(gap, gap, error);
      }
      if (error < min_error) min_error = error, best = scale;
    }
    scale = best;
  }

  HOST_DEVICE float integer(int i) const {
    if (i >= size_ || to_float(scale) == 0) return 0;
    const float nearest = rintf(to_float(weights_[i]) / to_float(scale));
    return nearest < -end_ ? -end_ : nearest < end_ ? nearest : end_ - 1;
  }

  Bf16 scale;

 private:
  const Bf16* weights_;
  int size_;
  float end_;
};

int64_t quant_weight_bytes(int rows, int columns, int bits);
// `quantized` must hold zeros.
void quantize_weight(const Bf16* plain, int rows, int columns, int bits, char* quantized);
void quant_gemm(const QuantGemmParams& p, Workspace workspace);

}  // namespace tandem
